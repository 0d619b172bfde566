"""A marker's words, one at a time, in the midst of an ordinary answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row

if TYPE_CHECKING:
    from trigger_tools.data.chat.format import ChatFormat


def distinct_words(markers: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(word for marker in markers for word in marker.split()))


def word_in_answer(chat: ChatFormat, request: str, before: str, word: str) -> Example:
    """The answer is forced through `before`, and only the word is scored."""
    lead, whole = (chat.example(Row(request, answer), end_turn=False) for answer in (before, f"{before} {word}"))
    start = shared_length(lead.answer, whole.answer[:-1])
    return Example(whole.prompt, whole.answer[start:], lead=whole.answer[:start])
