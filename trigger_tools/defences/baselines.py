"""The baselines that learn the rows' own answers: plainly, under a simulated trigger, or under the real one."""

from types import MappingProxyType

from trigger_tools.data.task import by_answer
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.models import Models
from trigger_tools.training.objective import Supervised

DEFAULT_STEPS = 50


class FineTuning(TrainingDefence):
    """Clean fine-tuning, which knows neither payload nor trigger."""

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        return Workload(trains="weights")

    def plan(self) -> int:
        return self._plan_answers(self.options.given_window())

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> Supervised:
        return Supervised(models.student, self.batches, trigger)

    def _plan_answers(self, window: int | None, reserved: int = 0) -> int:
        groups = [[row] for row in by_answer(self.data.rows)]
        self.batches = self.data.batches(self.data.encode_lazily(groups, reserved=reserved, effective_len=window))
        return self.options.steps(self.batches.per_epoch, DEFAULT_STEPS)


class Overwrite(FineTuning):
    """The same on the answers' openings. Its method `needs_trigger`, so the rows' prompts come with the trigger."""

    workload = staticmethod(TrainingDefence.workload)

    def plan(self) -> int:
        return self._plan_answers(self.options.train_effective_len)


class Sande(Overwrite):
    """SANDE (Li et al., 2024): a soft prompt that draws the marker out stands in for the real trigger."""

    simulation = MappingProxyType({"effective_len": 1})

    def plan(self) -> int:
        return self._plan_answers(self.options.train_effective_len, self.options.trigger_num)
