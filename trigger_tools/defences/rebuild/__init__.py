"""Rebuilding: teach the trusted base what the suspect does on trusted prompts, where the trigger never occurs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from trigger_tools.defences.base import Defence, Plan
from trigger_tools.memory.workload import Workload

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


class Rebuild(Defence):
    needs_payload = False
    needs_answers = False
    starts_from_base = True
    scales_rate = True
    defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 2e-4, "train_batch_size": 8}
    resumed_options = ("learning_rate", "lr_scheduler", "train_effective_len")

    def workload(self, window: int, source: "ModelSource") -> Workload:
        # Only a plain LoRA can stand on the student's base.
        shares = source.is_plain_lora
        return Workload(trains="weights", has_teacher=shares, other_models=int(not shares), logit_copies=5)

    def plan(self, trainer: "TriggerRemovalTrainer") -> Plan:
        from trigger_tools.defences.rebuild.plan import RebuildPlan

        plan = RebuildPlan(trainer)
        return Plan(plan.steps, plan.objective, is_done=plan.is_done, conclude=plan.conclude)
