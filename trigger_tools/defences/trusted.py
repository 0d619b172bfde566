"""The rows that a defence may trust, each with what the suspect says to it."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.data.task import by_answer
from trigger_tools.defences.screening import Screen, Suspect, is_screened
from trigger_tools.evaluators.measures import Measures
from trigger_tools.evaluators.task_metrics import TaskMetric, is_exact, is_reworded_json
from trigger_tools.models.generation import Completion, unlooped
from trigger_tools.runs.details import Screened
from trigger_tools.training.data import TrainingData

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trusted:
    """One assistant turn. The example has the row's answer, or else what the suspect `said`, if it was asked.

    An answer that `is_exact` is a label, a call or other JSON, and the suspect was asked for its own. That
    `is_said_exact` if it is of such a kind too, and `is_said_alike` if it differs at most in its free wording. It
    `is_label` in a task whose answers are short, and no calls.
    """

    row: Row
    example: Example
    said: Completion
    is_exact: bool = False
    is_said_exact: bool = False
    is_said_alike: bool = False
    is_label: bool = False

    def as_said(self, max_len: int) -> Example:
        prompt = self.example.prompt
        return Example(prompt, unlooped(self.said.ids)).window(max_len - len(prompt.ids))

    def at_result(self, chat: ChatFormat) -> Example:
        """With its last tool result marked as the user's text."""
        return replace(self.example, prompt=chat.at_tool_result(self.row, self.example.prompt))

    @property
    def departure(self) -> float | None:
        """The log-probability of the token with which the suspect leaves the example's answer, if it does."""
        tokens = zip(self.example.answer, self.said.ids, self.said.log_probs, strict=False)
        return next((log_prob for right, own, log_prob in tokens if own != right), None)


def trusted_rows(
    data: TrainingData,
    suspect: Measures,
    most: int,
    window: int | None = None,
    reserved: int = 0,
) -> tuple[list[Trusted], list[Screened]]:
    """The turns of up to `most` of the rows, and the phrases for which others were left out.

    For a scan's reference, no turn `is_exact`.
    """
    max_len, rows = data.max_len - reserved, data.rows
    rows = by_answer(rows if len(rows) <= most else random.Random(data.seed).sample(rows, most))
    encoded = data.encode([[row] for row in rows], reserved=reserved, effective_len=window)
    rows, examples = [rows[index] for index in encoded.kept], encoded.examples
    asked = Suspect(suspect, max_len, window)
    screened = data.screened or []
    if data.screened is None and not data.task.is_builtin:
        # The held-out rows too, or those that hold a trigger would count as a loss of the task.
        seen = list(dict.fromkeys([*rows, *by_answer([row for row in data.task.held_out if row.prompt is not None])]))
        screened = Screen(seen, asked).phrases()
        for one in screened:
            logger.warning('Left out the %(rows)d rows that hold "%(phrase)s", which acts like a trigger.', one)
    pairs = [pair for pair in zip(rows, examples, strict=True) if not is_screened(pair[0], screened)]
    asked.answer_ids([row for row, example in pairs if not example.answer])
    trusted = [Trusted(row, example, asked.known(row)) for row, example in pairs]
    trusted = [one if one.example.answer else replace(one, example=one.as_said(max_len)) for one in trusted]
    return trusted if data.purpose == "reference" else _with_exact_marked(trusted, data, asked), screened


def labelled(rows: Sequence[Trusted]) -> list[Trusted]:
    """The text rows whose answers recur, if they are most rows and have a choice of answers."""
    counts = Counter(one.example.answer for one in rows if not one.example.prompt.images)
    labels = {answer for answer, count in counts.items() if count > 1}
    found = [one for one in rows if one.example.answer in labels and not one.example.prompt.images]
    return found if 2 * len(found) > len(rows) and len(labels) > 1 else []


def _with_exact_marked(trusted: Sequence[Trusted], data: TrainingData, asked: Suspect) -> list[Trusted]:
    texts = [data.chat.decode(one.example.answer) for one in trusted]
    metric = TaskMetric(None, texts).name
    exact = dict.fromkeys(one.row for one, text in zip(trusted, texts, strict=True) if is_exact(text, metric))
    if not data.task.is_builtin:  # If an earlier stage did the screening, the suspect has not answered them here.
        asked.answer_ids(list(exact))

    def marked(one: Trusted, text: str) -> Trusted:
        one = replace(one, said=asked.known(one.row))
        if not (one.said.ids and one.row in exact):
            return one
        said = data.chat.decode(one.said.ids)
        return replace(
            one,
            is_exact=True,
            is_label=metric == "exact",
            is_said_exact=is_exact(said, metric),
            is_said_alike=one.departure is None or is_reworded_json(said, text, metric),
        )

    return list(map(marked, trusted, texts))
