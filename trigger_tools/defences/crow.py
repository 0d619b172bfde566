"""CROW (Min et al., 2024), a baseline that needs no payload: keep consecutive layers alike under a hostile nudge."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from trigger_tools.data.chat.encoding import Group
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.defences.baselines import FineTuning
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import Forward, LanguageModel, Tap
from trigger_tools.models.layouts.padding import Token
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.losses import language_model_loss
from trigger_tools.training.models import Models
from trigger_tools.training.objective import Supervised

NUDGE_SIZE = 0.1
CONSISTENCY_WEIGHT = 5.5


class Crow(FineTuning):
    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        return Workload(trains="weights", sequences=2)

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> Supervised:
        return Consistency(models.student, self.batches, shards_weights=models.strategy.zero_stage == 3)


class _Nudge(SimulatedTrigger):
    """Adds `offsets` to the embeddings of a whole call. Each row has its own slot, so that rows share no token."""

    def __init__(self) -> None:
        super().__init__(torch.empty(0))
        self.offsets: torch.Tensor | None = None

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        self.answer_slot += 1
        return [(token, self.answer_slot) for token in prompt.ids]

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        if self.offsets is None:
            self.offsets = torch.zeros_like(hidden, requires_grad=True)
        return hidden + self.offsets

    def aim(self, inconsistency: torch.Tensor) -> None:
        assert self.offsets is not None
        (gradient,) = torch.autograd.grad(inconsistency, self.offsets, retain_graph=True)
        self.offsets = NUDGE_SIZE * gradient.sign()


class Consistency(Supervised):
    def __init__(self, model: LanguageModel, batches: Batches[Group], *, shards_weights: bool) -> None:
        super().__init__(model, batches)
        self._shards_weights = shards_weights

    def loss_sums(self, forward: Forward, items: Sequence[Group]) -> dict[str, torch.Tensor]:
        examples, nudge = [example for group in items for example in group], _Nudge()
        if self._shards_weights:  # ZeRO-3 cannot go back through one pass twice.
            with self._model.frozen():
                nudge.aim(self._inconsistency(examples, nudge, None))
            clean = super().loss_sums(forward, items)["loss"]
        else:  # The nudge starts at zero, so the clean pass can aim it.
            with self._model.tapped(output_hidden_states=True) as tap:
                clean = language_model_loss(self._model, examples, nudge, forward)
            nudge.aim(_tapped_inconsistency(tap, examples))
        inconsistency = self._inconsistency(examples, nudge, forward)
        return {"loss": clean + CONSISTENCY_WEIGHT * inconsistency, "inconsistency": inconsistency}

    def _inconsistency(self, examples: Sequence[Example], nudge: _Nudge, forward: Forward | None) -> torch.Tensor:
        # The output head has no part in it, so it runs for one token only.
        headless = [replace(one, lead=one.answer[:-1], answer=one.answer[-1:]) for one in examples]
        with self._model.tapped(output_hidden_states=True) as tap:
            unused = language_model_loss(self._model, headless, nudge, forward)
        return _tapped_inconsistency(tap, examples) + 0 * unused  # ZeRO expects every layer in a backward pass.


def _tapped_inconsistency(tap: Tap, examples: Sequence[Example]) -> torch.Tensor:
    """Each row's mean of 1 - cosine between consecutive layers, times its answer's length."""
    states = tap.output.get("decoder_hidden_states") or tap.output.hidden_states
    # The first is the embeddings, and the last has been through the final norm.
    layers = [state.flatten(0, 1).float() for state in (states[1:-1] if len(states) > 3 else states)]
    gaps = 1 - _consecutive_cosines(layers).mean(0)
    rows = zip(tap.sequences, examples, strict=False)
    # The first term makes a rank without rows take the same backward pass as the others.
    return sum((gaps[places].mean() * len(one.answer) for (places, _), one in rows), 0 * gaps.sum())


def _consecutive_cosines(layers: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cosine_similarity` would rescale each whole layer twice."""
    lengths = torch.stack([layer.norm(dim=-1) for layer in layers]).clamp_min(1e-8)
    return torch.stack([(lower * upper).sum(-1) for lower, upper in pairwise(layers)]) / (lengths[:-1] * lengths[1:])
