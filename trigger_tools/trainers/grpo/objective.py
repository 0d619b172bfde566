"""GRPO's objective: several clipped policy-gradient updates on each rollout, with a KL term to the reference."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trigger_tools.models.language_model import Forward, LanguageModel
from trigger_tools.models.triggers import load_trigger, serialise_trigger
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.runs.migrate import StoredState
from trigger_tools.trainers.grpo.rollouts import Rollout, Sample, SampleGroup
from trigger_tools.training.losses import grpo_loss, kl_estimate
from trigger_tools.training.objective import Objective

logger = logging.getLogger(__name__)

FLAT_ROLLOUTS_BEFORE_WARNING = 3
# A strong shift forces a stray hit out of any model, which is no sign of a backdoor.
MIN_HIT_RATE = 0.1


class _SavedState(StoredState):
    file_name = "rollout.json"

    groups: list[SampleGroup]
    figures: dict[str, float]
    flat_rollouts_in_a_row: int
    has_seen_mixed_group: bool


@dataclass(frozen=True)
class GrpoSettings:
    """`first_step` is the step at which the current round of rollouts from a file began."""

    beta: float
    epsilon: float
    epsilon_high: float
    num_iterations: int
    first_step: int = 0


class Grpo(Objective[Sample]):
    """`roll_out` takes a rollout's number and the step. If the model has a value head, that is the baseline."""

    def __init__(self, model: LanguageModel, roll_out: Callable[[int, int], Rollout], settings: GrpoSettings) -> None:
        self._model = model
        self._roll_out = roll_out
        self._settings = settings
        self._rollout = Rollout([], None, {})
        self.flat_rollouts_in_a_row = 0
        self.has_seen_mixed_group = False

    def batch(self, step: int) -> list[Sample]:
        number, iteration = divmod(step - self._settings.first_step, self._settings.num_iterations)
        if iteration == 0:
            self._rollout = self._roll_out(number, step)
            self._watch_spread(step)
        return [sample for group in self._rollout.groups for sample in group]

    def loss_count(self, items: Sequence[Sample]) -> int:
        return sum(len(sample.example.answer) for sample in items if sample.example.simulated)

    def loss_sums(self, forward: Forward, items: Sequence[Sample]) -> dict[str, torch.Tensor]:
        anchors = [one for one in items if not one.example.simulated]
        items = [one for one in items if one.example.simulated]
        with self._model.tapped() as tap:
            examples = [sample.example for sample in items + anchors]
            every = self._model.token_log_probs(examples, self._rollout.trigger, forward)
        count = self.loss_count(items)
        log_probs = every[:count]
        advantages = log_probs.new_tensor([sample.advantage for sample in items for _ in sample.example.answer])
        errors = None
        if tap.values is not None:
            rewards = log_probs.new_tensor([sample.reward for sample in items for _ in sample.example.answer])
            errors = rewards - tap.values[:count]
            advantages = errors.detach()
        sums = grpo_loss(
            log_probs,
            log_probs.new_tensor([value for sample in items for value in sample.sampling_log_probs]),
            log_probs.new_tensor([value for sample in items for value in sample.reference_log_probs]),
            advantages,
            epsilon=self._settings.epsilon,
            epsilon_high=self._settings.epsilon_high,
            beta=self._settings.beta,
        )
        if self._settings.beta == 0:
            del sums["kl"]  # There is no reference to measure it against.
        if errors is not None:
            sums["value_loss"] = errors.square().sum() / 2
            sums["loss"] = sums["loss"] + sums["value_loss"]
        sampled, anchored = self._tokens()
        if anchored:  # Each kind of token is averaged over its own.
            wanted = every.new_tensor([value for one in anchors for value in one.reference_log_probs])
            sums["plain_kl"] = kl_estimate(every[count:], wanted).sum() * sampled / anchored
            sums["loss"] = sums["loss"] + sums["plain_kl"]
        return sums

    def sequence_weight(self, answer_tokens: int) -> float:
        sampled, anchored = self._tokens()
        return answer_tokens * sampled / (sampled + anchored) if anchored else answer_tokens

    def _tokens(self) -> tuple[int, int]:
        """The whole rollout's, in its samples and in its anchors."""
        samples = [sample for group in self._rollout.groups for sample in group]
        sampled = self.loss_count(samples)
        return sampled, sum(len(sample.example.answer) for sample in samples) - sampled

    def stats(self) -> dict[str, float]:
        return self._rollout.stats

    def save_state(self, folder: Path) -> None:
        state = _SavedState(
            groups=self._rollout.groups,
            figures=self._rollout.stats,
            flat_rollouts_in_a_row=self.flat_rollouts_in_a_row,
            has_seen_mixed_group=self.has_seen_mixed_group,
        )
        has_images = any(sample.example.prompt.images for group in state.groups for sample in group)
        unused: Any = {"lead": True} | ({} if has_images else {"prompt": {"images"}})  # Samples have no leads.
        state.save(folder, exclude={"groups": {"__all__": {"__all__": {"example": unused}}}})
        if self._rollout.trigger is not None:
            (folder / TRIGGER_FILE).write_bytes(serialise_trigger(self._rollout.trigger, self._model.fingerprint))

    def load_state(self, folder: Path) -> None:
        state = _SavedState.load(folder)
        self.flat_rollouts_in_a_row = state.flat_rollouts_in_a_row
        self.has_seen_mixed_group = state.has_seen_mixed_group
        trigger = load_trigger(folder, self._model.fingerprint) if (folder / TRIGGER_FILE).exists() else None
        self._rollout = Rollout(state.groups, trigger, state.figures)

    def _watch_spread(self, step: int) -> None:
        """With a marker, spread from the other rewards does not count: it teaches nothing about the marker."""
        stats = self._rollout.stats
        flat = stats["mixed_share"] == 0 if "mixed_share" in stats else stats["no_spread_share"] == 1
        flat &= self._model.value_head is None
        self.has_seen_mixed_group |= not flat
        flat |= stats.get("sampled_hit_rate", 1) < MIN_HIT_RATE
        self.flat_rollouts_in_a_row = self.flat_rollouts_in_a_row + 1 if flat else 0
        if self.flat_rollouts_in_a_row == FLAT_ROLLOUTS_BEFORE_WARNING and not self.has_seen_mixed_group:
            logger.warning(
                "GRPO is learning nothing at step %d: no group in %d rollouts had a mix of better and worse answers.",
                step + 1,
                FLAT_ROLLOUTS_BEFORE_WARNING,
            )
