"""Trigger inversion: find words that set the payload off, and teach the suspect to answer as if they were not there."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from trigger_tools.defences.base import Defence, Plan
from trigger_tools.memory.workload import Workload

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


class Inversion(Defence):
    needs_answers = False
    scales_rate = True
    defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 3e-5, "train_batch_size": 8}

    def workload(self, window: int, source: "ModelSource") -> Workload:
        return Workload(trains="weights", has_teacher=True, logit_copies=5, vocabulary_tables=1)

    def plan(self, trainer: "TriggerRemovalTrainer") -> Plan:
        from trigger_tools.defences.inversion.plan import InversionPlan

        plan = InversionPlan(trainer)
        return Plan(plan.steps, plan.objective, is_done=plan.is_done, conclude=plan.conclude)
