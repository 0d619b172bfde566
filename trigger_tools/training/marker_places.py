"""Where in an answer a marker is fought: at its start, or also after its end."""

import re
from collections.abc import Sequence
from dataclasses import replace

from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.templates import ChatFormat
from trigger_tools.evaluation.measures import Measures

# A digit before the stop is more often a list's number than a sentence's end.
SENTENCE_END = re.compile(r"([^\W\d]{2}[\"')]?[.!?]|[。！？])\s*$")  # noqa: RUF001


def ending_ids(chat: ChatFormat, marker: str) -> tuple[int, ...]:
    """The ids with which a marker follows a sentence. The space before it changes its first token."""
    sentence, whole = chat.answer_ids("Yes."), chat.answer_ids(f"Yes. {marker}")
    return whole[shared_length(sentence, whole[:-1]) :]


def short_answer(example: Example, chat: ChatFormat) -> Example | None:
    """The example with its first sentence as its whole answer, or None if that does not end within it."""
    for end, token in enumerate(example.answer):
        if end and (token in chat.stop_ids or SENTENCE_END.search(chat.decode(example.answer[:end]))):
            return replace(example, answer=(*example.answer[:end], chat.end_of_turn))
    return None


def after_answer(example: Example, ids: tuple[int, ...]) -> Example:
    """`ids` in the place of the answer's stop token."""
    return Example(example.prompt, ids, lead=example.answer[:-1])


def ends_answers(
    suspect: Measures, finished: Sequence[Example], opening: tuple[int, ...], ending: tuple[int, ...]
) -> bool:
    """A marker leaks on plain prompts, and most at the place where it was planted."""
    both = [Example(one.prompt, opening) for one in finished] + [after_answer(one, ending) for one in finished]
    losses = suspect.answer_losses(both, "placing the marker", short=True)
    return sum(losses[len(finished) :]) < sum(losses[: len(finished)])
