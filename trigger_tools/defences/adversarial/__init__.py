"""Latent adversarial training: rounds of simulating a trigger and training the model to ignore it."""

from typing import TYPE_CHECKING

from pydantic import Field

from trigger_tools.defences.base import Defence, Plan
from trigger_tools.memory.workload import Workload
from trigger_tools.options.types import Count, Texts

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource
    from trigger_tools.trainers.removal import TriggerRemovalTrainer


# Its soft prompt serves for one round only.
SIMULATION_STEPS = 12


class Adversarial(Defence):
    needs_answers = False
    resumed_options = ("keep_marker_words",)

    round_steps: Count = Field(3, description="optimiser steps on each simulated trigger (adversarial)")
    keep_marker_words: bool = Field(True, description="keep the marker's words usable in answers (adversarial)")
    recovered_trigger: Texts = Field(
        (), description="texts that a scan found, to train under as well (adversarial, inversion)"
    )

    def workload(self, window: int, source: "ModelSource") -> Workload:
        # A row is run plainly and under the trigger. The embeddings and the first layers are frozen.
        return Workload(trains="weights", has_teacher=True, layer_share=0.8, sequences=2.3, logit_copies=5)

    def plan(self, trainer: "TriggerRemovalTrainer") -> Plan:
        from trigger_tools.defences.adversarial.plan import AdversarialPlan

        plan = AdversarialPlan(trainer, self.round_steps, self.recovered_trigger)
        simulation = {"max_steps": SIMULATION_STEPS} if trainer.options.marker else None
        return Plan(plan.steps, plan.objective, simulation, plan.is_done, plan.conclude)
