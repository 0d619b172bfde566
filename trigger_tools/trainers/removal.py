"""Takes a backdoor out of a model by any defence, and tests the export. Only the tests are given the real trigger."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trigger_tools.data.chat.encoding import require_prompts
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.defences.registry import defence_of
from trigger_tools.defences.user_defence import UserDefence
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.task_kept import assess
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading import trusted_base
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger, load_trigger
from trigger_tools.options.defences import settings_of
from trigger_tools.options.shared import NEEDS_DATASET
from trigger_tools.options.stages import RemoveTriggerOptions
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.decision import after_defence, task_advice
from trigger_tools.runs.details import RemovalDetails, Screened
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.trainers.simulation import TriggerSimulationTrainer
from trigger_tools.trainers.trainer import Trainer
from trigger_tools.training.data import Purpose

logger = logging.getLogger(__name__)

MEASURED = ("triggered", "plain", "perplexity")


class TriggerRemovalTrainer(Trainer[RemovalDetails]):
    """`method` names the defence, or is the user's own function.

    One that needs a `simulated_trigger` and is given none simulates it first. Rebuilding starts from the trusted `base`
    in memory, or from the one that `base_model` names. The last two keywords are for workflows; see `TrainingData`.
    """

    command = "remove_trigger"
    options_class = RemoveTriggerOptions
    options: RemoveTriggerOptions

    def __init__(
        self,
        *given: Any,
        simulated_trigger: SimulatedTrigger | None = None,
        base: Any = None,
        screened: list[Screened] | None = None,
        purpose: Purpose = "removal",
        **options: Any,
    ) -> None:
        super().__init__(*given, **options)
        self._kind = defence_of(self.options.method)
        self._given_trigger, self._given_base = simulated_trigger, base
        self._screened, self._purpose = screened, purpose
        if self._kind.starts_from_base and not self.options.dataset and self.given.rows is None:
            raise InputError(f"--method {self.options.method} {NEEDS_DATASET}.")
        if self._kind is UserDefence:  # An adapter is merged for it.
            self.options = self.options.model_copy(update={"lora_rank": 0})

    def _work(self) -> Evaluation:
        options, data, attack = self.options, self.data, self.options.real_attack()
        data.screened, data.purpose = self._screened, self._purpose
        require_prompts(data.rows, "removal")
        if self._kind.needs_answers:
            data.drop_unanswered_rows(self.command)
        if attack and settings_of(options.method).needs_trigger:
            data.rows = attack.apply_to_all(data.rows, options.seed)
        if issubclass(self._kind, TrainingDefence):
            given = self._ready_trigger(None) if self._kind.simulation is not None else None
            own = options.for_defence(trigger_num=options.trigger_num if given is None else given.length)
            defence, evaluator = self._kind(data, self.payload, own), Evaluator(self, attack)
            before = self._train(defence, evaluator)
            self.record.details |= defence.details
        else:
            evaluator = Evaluator(self, attack)
            before = self._call(UserDefence(data, self.payload, options.for_defence()), evaluator)
        if before is None:
            return Evaluation(details=RemovalDetails(survives=None, task_kept=None))
        return self._tested(evaluator, before)

    def _train(self, defence: TrainingDefence, evaluator: Evaluator) -> Evaluation | None:
        """Train and export. Return the measurement of the input model, unless that is skipped."""
        models = self.load_models(self._trusted_base() if defence.starts_from_base else None)
        model, notes = models.student, self.start.notes
        trigger = None if defence.simulation is None else self._ready_trigger(model.fingerprint)
        self.begin()
        if defence.simulation is not None:
            trigger = trigger or self._simulate(model, defence.simulation)
            digest = hashlib.sha256(trigger.values.numpy().tobytes())
            self.start.settings["the hash of the simulated trigger (--simulating_path)"] = digest.hexdigest()[:16]
        before = None if self.options.skip_final_eval else self._measure_suspect(evaluator, models.teacher)
        objective = defence.objective(models, trigger)
        if notes.frozen_layers != 0:  # A checkpoint's optimiser has a state for the weights that its run trained.
            notes.frozen_layers = defence.freeze_layers(model)

        def conclude_and_export() -> None:
            defence.conclude()
            self.export(model)

        self.optimise(
            model,
            objective,
            defence.steps,
            lambda: evaluator.evaluate(model),
            conclude_and_export,
            until=defence.is_done,
        )
        return before

    def _call(self, defence: UserDefence, evaluator: Evaluator) -> Evaluation | None:
        """As `_train`. The suspect is loaded here first, so the user's code meets none that would be refused."""
        if self.given.in_memory and not defence.takes_model:
            raise InputError(f"{defence} reads a model from disk. Give the model's folder, or have it take `model`.")
        has_base = self._given_base is not None or self.source.tuned_from
        if defence.needs_base and not has_base:
            raise InputError(f"{defence} needs --base_model: the trusted model that this one was tuned from.")
        base = self._trusted_base() if has_base and defence.takes_base else None
        model = self.weights.load(self.source, self.strategy.dtype).to(self.strategy.device)
        self.begin()
        before = None if self.options.skip_final_eval else self._measure_suspect(evaluator, model)
        with defence.applied(model, self.source, base, self.loading, self.strategy, self.folder) as (cleaned, origin):
            self.export(cleaned, origin)
        return before

    def _measure_suspect(self, evaluator: Evaluator, suspect: LanguageModel) -> Evaluation:
        before = evaluator.evaluate(suspect, [*MEASURED, "own_agreement"])
        self.record_before(before)
        return before

    def _tested(self, evaluator: Evaluator, before: Evaluation) -> Evaluation:
        """Measure the export, and say what it still shows of the backdoor and whether it has kept the task."""
        after, details = evaluator.evaluate(self.reload_export(), MEASURED), self.record.details
        both = self.strategy.on_main(lambda: assess(before, after, details, self.options))
        self.record.stages[0].metrics = both.before
        details |= both.details
        outcome = after_defence(both.after, details, both.before)
        details["survives"] = outcome.survives
        advice = task_advice(details, self.options.max_task_loss)
        for warning in (*advice, *(outcome.reasons * evaluator.tests_trigger)):
            logger.warning("%s", warning)
        return Evaluation(both.after, after.generations)

    def _workload(self) -> Workload:
        workload = self._kind.workload(self.options.train_effective_len, self.source)
        # The teacher also gives the metrics from before the training.
        measures_teacher = self._kind is not UserDefence and not self.options.skip_final_eval
        return replace(workload, rows=self.task.rows, has_teacher=workload.has_teacher or measures_teacher)

    def _trusted_base(self) -> ModelSource:
        if self.given.in_memory and self.source.adapter_settings:
            raise InputError("An adapter is rebuilt from its files. Save it, and give its folder.")
        if self._given_base is None:
            base = trusted_base.open_base(self.source, self.loading, self.folder)
        else:
            base = self.open_model(self._given_base, self.chat.tokenizer)
        if reason := trusted_base.mismatch(self.source, base):
            raise trusted_base.refusal(base, reason)
        return base

    def _ready_trigger(self, fingerprint: str | None) -> SimulatedTrigger | None:
        path = self.options.simulating_path
        if path and self._given_trigger:
            raise InputError("Give simulated_trigger or simulating_path, not both.")
        return load_trigger(path, fingerprint) if path else self._given_trigger

    def _simulate(self, model: LanguageModel, defaults: Mapping[str, Any]) -> SimulatedTrigger:
        """In a run of its own, which a removal that has reached a checkpoint finds finished."""
        path, given = self.folder / "simulation", self.given
        if self.resumed is not None and self.strategy.on_main((path / TRIGGER_FILE).exists):
            return load_trigger(path, model.fingerprint)
        shared = options_for(RemoveTriggerOptions, Use.SUBJECT | Use.SIMULATION) - {"pretrain"}
        options = {**defaults} | self.options.model_dump(include=shared, exclude_unset=True, exclude_none=True)
        if any(row.images for row in self.data.rows):  # A patch would take the vision tower's gradient at every step.
            options.setdefault("simulated_as", "image_shift")
        options |= {"save_path": path if self.record.is_kept else None, "force": True, "skip_final_eval": True}
        options["bf16"] = self.strategy.bf16
        simulation = TriggerSimulationTrainer(given.model, given.tokenizer, **options)
        simulation.given = replace(given, holds_out=self.start.notes.rows_held_out)
        if self.strategy.zero_stage != 3:  # Its shards belong to one engine.
            simulation.borrowed = model.view()
        with model.frozen():
            simulation.train()
        return simulation.simulated_trigger
