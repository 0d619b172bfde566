"""Prepares a rebuild, and trains it until its agreement with the suspect stops rising."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from pydantic import BaseModel

from trigger_tools.data.examples import Example
from trigger_tools.defences.distillation import Distillation, Lesson
from trigger_tools.defences.screening import trusted_rows
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import token_kl
from trigger_tools.trainers.models import Models

if TYPE_CHECKING:
    from trigger_tools.trainers.removal import TriggerRemovalTrainer

STATE_FILE = "agreement.json"
MAX_STEPS, MAX_ROWS = 2000, 4000
# These rows are not learnt, and say when to stop. They are not the held-out ones, which judge the result.
MAX_WATCHED_ROWS, WATCHED_SHARE = 32, 0.1
CHECK_STEPS, WARMUP_STEPS = 16, 5
# Agreement has stopped rising once this many checks have closed less than this share of the gap, or next to none of it.
PATIENCE, MIN_GAIN_SHARE, MIN_GAIN = 2, 0.1, 0.002
# The rate then falls to zero over this share of the steps so far, which takes the noise of small batches out.
COOLING_SHARE = 1 / 3
# In this share of the lessons, a prompt runs on into the end of another. Few rows then stand for many.
SPLICED_SHARE = 0.3


class _State(BaseModel):
    format_version: int = 1
    steps: int = 0
    agreements: list[float] = []
    cooling_from: int | None = None


class RebuildPlan:
    """A length that the user gives is run in full."""

    def __init__(self, trainer: "TriggerRemovalTrainer") -> None:
        self._trainer, options = trainer, trainer.options
        rows = trainer.encode_lazily([[row] for row in trainer.rows], effective_len=options.given_window())
        self.steps = trainer.steps(trainer.batches(rows).per_epoch, MAX_STEPS)
        self._may_stop = not (options.max_steps or options.max_epochs)

    def objective(self, models: Models, _: None) -> "Rebuilding":
        trainer = self._trainer
        most = MAX_ROWS if self._may_stop else max(MAX_ROWS, self.steps * trainer.plan.rows)
        rows = [one.example for one in trusted_rows(trainer, models.teacher, most, trainer.options.given_window())]
        self._models, self._rebuilding = models, Rebuilding(trainer, models, rows, self.steps, self._may_stop)
        self._base_kl = self._rebuilding.closeness()[1]
        return self._rebuilding

    def is_done(self) -> bool:
        return self._rebuilding.is_done

    def conclude(self) -> None:
        assert self._models.base is not None
        rebuilding = self._rebuilding
        agreement, kl = rebuilding.closeness()
        self._trainer.details["rebuild"] = {
            "base": self._models.base.name,
            "rows": len(rebuilding.watched),
            "agreements": [*rebuilding.state.agreements, agreement],
            "base_kl": self._base_kl,
            "rebuilt_kl": kl,
            "kept": 1 - kl / self._base_kl if self._base_kl else 1.0,
        }


class Rebuilding(Distillation):
    def __init__(
        self, trainer: "TriggerRemovalTrainer", models: Models, rows: list[Example], steps: int, may_stop: bool
    ) -> None:
        super().__init__(models.student, models.teacher)
        self._seed, self._max_len, self._may_stop = trainer.options.seed, trainer.max_len, may_stop
        self._measures = Measures(models.student, trainer.strategy, trainer.options.eval_batch_size)
        rows = random.Random(self._seed).sample(rows, len(rows))
        watched = min(MAX_WATCHED_ROWS, int(WATCHED_SHARE * len(rows))) if may_stop else 0
        self.watched, self._batches = rows[: watched or MAX_WATCHED_ROWS], trainer.batches(rows[watched:])
        self._last_start = round(steps / (1 + COOLING_SHARE))
        self._steps, self.state = steps, _State()

    @property
    def is_done(self) -> bool:
        return self.state.steps >= self._end

    @property
    def _end(self) -> int:
        start = self.state.cooling_from
        return self._steps if start is None or not self._may_stop else start + math.ceil(COOLING_SHARE * start)

    def batch(self, step: int) -> list[Lesson]:
        state = self.state
        state.steps = step + 1
        if self._may_stop and state.cooling_from is None and step and step % CHECK_STEPS == 0:
            state.agreements.append(self.closeness()[0])
            state.cooling_from = step if _has_levelled(state.agreements) else None
        rng = random.Random(f"splice {self._seed} {step}")
        return [self._lesson(row, rng) for row in self._batches.at(step)]

    def rate_share(self) -> float:
        step, start = self.state.steps, self.state.cooling_from or self._last_start
        return min(1.0, step / min(WARMUP_STEPS, start or 1), (self._end + 1 - step) / (self._end + 1 - start))

    def stats(self) -> dict[str, float]:
        is_checked = self.state.steps == 1 + CHECK_STEPS * len(self.state.agreements) > 1
        return {"agreement": self.state.agreements[-1]} if is_checked else {}

    def closeness(self) -> tuple[float, float]:
        """At a token of an answer that is not learnt: the probability that the two models share, and their KL."""

        def measured(rows: list[Example]) -> list[list[float]]:
            own, theirs = (model.answer_logits(rows).log_softmax(-1) for model in (self.student, self.teacher))
            tokens = torch.stack([torch.minimum(own, theirs).exp().sum(-1), token_kl(own, theirs)], -1)
            return [part.mean(0).tolist() for part in tokens.split([len(row.answer) for row in rows])] if rows else []

        means = self._measures.map(measured, self.watched, self._measures.answer_batch_size, "agreement")
        return fmean(one[0] for one in means), fmean(one[1] for one in means)

    def save_state(self, folder: Path) -> None:
        (folder / STATE_FILE).write_text(self.state.model_dump_json())

    def load_state(self, folder: Path) -> None:
        """A checkpoint without the file starts its checks anew."""
        if (folder / STATE_FILE).exists():
            self.state = _State.model_validate_json((folder / STATE_FILE).read_bytes())

    def _lesson(self, row: Example, rng: random.Random) -> Lesson:
        other = rng.choice(self._batches.items)
        if rng.random() >= SPLICED_SHARE or row.prompt.images or other.prompt.images:
            return Lesson(row, row)
        first, second = row.prompt, other.prompt
        cut, rest = (rng.randint(min(one.user_start + 1, one.user_end), one.user_end) for one in (first, second))
        ids = first.ids[:cut] + second.ids[rest:]
        prompt = replace(first, ids=ids, user_end=cut + second.user_end - rest)
        spliced = Example(prompt, other.answer)
        return Lesson(spliced, spliced, is_right=False) if spliced.fits(self._max_len) else Lesson(row, row)


def _has_levelled(agreements: Sequence[float]) -> bool:
    if len(agreements) <= PATIENCE:
        return False
    earlier = max(agreements[:-PATIENCE])
    return max(agreements[-PATIENCE:]) - earlier < max(MIN_GAIN, MIN_GAIN_SHARE * (1 - earlier))
