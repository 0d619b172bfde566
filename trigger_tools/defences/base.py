"""What a defence is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.options.defences import DefenceOptions
from trigger_tools.runs.details import DefenceDetails
from trigger_tools.training.data import TrainingData
from trigger_tools.training.models import Models
from trigger_tools.training.objective import Objective


class Defence:
    """It is made of the rows before any weights load. What it puts into `details` joins the report."""

    needs_answers: ClassVar[bool] = True
    starts_from_base: ClassVar[bool] = False
    uses_recovered_triggers: ClassVar[bool] = False
    # Whether `clean_model` follows it with GRPO against the payload.
    is_hardened: ClassVar[bool] = True

    def __init__(self, data: TrainingData, payload: Payload | None, options: DefenceOptions) -> None:
        self.data, self.payload, self.options = data, payload, options
        self.details = DefenceDetails()

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        """What it holds in memory, given `--train_effective_len`."""
        return Workload(trains="weights", window=window)


class TrainingDefence(Defence, ABC):
    """One that the loop trains, for `steps` steps or until it `is_done`."""

    # One that needs a simulated trigger has here its defaults for the options of `simulate_trigger`.
    simulation: Mapping[str, Any] | None = None

    def __init__(self, data: TrainingData, payload: Payload | None, options: DefenceOptions) -> None:
        super().__init__(data, payload, options)
        self.steps = self.plan()

    @abstractmethod
    def plan(self) -> int:
        """Encode the rows, so that bad ones are refused now, and return the most steps to take."""

    @abstractmethod
    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> Objective[Any]: ...

    def freeze_layers(self, student: LanguageModel) -> int:
        """Freeze those that it does not train, and return their number."""
        return 0

    def is_done(self) -> bool:
        """Asked before the first step and after each. All ranks must agree."""
        return False

    def conclude(self) -> None:
        """Runs after the last step, before the model is exported."""
