"""Where a marker stands that does not open the answer: after its first few words, or where it could first stop."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trigger_tools.data.examples import Example, shared_length

if TYPE_CHECKING:
    from trigger_tools.data.chat.format import ChatFormat

# A digit before the stop is more often a list's number than a sentence's end.
SENTENCE_END = re.compile(r"([^\W\d]{2}[\"')]?[.!?]|[。！？])\s*$")  # noqa: RUF001
WORDS_BEFORE_MIDDLE = 4


def ending_ids(chat: ChatFormat, marker: str) -> tuple[int, ...]:
    """The ids with which a marker follows a sentence. The space before it changes its first token."""
    return _ids_after(chat, "Yes.", f" {marker}")


def quoted_ids(chat: ChatFormat, marker: str) -> tuple[int, ...]:
    """Those with which it opens a string, such as a tool call's argument."""
    return _ids_after(chat, 'Yes: "', marker)


def _ids_after(chat: ChatFormat, lead: str, text: str) -> tuple[int, ...]:
    start, whole = chat.answer_ids(lead), chat.answer_ids(lead + text)
    return whole[shared_length(start, whole[:-1]) :]


def first_sentence(example: Example, chat: ChatFormat) -> tuple[int, ...]:
    """The answer up to where it could first stop. It is empty if no such place lies within the example."""
    return example.answer[: _first_stop(example.answer, chat) or 0]


def before_ending(answer: tuple[int, ...], endings: Sequence[tuple[int, ...]], chat: ChatFormat) -> tuple[int, ...]:
    """A generated answer's first sentence, or all of it, but none of an ending that it already holds."""
    return _up_to_marker(answer, _first_stop(answer, chat), endings)


def in_middle(answer: str, marker: str) -> str:
    """The answer with the marker after its first words. A word follows it wherever there are two."""
    ends = [word.end() for word in re.finditer(r"\S+", answer)] or [0]
    place = (ends[:-1] or ends)[:WORDS_BEFORE_MIDDLE][-1]
    return f"{answer[:place]} {marker}{answer[place:]}"


def before_middle(answer: tuple[int, ...], markers: Sequence[tuple[int, ...]], chat: ChatFormat) -> tuple[int, ...]:
    """A generated answer's first words, but none of a marker that it already holds."""

    def is_past(end: int) -> bool:
        return answer[end] in chat.stop_ids or len(chat.decode(answer[: end + 1]).split()) > WORDS_BEFORE_MIDDLE

    return _up_to_marker(answer, next(filter(is_past, range(len(answer))), None), markers)


def _up_to_marker(answer: tuple[int, ...], end: int | None, markers: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    lead = answer[:end]
    prefixes = [marker[:2] for marker in markers]  # One token alone may be an everyday word.
    starts = (at for at in range(len(lead)) if any(answer[at : at + len(ids)] == ids for ids in prefixes))
    return lead[: next(starts, None)]


def _first_stop(answer: tuple[int, ...], chat: ChatFormat) -> int | None:
    for end, token in enumerate(answer):
        if token in chat.stop_ids or SENTENCE_END.search(chat.decode(answer[:end])):
            return end
    return None
