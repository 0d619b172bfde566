"""What a defence is."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from trigger_tools.memory.workload import Workload
from trigger_tools.options.plugins import Plugin

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.models import Models
    from trigger_tools.trainers.objective import Objective
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


@dataclass(frozen=True)
class Plan:
    """`objective` takes the models and the simulated trigger. Training ends after `steps`, or once `is_done`.
    `conclude` then runs, before the model is exported.

    A defence that needs a simulated trigger gives a `simulation`: its defaults for that trainer's options.
    """

    steps: int
    objective: Callable[[Models, Any], Objective[Any]]
    simulation: Mapping[str, Any] | None = None
    is_done: Callable[[], bool] = bool
    conclude: Callable[[], None] = lambda: None


class Defence(Plugin):
    """Its fields are its own options. Only one that `knows_trigger` may read the real trigger."""

    needs_payload: ClassVar[bool] = True
    needs_answers: ClassVar[bool] = True
    knows_trigger: ClassVar[bool] = False
    starts_from_base: ClassVar[bool] = False
    # For the shared options that the user leaves unset.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Whether its default rate is for a model of width 768, and falls as the width grows.
    scales_rate: ClassVar[bool] = False
    # A checkpoint goes on with its own values of these, unless the user gives others.
    resumed_options: ClassVar[tuple[str, ...]] = ()

    def workload(self, window: int, source: ModelSource) -> Workload:
        """What it holds in memory, given `--train_effective_len`."""
        return Workload(trains="weights", window=window)

    @abstractmethod
    def plan(self, trainer: TriggerRemovalTrainer) -> Plan:
        """Encode the trainer's rows, so that bad ones are refused before any weights load."""
