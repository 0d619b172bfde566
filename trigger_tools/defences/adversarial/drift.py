"""Keeps down what adversarial training costs on plain prompts."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import torch
from pydantic import Field, NonNegativeInt

from strategies.devices import Ranks
from trigger_tools.defences.adversarial.loss import Lesson
from trigger_tools.defences.adversarial.rounds import Rounds
from trigger_tools.models.language_model import Forward
from trigger_tools.runs.migrate import StoredState
from trigger_tools.training.objective import WrappedObjective

logger = logging.getLogger(__name__)

# The rate is scaled to one at which the first update would have drifted this far.
USUAL_FIRST_DRIFT, MAX_RATE_SHARE = 0.015, 2.0
MAX_FINAL_DRIFT, FINAL_STEPS = 0.01, 12
# One wrong token spoils a label or a call, and their rows have more to teach than the suspect's probabilities.
RECOVERY_STEPS, EXACT_RECOVERY_STEPS = 16, 64
# In half precision, two calls of one model differ by a KL of up to this much.
MAX_ROUNDING_DRIFT = 0.005


class _State(StoredState):
    file_name = "drift.json"

    steps: NonNegativeInt = 0
    drifts: list[float] = Field(default_factory=list)
    rate_share: float = 1.0
    recovery_steps: NonNegativeInt = Field(0, alias="mended")


class DriftGuard(WrappedObjective[Lesson]):
    """Drift is a step's KL from the suspect on plain prompts, taken before the model learns from them.

    If the removal `may_stop` by itself and has drifted far, steps on plain prompts alone then recover from that.
    They do not reach the backdoor, and so do not teach it again.
    """

    def __init__(self, rounds: Rounds, ranks: Ranks, *, may_stop: bool, may_scale_rate: bool) -> None:
        super().__init__(rounds)
        self._rounds = rounds
        self._ranks = ranks
        self._may_stop = may_stop
        self._may_scale_rate = may_scale_rate
        self._state = _State()
        self._recovery_steps = EXACT_RECOVERY_STEPS if rounds.material.is_mostly_exact else RECOVERY_STEPS

    @property
    def is_finished(self) -> bool:
        state = self._state
        has_drifted = fmean(state.drifts[-FINAL_STEPS:] or [0]) - self._rounding_drift > MAX_FINAL_DRIFT
        return self._is_over and (not has_drifted or state.recovery_steps >= self._recovery_steps)

    @property
    def _rounding_drift(self) -> float:
        """The first step's, which is taken before any update."""
        is_exact = self._rounds.loss.model.dtype == torch.float32
        return 0.0 if is_exact or not self._state.drifts else min(self._state.drifts[0], MAX_ROUNDING_DRIFT)

    @property
    def _is_over(self) -> bool:
        return self._may_stop and self._rounds.stopping.is_over

    def batch(self, step: int) -> Sequence[Lesson]:
        state = self._state
        state.steps, state.recovery_steps = step + 1, state.recovery_steps + 1 if self._is_over else 0
        if state.recovery_steps:
            material = self._rounds.material
            return [Lesson(row, is_exact=row in material.exact_rows) for row in material.batches.at(step)]
        if self._may_scale_rate and step == len(state.drifts) == 2:
            # Drift grows with the rate's square.
            first = max(state.drifts[1] - self._rounding_drift, 1e-12)
            state.rate_share = min(MAX_RATE_SHARE, (USUAL_FIRST_DRIFT / first) ** 0.5)
            logger.info("By how far this model moves, the learning rate is set to %.0f%%.", 100 * state.rate_share)
        return super().batch(step)

    def loss_sums(self, forward: Forward, items: Sequence[Lesson]) -> dict[str, torch.Tensor]:
        if self._state.recovery_steps:
            return self._rounds.loss(items, None, forward)
        return super().loss_sums(forward, items)

    def after_step(self, parts: Mapping[str, torch.Tensor]) -> None:
        if not self._state.recovery_steps:
            self._state.drifts.append(self._ranks.sum(parts["drift"]).item())
            super().after_step(parts)

    def sequence_weight(self, answer_tokens: int) -> float:
        return 1 if self._state.recovery_steps else super().sequence_weight(answer_tokens)

    def rate_share(self) -> float:
        """It falls while recovering, or the noise of small batches would cost as much as they win."""
        step, steps = self._state.recovery_steps, self._recovery_steps
        # That noise adds up with the root of the steps.
        return self._state.rate_share * ((RECOVERY_STEPS / steps) ** 0.5 * (1 - (step - 1) / steps) if step else 1)

    def stats(self) -> dict[str, float]:
        return {"mended": self._state.recovery_steps} if self._state.recovery_steps else super().stats()

    def save_state(self, folder: Path) -> None:
        super().save_state(folder)
        self._state.save(folder)

    def load_state(self, folder: Path) -> None:
        super().load_state(folder)
        self._state = _State.load(folder)
