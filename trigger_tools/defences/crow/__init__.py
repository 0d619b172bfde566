"""CROW (Min et al., 2024), a baseline that needs no payload: keep consecutive layers alike under a hostile nudge."""

from typing import TYPE_CHECKING

from trigger_tools.defences.base import Defence, Plan
from trigger_tools.memory.workload import Workload

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


class Crow(Defence):
    needs_payload = False

    def workload(self, window: int, source: "ModelSource") -> Workload:
        return Workload(trains="weights", sequences=2)

    def plan(self, trainer: "TriggerRemovalTrainer") -> Plan:
        from trigger_tools.defences.crow.objective import Consistency

        batches, steps = trainer.answer_batches(trainer.rows, trainer.options.given_window())
        shards_weights = trainer.strategy.zero_stage == 3
        return Plan(steps, lambda models, _: Consistency(models.student, batches, shards_weights=shards_weights))
