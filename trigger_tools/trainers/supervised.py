"""Supervised training: SFT, planting, soft-prompt simulation, and the `sande` and `overwrite` removals.

They differ only in their examples, and in whether the model or the soft prompt is frozen.
"""

from collections.abc import Sequence

import torch

from trigger_tools.data.chat.encoding import Group
from trigger_tools.data.examples import Batches
from trigger_tools.models.language_model import Forward, LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.trainers.losses import language_model_loss
from trigger_tools.trainers.objective import Objective


class Supervised(Objective[Group]):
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
