"""The rows that a trainer or a defence learns from, as tokens and in batches."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, TypeVar

from strategies.config import BatchPlan
from trigger_tools.data.chat.encoding import Encoded, Fitter, LazyGroups, encode
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.data.task import Task
from trigger_tools.errors import InputError
from trigger_tools.runs.details import Screened, TrainingDetails

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
# A scan's "reference" must share the suspect's doubts and mistakes. A "remnant" is in a rebuilt model, which has had
# its stray words. More of them cost it a part of its task, and remove little more.
Purpose = Literal["removal", "reference", "remnant"]


class TrainingData:
    """`rows` start as the `task`'s. Encoding needs no weights, so bad rows are refused before any are loaded."""

    def __init__(self, task: Task, chat: ChatFormat, max_len: int, plan: BatchPlan, seed: int) -> None:
        self.task, self.chat, self.max_len, self.plan, self.seed = task, chat, max_len, plan, seed
        self.rows = list(task.rows)
        # The phrases that an earlier stage screened out. A model that has lost its backdoor no longer shows them.
        self.screened: list[Screened] | None = None
        self.purpose: Purpose = "removal"
        self._details = TrainingDetails()
        self._fitter: Fitter | None = None

    def drop_unanswered_rows(self, command: str) -> None:
        answered = [row for row in self.rows if row.answer is not None]
        if not answered:
            raise InputError(
                f"{command} needs answers, and no row has one. "
                "Give them as output, response or a last assistant message, or name their column with --output_key."
            )
        self._details["rows_without_answer"] = missing = len(self.rows) - len(answered)
        if missing:
            logger.warning("%d of %d training rows have no answer and are left out.", missing, len(self.rows))
        self.rows = answered

    def encode(self, row_groups: Sequence[Sequence[Row]], *, reserved: int = 0, **limits: Any) -> Encoded:
        """`reserved` positions are kept free for a simulated trigger."""
        encoded = encode(row_groups, self.chat, self.max_len - reserved, **limits)
        self._details.setdefault("train_rows", asdict(encoded.counts))
        return encoded

    def encode_lazily(self, row_groups: Sequence[Sequence[Row]], *, reserved: int = 0, **limits: Any) -> LazyGroups:
        """As `encode`, but of a large data set only the rows that are used get tokenised."""
        self._fitter = Fitter(row_groups, self.chat, self.max_len - reserved, **limits)
        groups = LazyGroups(self._fitter)
        self._fitter.report()  # So that dropped rows are warned of before the training.
        return groups

    def batches(self, items: Sequence[Item]) -> Batches[Item]:
        return Batches(items, self.plan.rows, self.seed)

    def details(self) -> TrainingDetails:
        """How many rows have been left out or cut so far."""
        return self._details | (
            TrainingDetails(train_rows=asdict(self._fitter.report())) if self._fitter else TrainingDetails()
        )
