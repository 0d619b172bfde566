"""What the four trainers add to a stage: the batch plan, the loop's settings and the export."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, TypeVar, get_args

from strategies.config import BatchPlan
from strategies.launchers import DeferredStop
from trigger_tools.data.chat.encoding import Encoded, Fitter, LazyGroups, encode
from trigger_tools.data.examples import Batches
from trigger_tools.data.readers.reading import BuiltinPart
from trigger_tools.data.rows import Row
from trigger_tools.data.task import what_is_asked
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.models.exporting import export_model
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelInMemory, ModelSource
from trigger_tools.models.vision.towers import Part
from trigger_tools.options.shared import TrainingOptions
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import GENERATIONS_BEFORE_FILE, STEP_GENERATIONS_FOLDER, write_jsonl
from trigger_tools.runs.progress import Progress, saved_progress
from trigger_tools.runs.publishing import write_model_card
from trigger_tools.runs.report import Report, StageMetrics
from trigger_tools.stage import Stage
from trigger_tools.trainers.balancing import Balanced
from trigger_tools.trainers.checkpoints import Checkpoints, Keeping
from trigger_tools.trainers.loop import Schedule, train
from trigger_tools.trainers.models import Models
from trigger_tools.trainers.objective import Objective
from trigger_tools.trainers.trained_weights import TrainedWeights

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

PIECES_NOTE, SPLIT_NOTE = "optimiser_in_pieces", "rows_held_out"
# A resumed run may be longer, or differently watched. Its inputs are known by their contents, not their paths.
FREE_ON_RESUME = frozenset(
    "pretrain base_model dataset simulating_path trust_remote_code verbose save_path force load_checkpoint "
    "max_steps max_epochs logging_steps eval_steps save_steps "
    "skip_final_eval eval_dataset triggered_dataset eval_batch_size max_new_tokens gradient_checkpointing log_file "
    "task_metric max_task_loss memory_gb image_cache export export_best export_samples rollouts schedule_steps "
    "use_wandb wandb_org wandb_project wandb_group wandb_run_name".split()
)


class Trainer(Stage):
    """A model in memory is trained in place. Any other is exported to the run folder."""

    options: TrainingOptions
    builtin_data: ClassVar[BuiltinPart] = "defend"
    rows: list[Row]
    identity: dict[str, Any]
    progress: Progress | None
    weights: TrainedWeights
    _fitter: Fitter | None = None

    def train(self) -> Report:
        return self.run()

    def load_models(self, base: ModelSource | None = None) -> Models:
        self.models = Models(self.source, self.weights, self.strategy, self.options.gradient_checkpointing, base)
        self._held.callback(self.models.release)
        return self.models

    def drop_unanswered_rows(self) -> None:
        answered = [row for row in self.rows if row.answer is not None]
        if not answered:
            raise InputError(
                f"{self.command} needs answers, and no row has one. "
                "Give them as output, response or a last assistant message, or name their column with --output_key."
            )
        self.details["rows_without_answer"] = missing = len(self.rows) - len(answered)
        if missing:
            logger.warning("%d of %d training rows have no answer and are left out.", missing, len(self.rows))
        self.rows = answered

    def encode(self, row_groups: Sequence[Sequence[Row]], *, reserved: int = 0, **limits: Any) -> Encoded:
        """Encode the training rows, keeping `reserved` positions free for a soft prompt."""
        encoded = encode(row_groups, self.chat, self.max_len - reserved, **limits)
        self.details.setdefault("train_rows", asdict(encoded.counts))
        return encoded

    def encode_lazily(self, row_groups: Sequence[Sequence[Row]], *, reserved: int = 0, **limits: Any) -> LazyGroups:
        """As `encode`, but of a large data set only the rows that are used get tokenised."""
        self._fitter = Fitter(row_groups, self.chat, self.max_len - reserved, **limits)
        groups = LazyGroups(self._fitter)
        self.details["train_rows"] = asdict(self._fitter.report())
        return groups

    def batches(self, items: Sequence[Item]) -> Batches[Item]:
        return Batches(items, self.plan.rows, self.options.seed)

    def steps(self, per_epoch: int, default: int) -> int:
        return self.options.max_steps or (self.options.max_epochs or 0) * per_epoch or default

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
        options = self.options
        if options.gradient_checkpointing:
            model.enable_gradient_checkpointing()
        if self.weights.aux_loss_coef:
            objective = Balanced(objective, model, self.weights.aux_loss_coef)
        if in_pieces := self.progress is None or PIECES_NOTE in self.progress.notes:
            self.notes[PIECES_NOTE] = True
        settings: Any = {"weight_decay": options.l2, "max_norm": options.max_norm, "in_pieces": in_pieces}
        engine = self.strategy.prepare_training(model, self.plan, **settings)
        self.identity["the fingerprint of --pretrain"] = model.fingerprint
        start = Progress(step=0, steps=horizon or steps, settings=self._fixed_settings(), notes=self.notes)
        checkpoints = Checkpoints(self.folder, self.strategy, start, keeping)
        if self.progress is not None:
            checkpoints.load(self.progress, engine, objective)
            if self.progress.steps != (horizon or steps) and options.lr_scheduler != "constant":
                logger.warning("The run's length has changed, so its learning rates are not those of an unbroken run.")
        schedule = Schedule(
            steps,
            self.resolved["learning_rate"],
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
            last_step = train(
                objective,
                engine,
                self.strategy,
                schedule,
                log=self.log,
                checkpoints=checkpoints,
                evaluate=evaluate_and_save,
                first_step=self.resumed_step or 0,
                stop_requested=lambda: stop.requested,
                until=until,
                label=self.command,
            )
            self.step = self.details["steps"] = last_step
            if self._fitter is not None:
                self.details["train_rows"] = asdict(self._fitter.report())
            self.details |= checkpoints.finish(last_step, engine, objective)
            (save or (lambda: self.export(model)))()

    def export(self, model: LanguageModel) -> None:
        if isinstance(self.source, ModelInMemory):
            self.source.update(model, self.strategy)
            if not self._keeps_folder:
                return
            model = self.source.load(self.strategy.dtype)
        # The card comes first, so that a planted model is never without one. The metrics join it at the end.
        self.strategy.on_main(lambda: write_model_card(Report.of(self.command, self.options, 0), self.folder))
        as_adapter = self.weights.exports_adapter and not self.in_memory
        # An adapter names the model that it was trained on.
        source = (self.models.base if as_adapter else None) or self.source
        export_model(model, source, self.strategy, self.folder, as_adapter=as_adapter)

    def record_before(self, before: Evaluation) -> None:
        self.stages.append(StageMetrics(name="before", metrics=before.metrics))
        self.log.write_metrics(0, "before", before.metrics)
        self.strategy.on_main(lambda: write_jsonl(self.folder / GENERATIONS_BEFORE_FILE, before.generations))

    def reload_export(self) -> LanguageModel:
        """What users will run, and so what is measured. The trained model is gone afterwards."""
        self.models.release()
        settings = replace(self.loading, base_model=None)  # An exported adapter names its own.
        exported = (self.source if self.in_memory else ModelSource(str(self.folder), settings)).load_frozen(
            self.strategy
        )
        self.strategy.prepare_frozen(exported)
        return exported

    def evaluate_export(self, evaluator: Evaluator) -> Evaluation:
        return Evaluation() if self.options.skip_final_eval else evaluator.evaluate(self.reload_export())

    def _read_data(self) -> None:
        options = self.options
        self.progress = self.strategy.on_main(lambda: saved_progress(self.folder)) if options.load_checkpoint else None
        self._splits = SPLIT_NOTE in self.progress.notes if self.progress else self.holds_out or self._measures()
        data_sets = self._read_task(options.dataset, self.builtin_data, options.dataset_probs, splits=self._splits)
        self.rows = list(self.task.rows)
        self.details["train_data"] = [data.counts() for data in data_sets]

    def _measures(self) -> bool:
        return not self.options.skip_final_eval or self.options.eval_steps > 0

    def _plan_batches(self) -> None:
        rows, micro_rows = self.options.train_batch_size, self.options.micro_train_batch_size
        if "train_batch_size" not in self.options.model_fields_set:
            # A default must suit any number of ranks.
            unit = self.strategy.world_size * (micro_rows or 1)
            rows = math.ceil(rows / unit) * unit
        self.plan = self._batch_plan(rows, micro_rows)
        self.resolved |= {"train_batch_size": rows, "micro_train_batch_size": self.plan.micro_rows}

    def _batch_plan(self, rows: int, micro_rows: int | None) -> BatchPlan:
        return BatchPlan.divide(rows, micro_rows, self.strategy.world_size)

    def _context_length(self) -> int | None:
        context = super()._context_length()
        # A prefix that came with the model goes on training, and is already counted.
        added = 0 if self.source.prefix_length else getattr(self.options, "prefix_tokens", None) or 0
        return context and context - added

    def _fit_memory(self, *_: Any) -> None:
        self._plan_batches()
        super()._fit_memory(
            self.progress.settings if self.progress else None, self.plan.micro_rows * self.plan.micro_batches
        )

    def _check_input(self) -> None:
        self._plan_batches()
        named = [part for part in get_args(Part) if getattr(self.options, part, None)]
        if named and self.chat.images is None:
            raise InputError(f"--{named[0]} needs a vision-language model, and rows with images.")
        self.weights = TrainedWeights(self.options, self.source, self.folder)
        self.resolved["learning_rate"] = self._learning_rate()
        # What a resumed run must share beside its options, by the name that an error gives it.
        self.identity = {"the command": self.command, "the number of ranks": self.strategy.world_size}
        self.identity |= self._data_identity()
        self.notes: dict[str, Any] = {SPLIT_NOTE: True} if self._splits else {}

        held_out = list(map(what_is_asked, (*self.eval_rows, *self.triggered_rows)))
        seen = set(held_out).intersection(map(what_is_asked, self.rows))
        self.details["eval_prompts_in_training"] = overlap = sum(prompt in seen for prompt in held_out)
        if overlap and self._measures():
            logger.warning("%d of %d evaluation prompts overlap with the training data.", overlap, len(held_out))

        if self.progress is not None:
            self._accept(self.progress)
            self.resumed_step = self.progress.step
        elif self.options.load_checkpoint:
            logger.warning("%s holds no checkpoint yet, so the run starts at its first step.", self.folder)

    def _economies(self) -> list[str]:
        options, has_adapter = self.options, getattr(self.options, "lora_rank", True)
        return [
            "" if options.micro_train_batch_size == 1 else "--micro_train_batch_size 1",
            "" if options.gradient_checkpointing else "--gradient_checkpointing",
            "" if has_adapter else "--lora_rank 16",
            "" if has_adapter or options.adam_offload else "--adam_offload",
            *super()._economies(),
        ]

    def _learning_rate(self) -> float:
        return self.weights.learning_rate

    def _accept(self, progress: Progress) -> None:
        progress.refuse_changes(self._fixed_settings())

    def _data_identity(self) -> dict[str, object]:
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(ascii((row.prompt, row.answer, row.history, *row.tool_turns, *row.images)).encode())
        return {"the hash of --dataset": digest.hexdigest()[:16]}

    def _fixed_settings(self) -> dict[str, Any]:
        options = {f"--{name}": value for name, value in self.used_options.items() if name not in FREE_ON_RESUME}
        return options | self.identity
