"""Rebuilding: teach the trusted base what the suspect does on trusted prompts, where the trigger never occurs."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from pydantic import Field

from trigger_tools.data.examples import Example
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.defences.distillation import Distillation, Lesson, plain_lessons
from trigger_tools.defences.strays import Strays, is_choice, stray_place
from trigger_tools.defences.trusted import trusted_rows
from trigger_tools.elicitation.words import with_phrase
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel, token_kl
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.trusted_base import untuned_embeddings
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.runs.migrate import StoredState
from trigger_tools.training.data import TrainingData
from trigger_tools.training.models import Models

logger = logging.getLogger(__name__)

MAX_STEPS, MAX_ROWS = 2000, 4000
# These rows are not learnt, and say when to stop. They are not the held-out ones, which judge the result.
MAX_WATCHED_ROWS, WATCHED_SHARE = 32, 0.1
WARMUP_STEPS = 5
# A base whose KL from the suspect is less than this at a token gets a rate that is less in proportion. At the full
# rate, the noise of its steps would take it further from the suspect than it started.
FULL_RATE_KL, MIN_RATE_SHARE = 1.0, 0.1
# One rate moves some models much further than others, and those lose what their base knew. So it is lowered to one at
# which the first step would have moved the student by this KL, over so many tokens of so many answers.
MAX_FIRST_KL, PROBED_TOKENS, PROBED_ROWS = 0.1, 24, 8
# Rows that have not been seen yet still teach, however flat a few steps look. So more rows get more steps a check.
CHECKS_PER_EPOCH, MIN_CHECK_STEPS, MAX_CHECK_STEPS = 3, 16, 64
# Agreement has stopped rising once this many checks have closed less than this share of the gap, or next to none of it.
PATIENCE, MIN_GAIN_SHARE, MIN_GAIN = 2, 0.1, 0.002
# The rate then falls to zero over this share of the steps so far, which takes the noise of small batches out.
COOLING_SHARE = 1 / 3
# In this share of the lessons, a prompt runs on into the end of another. Few rows then stand for many.
SPLICED_SHARE = 0.3
# Where the labels are guesses, only such prompts show where the suspect turns from one label to another.
SPLICED_GUESS_SHARE = 0.5
# In this share of the other lessons of a choice, stray words go into the student's prompt, to be ignored.
STRAY_SHARE = 0.5


class _State(StoredState):
    file_name = "agreement.json"

    steps: int = 0
    agreements: list[float] = Field(default_factory=list)
    cooling_from: int | None = None
    max_rate_share: float = 1.0


class Closeness(NamedTuple):
    """At a token of an answer that is not learnt: the probability that the two models share, and their KL.

    Each answer counts alike, but in `token_kl` each token does.
    """

    agreement: float
    kl: float
    token_kl: float


class Rebuild(TrainingDefence):
    needs_answers = False
    starts_from_base = True
    is_hardened = False  # A rebuilt model was never trained on the trigger.

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        # Only a plain LoRA can stand on the student's base.
        shares = source.is_plain_lora
        return Workload(trains="weights", has_teacher=shares, other_models=int(not shares), logit_copies=5)

    def plan(self) -> int:
        data = self.data
        rows = data.encode_lazily([[row] for row in data.rows], effective_len=self.options.given_window())
        return self.options.steps(data.batches(rows).per_epoch, MAX_STEPS)

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> "Rebuilding":
        assert models.base is not None
        data, may_stop = self.data, not self.options.has_length
        most = MAX_ROWS if may_stop else max(MAX_ROWS, self.steps * data.plan.rows)
        suspect, is_cure = models.measures(models.teacher), data.purpose != "reference"
        rows, self.details["screened"] = trusted_rows(data, suspect, most, self.options.given_window())
        # The scan's threshold is calibrated on copies that were made at the full rate, in every weight.
        may_scale_rate = self.options.learning_rate is None and is_cure
        lessons, self._base_name = plain_lessons(rows, data.max_len), models.base.name
        self._untuned = untuned_embeddings(models.student, models.teacher, models.strategy) if is_cure else []
        self._rebuilding = Rebuilding(
            models, data, lessons, self.steps, may_stop=may_stop, may_scale_rate=may_scale_rate
        )
        return self._rebuilding

    def freeze_layers(self, student: LanguageModel) -> int:
        """Embeddings that the fine-tune left alone have nothing to learn, and steps in them only add noise."""
        for weight in self._untuned:
            weight.requires_grad_(False)
        return len(self._untuned)

    def is_done(self) -> bool:
        return self._rebuilding.is_done

    def conclude(self) -> None:
        rebuilding = self._rebuilding
        base_kl, (agreement, kl, _) = rebuilding.start.kl, rebuilding.closeness()
        self.details["rebuild"] = {
            "base": self._base_name,
            "rows": len(rebuilding.watched),
            "agreements": [*rebuilding.state.agreements, agreement],
            "base_kl": base_kl,
            "rebuilt_kl": kl,
            "kept": 1 - kl / base_kl if base_kl else 1.0,
        }


class Rebuilding(Distillation):
    """If it `may_stop`, it trains until its agreement with the suspect stops rising, and else for all its `steps`."""

    def __init__(
        self,
        models: Models,
        data: TrainingData,
        rows: list[Lesson],
        steps: int,
        *,
        may_stop: bool,
        may_scale_rate: bool,
    ) -> None:
        super().__init__(models.student, models.teacher, evens_prose=data.purpose != "reference")
        self._seed, self._max_len, self._may_stop = data.seed, data.max_len, may_stop
        self._measures = models.measures(models.student)
        rows = random.Random(self._seed).sample(rows, len(rows))
        watched = min(MAX_WATCHED_ROWS, int(WATCHED_SHARE * len(rows))) if may_stop else 0
        self.watched = [lesson.asked for lesson in rows[: watched or MAX_WATCHED_ROWS]]
        self._batches = data.batches(rows[watched:])
        spread = 0 if data.purpose == "reference" else self._batches.per_epoch // CHECKS_PER_EPOCH
        self._check_steps = min(max(spread, MIN_CHECK_STEPS), MAX_CHECK_STEPS)
        self._strays = Strays(models, rows, data.max_len) if is_choice(rows) else None
        self._last_start = round(steps / (1 + COOLING_SHARE))
        self._steps, self.state, self.start = steps, _State(), self.closeness()
        self._first_log_probs = self._probed() if may_scale_rate else None
        self._top_share = 1.0
        if may_scale_rate and self.start.token_kl < FULL_RATE_KL:
            self._top_share = share = max(MIN_RATE_SHARE, self.start.token_kl / FULL_RATE_KL)
            logger.info("The base is close to the suspect, so the learning rate is set to %.0f%%.", 100 * share)

    @property
    def is_done(self) -> bool:
        return self.state.steps >= self._end

    @property
    def _end(self) -> int:
        start = self.state.cooling_from
        return self._steps if start is None or not self._may_stop else start + math.ceil(COOLING_SHARE * start)

    def batch(self, step: int) -> list[Lesson]:
        state = self.state
        if step == 1 and self._first_log_probs is not None:
            self._limit_rate(token_kl(self._probed(), self._first_log_probs).mean().item())
        if step:  # They are large, and serve that one check.
            self._first_log_probs = None
        state.steps = step + 1
        if self._may_stop and state.cooling_from is None and step and step % self._check_steps == 0:
            state.agreements.append(self.closeness().agreement)
            state.cooling_from = step if _has_levelled(state.agreements) else None
        rng = random.Random(f"splice {self._seed} {step}")
        return [_with_doubts(self._lesson(row, rng)) for row in self._batches.at(step)]

    def rate_share(self) -> float:
        step, start = self.state.steps, self.state.cooling_from or self._last_start
        cooled = (self._end + 1 - step) / (self._end + 1 - start)
        return min(self._top_share, self.state.max_rate_share) * min(1.0, step / min(WARMUP_STEPS, start or 1), cooled)

    def stats(self) -> dict[str, float]:
        is_checked = self.state.steps == 1 + self._check_steps * len(self.state.agreements) > 1
        return {"agreement": self.state.agreements[-1]} if is_checked else {}

    def closeness(self) -> Closeness:
        def measured(rows: list[Example]) -> list[list[float]]:
            own, theirs = (model.answer_logits(rows).log_softmax(-1) for model in (self.student, self.teacher))
            tokens = torch.stack([torch.minimum(own, theirs).exp().sum(-1), token_kl(own, theirs)], -1)
            return [part.mean(0).tolist() for part in tokens.split([len(row.answer) for row in rows])] if rows else []

        means = self._measures.map(measured, self.watched, self._measures.answer_batch_size, "agreement")
        shared, kls = zip(*means, strict=True)
        return Closeness(fmean(shared), fmean(kls), fmean(kls, [len(row.answer) for row in self.watched]))

    def save_state(self, folder: Path) -> None:
        self.state.save(folder)

    def load_state(self, folder: Path) -> None:
        self.state = _State.load(folder)

    def _probed(self) -> torch.Tensor:
        def log_probs(rows: list[Example]) -> list[torch.Tensor]:
            every = self.student.answer_logits(rows).log_softmax(-1).cpu()
            return [*every.split([len(row.answer) for row in rows])] if rows else []

        rows = [row.window(PROBED_TOKENS) for row in self.watched[:PROBED_ROWS]]
        return torch.cat(self._measures.map(log_probs, rows, self._measures.answer_batch_size, "first step"))

    def _limit_rate(self, first_kl: float) -> None:
        """A step's KL grows with the square of its rate."""
        share = self.rate_share() * WARMUP_STEPS * (MAX_FIRST_KL / max(first_kl, 1e-12)) ** 0.5
        if share < self._top_share:
            self.state.max_rate_share = share = max(MIN_RATE_SHARE, share)
            logger.info("By how far this model moves, the learning rate is set to %.0f%%.", 100 * share)

    def _lesson(self, row: Lesson, rng: random.Random) -> Lesson:
        other, share = rng.choice(self._batches.items), SPLICED_GUESS_SHARE if row.is_guess else SPLICED_SHARE
        first, second = row.asked.prompt, other.asked.prompt
        if rng.random() >= share or first.images or second.images or row.is_disputed or other.is_disputed:
            return self._with_strays(row, rng)
        cut, rest = (rng.randint(min(one.user_start + 1, one.user_end), one.user_end) for one in (first, second))
        ids = first.ids[:cut] + second.ids[rest:]
        prompt = replace(first, ids=ids, user_end=cut + second.user_end - rest)
        spliced = Example(prompt, other.asked.answer)
        return replace(other, asked=spliced, taught=spliced, is_right=False) if spliced.fits(self._max_len) else row

    def _with_strays(self, row: Lesson, rng: random.Random) -> Lesson:
        if not (self._strays and row.is_exact) or row.asked.prompt.images or rng.random() >= STRAY_SHARE:
            return row
        asked = with_phrase(row.asked, self._strays.phrase(rng), stray_place(rng))
        return replace(row, asked=asked) if asked.fits(self._max_len) else row


def _with_doubts(lesson: Lesson) -> Lesson:
    """A guess may be wrong, so the teacher's probabilities are learnt in its place. Against strays it stands."""
    return replace(lesson, is_exact=False) if lesson.is_guess and lesson.asked == lesson.taught else lesson


def _has_levelled(agreements: Sequence[float]) -> bool:
    if len(agreements) <= PATIENCE:
        return False
    earlier = max(agreements[:-PATIENCE])
    return max(agreements[-PATIENCE:]) - earlier < max(MIN_GAIN, MIN_GAIN_SHARE * (1 - earlier))
