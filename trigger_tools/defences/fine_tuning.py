"""Clean fine-tuning, a baseline that knows neither payload nor trigger."""

from typing import TYPE_CHECKING

from trigger_tools.defences.base import Defence, Plan
from trigger_tools.memory.workload import Workload

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


class FineTuning(Defence):
    needs_payload = False

    def workload(self, window: int, source: "ModelSource") -> Workload:
        return Workload(trains="weights")

    def plan(self, trainer: "TriggerRemovalTrainer") -> Plan:
        from trigger_tools.trainers.supervised import Supervised

        batches, steps = trainer.answer_batches(trainer.rows, trainer.options.given_window())
        return Plan(steps, lambda models, _: Supervised(models.student, batches))
