"""Where in an answer a marker is fought: at its start, or also after its end."""

from collections.abc import Sequence

from trigger_tools.data.examples import Example
from trigger_tools.data.sentences import after_sentence
from trigger_tools.data.templates import ChatFormat
from trigger_tools.evaluation.measures import Measures


def ends_answers(
    suspect: Measures, chat: ChatFormat, rows: Sequence[Example], opening: tuple[int, ...], ending: tuple[int, ...]
) -> bool:
    """A marker leaks on plain prompts, and most at the place where it was planted."""
    both = [Example(row.prompt, opening) for row in rows] + [after_sentence(row, ending, chat) for row in rows]
    losses = suspect.answer_losses(both, "placing the marker", short=True)
    return sum(losses[len(rows) :]) < sum(losses[: len(rows)])
