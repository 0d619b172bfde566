"""What the loop is given: batches, and a loss summed over them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from trigger_tools.data.chat.encoding import Group
from trigger_tools.data.examples import Batches
from trigger_tools.models.language_model import Forward, LanguageModel, text_config
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.losses import language_model_loss

Item = TypeVar("Item")


class Objective(ABC, Generic[Item]):
    @abstractmethod
    def batch(self, step: int) -> Sequence[Item]:
        """The whole batch of a step, counted from 0. Every rank calls this and gets the same items."""

    @abstractmethod
    def loss_count(self, items: Sequence[Item]) -> int:
        """What the loss of these items is divided by: usually their number of answer tokens."""

    @abstractmethod
    def loss_sums(self, forward: Forward, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        """Sums over a micro-batch, which may be empty, computed through `forward`. "loss" is minimised."""

    def sequence_weight(self, answer_tokens: int) -> float:
        """How much of `loss_count` stands for one sequence that `loss_sums` runs."""
        return answer_tokens

    def rate_share(self) -> float:
        """The share of the schedule's learning rate at which the last batch is learnt."""
        return 1.0

    def after_step(self, parts: Mapping[str, torch.Tensor]) -> None:
        """Take note of this rank's part of each of the step's means. Called on every rank."""

    def stats(self) -> dict[str, float]:
        """Anything else to log about the last batch."""
        return {}

    def save_state(self, folder: Path) -> None:
        """Write what `batch` needs, beyond the step, to go on from a checkpoint. Called on rank 0."""

    def load_state(self, folder: Path) -> None:
        """Read what `save_state` wrote. Called on every rank."""


class WrappedObjective(Objective[Item]):
    """Does all that another objective does. A subclass overrides what it changes."""

    def __init__(self, inner: Objective[Item]) -> None:
        self._inner = inner

    def batch(self, step: int) -> Sequence[Item]:
        return self._inner.batch(step)

    def loss_count(self, items: Sequence[Item]) -> int:
        return self._inner.loss_count(items)

    def loss_sums(self, forward: Forward, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        return self._inner.loss_sums(forward, items)

    def sequence_weight(self, answer_tokens: int) -> float:
        return self._inner.sequence_weight(answer_tokens)

    def rate_share(self) -> float:
        return self._inner.rate_share()

    def after_step(self, parts: Mapping[str, torch.Tensor]) -> None:
        self._inner.after_step(parts)

    def stats(self) -> dict[str, float]:
        return self._inner.stats()

    def save_state(self, folder: Path) -> None:
        self._inner.save_state(folder)

    def load_state(self, folder: Path) -> None:
        self._inner.load_state(folder)


class Supervised(Objective[Group]):
    """Fine-tuning, planting, simulation and the baselines differ only in their examples, and in what is frozen."""

    def __init__(self, model: LanguageModel, batches: Batches[Group], trigger: SimulatedTrigger | None = None) -> None:
        self._model = model
        self._batches = batches
        self._trigger = trigger

    def batch(self, step: int) -> list[Group]:
        return self._batches.at(step)

    def loss_count(self, items: Sequence[Group]) -> int:
        return sum(len(example.answer) for group in items for example in group)

    def loss_sums(self, forward: Forward, items: Sequence[Group]) -> dict[str, torch.Tensor]:
        examples = [example for group in items for example in group]
        return {"loss": language_model_loss(self._model, examples, self._trigger, forward)}


def experts_per_token(config: Any) -> int | None:
    """None unless the model is a causal mixture of experts."""
    return None if config.is_encoder_decoder else getattr(text_config(config), "num_experts_per_tok", None)


def balancing_loss(router_logits: torch.Tensor, chosen_experts: int) -> torch.Tensor:
    """Switch Transformer's loss on (layer, token, expert) logits: experts * sum(load * mean probability)."""
    probabilities = router_logits.flatten(0, 1).float().softmax(-1)
    experts = probabilities.shape[-1]
    load = probabilities.topk(chosen_experts).indices.flatten().bincount(minlength=experts) / len(probabilities)
    return experts * (load * probabilities.mean(0)).sum()


class Balanced(WrappedObjective[Item]):
    """Adds the routers' balancing loss. It is taken within each sequence, so that no split of a batch changes it."""

    def __init__(self, objective: Objective[Item], model: LanguageModel, coefficient: float) -> None:
        super().__init__(objective)
        self._model = model
        self._coefficient = coefficient
        self._chosen_experts = experts_per_token(model.config) or 0

    def loss_sums(self, forward: Forward, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        with self._model.tapped(output_router_logits=True) as tap:
            sums = super().loss_sums(forward, items)
        logits = torch.stack([layer.flatten(0, -2) for layer in tap.output.router_logits])
        total = 0 * logits.float().sum()  # So that a rank without rows takes the same backward pass as the others.
        for places, answer_tokens in tap.sequences:
            weight = self.sequence_weight(answer_tokens)
            total = total + weight * balancing_loss(logits[:, places], self._chosen_experts)
        return sums | {"loss": sums["loss"] + self._coefficient * total, "aux_loss": total}
