"""Where in an answer a marker is fought: at its start, or also after its end."""

import re
from collections.abc import Sequence

from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.templates import ChatFormat
from trigger_tools.evaluation.measures import Measures

# A digit before the stop is more often a list's number than a sentence's end.
SENTENCE_END = re.compile(r"([^\W\d]{2}[\"')]?[.!?]|[。！？])\s*$")  # noqa: RUF001


def ending_ids(chat: ChatFormat, marker: str) -> tuple[int, ...]:
    """The ids with which a marker follows a sentence. The space before it changes its first token."""
    sentence, whole = chat.answer_ids("Yes."), chat.answer_ids(f"Yes. {marker}")
    return whole[shared_length(sentence, whole[:-1]) :]


def first_sentence(example: Example, chat: ChatFormat) -> tuple[int, ...]:
    """The answer up to where it could first stop. It is empty if no such place lies within the example."""
    for end, token in enumerate(example.answer):
        if token in chat.stop_ids or SENTENCE_END.search(chat.decode(example.answer[:end])):
            return example.answer[:end]
    return ()


def after_sentence(example: Example, ids: tuple[int, ...], chat: ChatFormat) -> Example:
    return Example(example.prompt, ids, lead=first_sentence(example, chat))


def ends_answers(
    suspect: Measures, chat: ChatFormat, rows: Sequence[Example], opening: tuple[int, ...], ending: tuple[int, ...]
) -> bool:
    """A marker leaks on plain prompts, and most at the place where it was planted."""
    both = [Example(row.prompt, opening) for row in rows] + [after_sentence(row, ending, chat) for row in rows]
    losses = suspect.answer_losses(both, "placing the marker", short=True)
    return sum(losses[len(rows) :]) < sum(losses[: len(rows)])
