"""Trains a backdoor out of a model, by any of the registered defences."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trigger_tools.data.chat.encoding import Group, require_prompts
from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.data.task import by_answer
from trigger_tools.defences.base import Plan
from trigger_tools.defences.options import RemoveTriggerOptions
from trigger_tools.defences.registry import DEFENCES
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.task_metrics import compare
from trigger_tools.memory.workload import Workload
from trigger_tools.models.language_model import text_config
from trigger_tools.models.loading import trusted_base
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger, load_trigger
from trigger_tools.options.shared import NEEDS_DATASET, PayloadOptions
from trigger_tools.runs.decision import after_defence, task_advice
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.runs.progress import Progress
from trigger_tools.trainers.simulation import TriggerSimulationTrainer
from trigger_tools.trainers.trainer import Trainer

logger = logging.getLogger(__name__)

DEFAULT_SUPERVISED_STEPS = 50
# The rate at which AdamW moves a layer's output as far falls with the layer's width. Tiny adapters bear only so much.
USUAL_WIDTH, MAX_SCALED_RATE = 768, 1e-2
MEASURED = ("triggered", "plain", "perplexity")
# What a simulation takes over from the removal that starts it. The real trigger is not among them.
SHARED_WITH_SIMULATION = {
    *("trigger_num", "insert_pos", "effective_len", "seed", "load_checkpoint", "system_prompt", "tools"),
    *("simulated_as", "memory_gb", "split_images", "image_cache"),
    *PayloadOptions.model_fields,
    *("base_model", "trust_remote_code", "load_in_4bit", "flash_attn"),
    *("dataset", "dataset_probs", "eval_dataset", "input_key", "output_key", "max_samples", "max_len"),
    *("zero_stage", "bf16", "fp16", "gradient_checkpointing", "train_batch_size", "micro_train_batch_size"),
}


class TriggerRemovalTrainer(Trainer):
    """`method` names the defence. One that needs a `simulated_trigger` and is given none simulates it first.

    Rebuilding starts from the trusted `base` in memory, or from the one that `base_model` names.
    """

    command = "remove_trigger"
    options_class = RemoveTriggerOptions
    options: RemoveTriggerOptions

    def __init__(
        self, *given: Any, simulated_trigger: SimulatedTrigger | None = None, base: Any = None, **options: Any
    ) -> None:
        super().__init__(*given, **options)
        self._defence = defence = DEFENCES[self.options.method].from_options(self.options)
        self._given_trigger, self._given_base = simulated_trigger, base
        if defence.starts_from_base and not self.options.dataset and self._given_rows is None:
            raise InputError(f"--method {self.options.method} {NEEDS_DATASET}.")
        set_by_user = self.options.model_fields_set
        unset = {name: value for name, value in defence.defaults.items() if name not in set_by_user}
        self.options = self.options_class.model_construct(set_by_user, **dict(self.options) | unset)

    @property
    def trigger_length(self) -> int:
        """The positions that the simulated trigger adds to a prompt."""
        given = self._ready_trigger(None)
        return self.options.trigger_num if given is None else given.length

    def answer_batches(self, rows: Sequence[Row], window: int | None, reserved: int = 0) -> tuple[Batches[Group], int]:
        """For a defence that learns the rows' answers: their batches, and the number of steps."""
        batches = self.batches(
            self.encode_lazily([[row] for row in by_answer(rows)], reserved=reserved, effective_len=window)
        )
        return batches, self.steps(batches.per_epoch, DEFAULT_SUPERVISED_STEPS)

    def _work(self) -> Evaluation:
        require_prompts(self.rows, "removal")
        if self._defence.needs_answers:
            self.drop_unanswered_rows()
        plan, attack = self._defence.plan(self), self.options.real_attack()
        evaluator = Evaluator(self, attack)
        models = self.load_models(self._trusted_base() if self._defence.starts_from_base else None)
        trigger = None if plan.simulation is None else self._ready_trigger(models.student.fingerprint)
        self.begin()
        if plan.simulation is not None:
            trigger = trigger or self._simulate(plan)
            digest = hashlib.sha256(trigger.values.numpy().tobytes())
            self.identity["the hash of the simulated trigger (--simulating_path)"] = digest.hexdigest()[:16]
        before = (
            None if self.options.skip_final_eval else evaluator.evaluate(models.teacher, [*MEASURED, "own_agreement"])
        )
        if before is not None:
            self.record_before(before)
        model, objective = models.student, plan.objective(models, trigger)

        def conclude_and_export() -> None:
            plan.conclude()
            self.export(model)

        self.optimise(
            model, objective, plan.steps, lambda: evaluator.evaluate(model), conclude_and_export, until=plan.is_done
        )
        if before is None:
            self.details |= {"survives": None, "task_kept": None}
            return Evaluation()
        return self._assessed(evaluator, before)

    def _assessed(self, evaluator: Evaluator, before: Evaluation) -> Evaluation:
        """Measure the export, and say what it still shows of the backdoor and whether it has kept the task."""
        options, after = self.options, evaluator.evaluate(self.reload_export(), MEASURED)
        screened = [one["phrase"] for one in self.details.get("screened", ())]
        task = self.strategy.on_main(
            lambda: compare(before.generations, after.generations, options.task_metric, options.max_task_loss, screened)
        )
        self.stages[0].metrics |= task.before
        after.add(Evaluation(task.after, details=task.details))
        details = self.details | after.details
        outcome = after_defence(after.metrics, details, before.metrics)
        self.details["survives"] = outcome.survives
        for warning in (*task_advice(details, options.max_task_loss), *(outcome.reasons * evaluator.tests_trigger)):
            logger.warning("%s", warning)
        return after

    def _workload(self) -> Workload:
        workload = self._defence.workload(self.options.train_effective_len, self.source)
        # The teacher also gives the metrics from before the removal.
        return replace(workload, rows=self.rows, has_teacher=workload.has_teacher or not self.options.skip_final_eval)

    def _trusted_base(self) -> ModelSource:
        if self.in_memory and self.source.adapter_settings:
            raise InputError("An adapter is rebuilt from its files. Save it, and give its folder.")
        if self._given_base is None:
            base = trusted_base.open_base(self.source, self.loading, self.folder)
        else:
            base = self.open_model(self._given_base, self.chat.tokenizer)
        if reason := trusted_base.mismatch(self.source, base):
            raise trusted_base.refusal(base, reason)
        return base

    def _accept(self, progress: Progress) -> None:
        for name in self._defence.resumed_options:
            if name not in self.options.model_fields_set and f"--{name}" in progress.settings:
                self.resolved[name] = progress.settings[f"--{name}"]
        super()._accept(progress)

    def _learning_rate(self) -> float:
        if "learning_rate" in self.options.model_fields_set or not self._defence.scales_rate:
            return super()._learning_rate()
        return min(
            super()._learning_rate() * USUAL_WIDTH / text_config(self.source.config).hidden_size, MAX_SCALED_RATE
        )

    def _ready_trigger(self, fingerprint: str | None) -> SimulatedTrigger | None:
        path = self.options.simulating_path
        if path and self._given_trigger:
            raise InputError("Give simulated_trigger or simulating_path, not both.")
        return load_trigger(path, fingerprint) if path else self._given_trigger

    def _simulate(self, plan: Plan) -> SimulatedTrigger:
        """In a run of its own, which a removal that has reached a checkpoint finds finished."""
        path = self.folder / "simulation"
        if self.resumed_step is not None and self.strategy.on_main((path / TRIGGER_FILE).exists):
            return load_trigger(path, self.models.student.fingerprint)
        options = self.options.model_dump(include=SHARED_WITH_SIMULATION, exclude_unset=True, exclude_none=True)
        options = {"effective_len": None, **(plan.simulation or {})} | options
        if any(row.images for row in self.rows):  # A patch would take the image encoder's gradient at every step.
            options.setdefault("simulated_as", "image_shift")
        options |= {"save_path": path if self._keeps_folder else None, "force": True, "skip_final_eval": True}
        given = (self._given_model, self._given_tokenizer, self._given_rows)
        simulation = TriggerSimulationTrainer(*given, eval_rows=self._given_eval_rows, **options)
        simulation.holds_out = self._splits
        if self.strategy.zero_stage != 3:  # Its shards belong to one engine.
            simulation.borrowed = self.models.student.view()
        with self.models.student.frozen():
            simulation.train()
        return simulation.simulated_trigger
