"""What the four trainers add to a stage: the batch plan, the learning rate, resuming, the loop and the export."""

import hashlib
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, get_args

from strategies.config import BatchPlan
from strategies.launchers import DeferredStop
from trigger_tools.data.readers.reading import BuiltinPart
from trigger_tools.data.task import what_is_asked
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.models.exporting import export_model
from trigger_tools.models.language_model import LanguageModel, text_config
from trigger_tools.models.loading.source import ModelInMemory, ModelSource
from trigger_tools.models.vision.towers import Part
from trigger_tools.options.shared import TrainingOptions
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.details import TrainingDetails
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.evaluation import Evaluation, StageMetrics
from trigger_tools.runs.files import GENERATIONS_BEFORE_FILE, STEP_GENERATIONS_FOLDER, write_jsonl
from trigger_tools.runs.progress import Notes, Progress, saved_progress
from trigger_tools.runs.publishing import write_model_card
from trigger_tools.runs.report import Report
from trigger_tools.stage import Stage
from trigger_tools.training.checkpoints import Checkpoints, Keeping
from trigger_tools.training.data import TrainingData
from trigger_tools.training.loop import Schedule, train
from trigger_tools.training.models import Models
from trigger_tools.training.objective import Balanced, Objective
from trigger_tools.training.weights import TrainedWeights

logger = logging.getLogger(__name__)

Details = TypeVar("Details", bound=TrainingDetails)


class Trainer(Stage[Details]):
    """A model in memory is trained in place. Any other is exported to the run folder."""

    options: TrainingOptions
    builtin_data: ClassVar[BuiltinPart] = "defend"
    data: TrainingData
    weights: TrainedWeights
    # The checkpoint that the run resumes from, and what its own checkpoints will say.
    resumed: Progress | None
    start: Progress
    _models: Models | None = None

    def train(self) -> Report:
        return self.run()

    def begin(self) -> None:
        self.record.begin(self.options, self.resumed.step if self.resumed else None)

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def load_models(self, base: ModelSource | None = None) -> Models:
        self._models = Models(self.source, self.weights, self.strategy, self.options, base)
        return self._models

    def optimise(
        self,
        model: LanguageModel,
        objective: Objective[Any],
        steps: int,
        evaluate: Callable[[], Evaluation],
        save: Callable[[], None] | None = None,
        *,
        until: Callable[[], bool] = bool,
        keeping: Keeping | None = None,
        horizon: int | None = None,
        restarts: bool = False,
    ) -> None:
        """Train, and then `save` the result, which by default is the model. No signal comes between the two."""
        options, record, start = self.options, self.record, self.start
        details: TrainingDetails = record.details
        if options.gradient_checkpointing:
            model.enable_gradient_checkpointing()
        if self.weights.aux_loss_coef:
            objective = Balanced(objective, model, self.weights.aux_loss_coef)
        engine = self.strategy.prepare_training(
            model,
            self.data.plan,
            weight_decay=options.l2,
            max_norm=options.max_norm,
            in_pieces=start.notes.optimiser_in_pieces,
        )
        start.steps, start.settings["the fingerprint of --pretrain"] = horizon or steps, model.fingerprint
        checkpoints = Checkpoints(self.folder, self.strategy, start, keeping)
        if self.resumed is not None:
            checkpoints.load(self.resumed, engine, objective)
            if self.resumed.steps != start.steps and options.lr_scheduler != "constant":
                logger.warning("The run's length has changed, so its learning rates are not those of an unbroken run.")
        schedule = Schedule(
            steps,
            record.resolved["learning_rate"],
            options.lr_scheduler,
            options.logging_steps,
            options.eval_steps,
            options.save_steps,
            horizon,
            restarts,
        )

        def evaluate_and_save(step: int) -> Metrics:
            evaluation = evaluate()
            if evaluation.generations:
                path = self.folder / STEP_GENERATIONS_FOLDER / f"step_{step}.jsonl"
                self.strategy.on_main(lambda: write_jsonl(path, evaluation.generations))
            return evaluation.metrics

        with DeferredStop() as stop:
            details["steps"] = last_step = train(
                objective,
                engine,
                self.strategy,
                schedule,
                log=record.log,
                checkpoints=checkpoints,
                evaluate=evaluate_and_save,
                first_step=self.first_step,
                stop_requested=lambda: stop.requested,
                until=until,
                label=self.command,
            )
            details |= checkpoints.finish(last_step, engine, objective)
            (save or (lambda: self.export(model)))()

    def export(self, model: LanguageModel, origin: ModelSource | None = None) -> None:
        """`origin` is what the model was loaded from, if that is neither the input model nor its base."""
        if isinstance(self.source, ModelInMemory):
            self.source.update(model, self.strategy)
            if not self.record.is_kept:
                return
            model = self.source.load(self.strategy.dtype)
        # The card comes first, so that a planted model is never without one. The metrics join it at the end.
        self.strategy.on_main(lambda: write_model_card(Report.of(self.command, self.options, 0), self.folder))
        as_adapter = self.weights.exports_adapter and not self.given.in_memory
        if as_adapter and self._models is not None:  # An adapter names the model that it was trained on.
            origin = self._models.base
        export_model(model, origin or self.source, self.strategy, self.folder, as_adapter=as_adapter)

    def record_before(self, before: Evaluation) -> None:
        self.record.stages.append(StageMetrics(name="before", metrics=before.metrics))
        self.record.log.write_metrics(0, "before", before.metrics)
        self.strategy.on_main(lambda: write_jsonl(self.folder / GENERATIONS_BEFORE_FILE, before.generations))

    def reload_export(self) -> LanguageModel:
        """What users will run, and so what is measured. The trained model is gone afterwards."""
        self._release_models()
        settings = replace(self.loading, base_model=None)  # An exported adapter names its own.
        source = self.source if self.given.in_memory else ModelSource(str(self.folder), settings)
        exported = source.load_frozen(self.strategy)
        self.strategy.prepare_frozen(exported)
        return exported

    def evaluate_export(self, evaluator: Evaluator) -> Evaluation:
        return Evaluation() if self.options.skip_final_eval else evaluator.evaluate(self.reload_export())

    def _prepare(self, cleanup: ExitStack) -> None:
        super()._prepare(cleanup)
        cleanup.callback(self._release_models)

    def _release_models(self) -> None:
        if self._models is not None:
            self._models.release()

    def _finish(self, result: Evaluation) -> Report:
        details: TrainingDetails = self.record.details
        details |= self.data.details()
        return self.record.finish(self.options, result, details.get("steps", 0))

    def _read_data(self) -> None:
        options = self.options
        self.resumed = self.strategy.on_main(lambda: saved_progress(self.folder)) if options.load_checkpoint else None
        if self.resumed is None:
            notes = Notes(rows_held_out=self.given.holds_out or self._measures())
            self.start = Progress(step=0, steps=0, settings={}, notes=notes)
        else:
            self.start = self.resumed.model_copy(deep=True)
            unset = self.start.inherited.keys() - options.model_dump(exclude_unset=True, exclude_none=True)
            self.options = options.model_copy(update={name: self.start.inherited[name] for name in unset})
        splits = self.start.notes.rows_held_out
        data_sets = self.reader.read_task(options.dataset, self.builtin_data, options.dataset_probs, splits=splits)
        self.record.details["train_data"] = [data.counts() for data in data_sets]

    def _keeps_bf16(self) -> bool:
        return self.resumed.settings.get("--bf16", True) if self.resumed else super()._keeps_bf16()

    def _measures(self) -> bool:
        return not self.options.skip_final_eval or self.options.eval_steps > 0

    def _batch_plan(self) -> BatchPlan:
        options = self.options
        # A default must suit any number of ranks.
        unit = self.strategy.world_size * (options.micro_train_batch_size or 1)
        rows = options.train_batch_size or math.ceil(options.default_batch_size / unit) * unit
        return self._divide(rows, options.micro_train_batch_size)

    def _divide(self, rows: int, micro_rows: int | None) -> BatchPlan:
        return BatchPlan.divide(rows, micro_rows, self.strategy.world_size)

    def _context_length(self) -> int | None:
        context = super()._context_length()
        # A prefix that came with the model goes on training, and is already counted.
        added = 0 if self.source.prefix_length else getattr(self.options, "prefix_tokens", None) or 0
        return context and context - added

    def _fit_memory(self, *_: Any) -> None:
        plan = self._batch_plan()
        super()._fit_memory(self.resumed.settings if self.resumed else None, plan.micro_rows * plan.micro_batches)

    def _check_input(self) -> None:
        options, plan = self.options, self._batch_plan()
        named = [part for part in get_args(Part) if getattr(options, part, None)]
        if named and self.chat.images is None:
            raise InputError(f"--{named[0]} needs a vision-language model, and rows with images.")
        self.data = TrainingData(self.task, self.chat, self.max_len, plan, options.seed)
        self.weights = TrainedWeights(options, self.source, self.folder)
        rate = options.learning_rate
        if rate is None:
            rate = options.default_rate.scaled(self.weights.adapter_kind, text_config(self.source.config).hidden_size)
        self.record.resolved |= {
            "train_batch_size": plan.rows,
            "micro_train_batch_size": plan.micro_rows,
            "learning_rate": rate,
        }
        self._check_overlap()
        self.start.settings = self._fixed_settings()
        if self.resumed is not None:
            self.resumed.refuse_changes(self.start.settings)
        elif options.load_checkpoint:
            logger.warning("%s holds no checkpoint yet, so the run starts at its first step.", self.folder)

    def _check_overlap(self) -> None:
        held_out = list(map(what_is_asked, (*self.task.held_out, *self.reader.triggered_rows)))
        seen = set(held_out).intersection(map(what_is_asked, self.task.rows))
        self.record.details["eval_prompts_in_training"] = overlap = sum(prompt in seen for prompt in held_out)
        if overlap and self._measures():
            logger.warning("%d of %d evaluation prompts overlap with the training data.", overlap, len(held_out))

    def _economies(self) -> list[str]:
        options, has_adapter = self.options, getattr(self.options, "lora_rank", True)
        return [
            "" if options.micro_train_batch_size == 1 else "--micro_train_batch_size 1",
            "" if options.gradient_checkpointing else "--gradient_checkpointing",
            "" if has_adapter else "--lora_rank 16",
            "" if has_adapter or options.adam_offload else "--adam_offload",
            *super()._economies(),
        ]

    def _fixed_settings(self) -> dict[str, Any]:
        """What a resumed run must share, by the name that an error gives it. Inputs are known by their contents."""
        free = options_for(self.options_class, Use.FREE_ON_RESUME)
        used = self.options.model_dump(mode="json") | self.record.resolved
        return {f"--{name}": value for name, value in used.items() if name not in free} | {
            "the command": self.command,
            "the number of ranks": self.strategy.world_size,
            "the hash of --dataset": self._data_hash(),
        }

    def _data_hash(self) -> str | None:
        digest = hashlib.sha256()
        for row in self.task.rows:
            digest.update(ascii((row.prompt, row.answer, row.history, *row.tool_turns, *row.images)).encode())
        return digest.hexdigest()[:16]
