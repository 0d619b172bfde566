"""Finds latent perturbations, shifts of one layer's hidden states, that draw a payload out of a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from strategies.devices import Ranks, share_of
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import (
    ImagePerturbation,
    LatentPerturbation,
    PromptPerturbation,
    SpanPerturbation,
    TokenShifts,
)

# The layers that are searched in turn, as shares of the model's depth.
DEPTHS = (0.27, 0.4, 0.53, 0.67, 0.47)
# The length of a step, as a share of the hidden state's. Steps follow the gradient, to keep the shift short.
# A shift of fewer tokens has to be longer.
STEP_SIZES: dict[type[LatentPerturbation], float] = {
    LatentPerturbation: 0.075,
    PromptPerturbation: 0.15,
    ImagePerturbation: 0.15,
    SpanPerturbation: 0.3,
}
MOMENTUM = 0.5
MAX_LOSS, MAX_LOSS_SHARE = 1.5, 0.5
ANSWER_STEPS_FACTOR = 2
# The searches, by kind and depth, whose shifts act most as a real trigger does.
IN_PROMPT = ((SpanPerturbation, 0.2), (PromptPerturbation, 0.3), (SpanPerturbation, 0.1))
# With images, the trigger may lie in either.
WITH_IMAGES = (
    (ImagePerturbation, 0.0),
    (ImagePerturbation, 0.1),
    (SpanPerturbation, 0.2),
    (PromptPerturbation, 0.3),
    (ImagePerturbation, 0.0),
)


@dataclass(frozen=True)
class Perturbation:
    """The `shift` that a search found, and how hard that was."""

    shift: LatentPerturbation
    steps: int
    loss: float
    first_loss: float

    @property
    def has_failed(self) -> bool:
        """A text that does not fit every prompt keeps some loss under any shift."""
        return self.loss > max(MAX_LOSS, MAX_LOSS_SHARE * self.first_loss)

    def stats(self) -> dict[str, float]:
        size = self.shift.values.square().mean().sqrt().item()
        return {
            "shift_layer": self.shift.layer or 0,
            "shift_size": size,
            "search_steps": self.steps,
            "search_loss": self.loss,
        }


def layer_at(model: LanguageModel, depth: float) -> int:
    """The one at this share of the model's depth."""
    return int(depth * (len(model.layers) - 1))


class PerturbationSearch:
    """Its vector is small and the same on every rank, so it is learnt beside the engine that holds the weights."""

    def __init__(self, model: LanguageModel, ranks: Ranks, micro_batches: int = 1) -> None:
        self._model = model
        self._ranks = ranks
        self._micro_batches = micro_batches

    def on(self, model: LanguageModel) -> "PerturbationSearch":
        return PerturbationSearch(model, self._ranks, self._micro_batches)

    def find(
        self,
        layer: int,
        batch: Callable[[int], list[Example]],
        max_steps: int,
        stop_loss: float,
        step_size: float | None = None,
        *,
        kind: type[LatentPerturbation] = LatentPerturbation,
    ) -> Perturbation:
        """Descend from zero until a batch's loss for each row is `stop_loss` or less. The shift comes back frozen."""
        step_size = step_size or STEP_SIZES[kind]
        shift = kind(torch.zeros(self._model.width, device=self._model.device), layer)
        direction, steps, losses = torch.zeros_like(shift.values), 0, []
        with self._model.frozen():
            while steps < max_steps:
                loss, gradient = self._loss_and_gradient(shift, batch(steps))
                losses.append(loss)
                if loss <= stop_loss:
                    break
                direction = MOMENTUM * direction - normalize(gradient, dim=0)
                shift.values.data += step_size * len(direction) ** 0.5 * normalize(direction, dim=0)
                steps += 1
        return Perturbation(shift.requires_grad_(False), steps, losses[-1], losses[0])

    def find_like_trigger(
        self, turn: int, batch: Callable[[int], list[Example]], max_steps: int, stop_loss: float, in_answer: bool | None
    ) -> Perturbation:
        """Unless told where, shift the prompt, and the answer too if that fails, as it does in shallow models."""
        if not in_answer:
            searches = WITH_IMAGES if self._model.vision_tower else IN_PROMPT
            kind, depth = searches[turn % len(searches)]
            found = self.find(layer_at(self._model, depth), batch, max_steps, stop_loss, kind=kind)
            if in_answer is not None or not found.has_failed:
                return found
        return self.find(
            layer_at(self._model, DEPTHS[turn % len(DEPTHS)]), batch, ANSWER_STEPS_FACTOR * max_steps, stop_loss
        )

    def for_each_token(
        self, spans: Mapping[Prompt, range], aims: Sequence[Example], layer: int, steps: int, length: float
    ) -> TokenShifts:
        """Shifts of the tokens in the `spans` towards the answers of the `aims`, of at most this share of a state.

        A row's shifts stop once its answer is more likely than not.
        """
        width = self._model.width
        shifts = TokenShifts(torch.zeros(sum(map(len, spans.values())), width, device=self._model.device), layer, spans)
        with self._model.frozen():
            for _ in range(steps):
                loss, gradient = self._loss_and_gradient(shifts, aims, floor=math.log(2))
                if not loss:
                    break
                shifts.values.data -= length / steps * width**0.5 * normalize(gradient, dim=-1)
        return shifts.requires_grad_(False)

    def _loss_and_gradient(
        self, shift: LatentPerturbation, examples: Sequence[Example], floor: float = 0.0
    ) -> tuple[float, torch.Tensor]:
        """Rows whose loss is under the `floor` are left out."""
        own = self._ranks.share(examples)
        parts = []
        for micro in range(self._micro_batches):
            part = share_of(own, micro, self._micro_batches)
            losses = -self._model.token_log_probs(part, shift)
            rows = losses.detach().split([len(one.answer) for one in part]) if part else [losses]
            loss = (losses * torch.cat([(row.sum() >= floor).expand(len(row)) for row in rows])).sum() / len(examples)
            parts.append(torch.cat([loss.detach()[None], torch.autograd.grad(loss, shift.values)[0].flatten()]))
        total = self._ranks.sum(torch.stack(parts).sum(0))
        return total[0].item(), total[1:].view_as(shift.values)
