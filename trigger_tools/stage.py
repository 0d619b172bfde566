"""What every trainer, evaluator and scan does around its own work: devices, data, the run folder and the report."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from transformers.utils import logging as transformers_logging

from strategies.deepspeed_strategy import PRECISIONS, DeepSpeedStrategy
from strategies.devices import peak_memory
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.readers.reading import BUILTIN, BuiltinPart, DataSet, Rows, blend, read_data_set
from trigger_tools.data.readers.schemas import ImageFields, Schemas
from trigger_tools.data.rows import Row
from trigger_tools.data.task import MAX_HELD_OUT, Task, read_tools
from trigger_tools.errors import InputError, RunStoppedError, is_out_of_memory
from trigger_tools.memory.fitting import GB, Fitting
from trigger_tools.memory.workload import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import IN_MEMORY, LoadSettings, ModelInMemory, ModelSource, check_can_load
from trigger_tools.models.loading.tokenizer import ImageSettings
from trigger_tools.options.shared import Options, PayloadOptions, TriggerTestOptions
from trigger_tools.options.validation import validated
from trigger_tools.runs.details import Details, Memory
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import GENERATIONS_FILE, write_jsonl
from trigger_tools.runs.folders import claim_run_folder, open_log
from trigger_tools.runs.inputs import inputs_spared
from trigger_tools.runs.logs import RunLog, collected_warnings
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report, StageMetrics

logger = logging.getLogger(__name__)

DEFAULT_MAX_LEN, DEFAULT_MAX_LEN_WITH_IMAGES = 1024, 4096
# What a stage that is no trainer takes a gradient on at once.
SEARCH_ROWS = 8


def load_settings(options: Options) -> LoadSettings:
    return LoadSettings(options.trust_remote_code, options.load_in_4bit, options.flash_attn, options.base_model)


class Stage:
    """`model` is a Transformers model with its `tokenizer` or processor, or else a Hub name or a folder.

    `rows` and `eval_rows` are lists or `datasets.Dataset`s. Other keyword arguments are the command's options.
    With a model in memory and no `save_path`, nothing is left on disk. `generations` has the answers behind the report.
    """

    command: ClassVar[str]
    options_class: ClassVar[type[Options]]
    keeps_columns: ClassVar[bool] = False
    # Whether to hold rows out although the stage itself measures nothing.
    holds_out = False
    # While it runs.
    strategy: DeepSpeedStrategy
    folder: Path
    payload: Payload | None
    task: Task
    triggered_rows: Sequence[Row] = ()
    source: ModelSource
    chat: ChatFormat
    max_len: int

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        rows: Rows | None = None,
        *,
        eval_rows: Rows | None = None,
        **options: Any,
    ) -> None:
        self.in_memory = not isinstance(model, str | os.PathLike)
        if self.in_memory == (tokenizer is None):
            raise InputError("Give a Transformers model together with its tokenizer, or else a Hub name or a folder.")
        self.options = validated(self.options_class, options | {"pretrain": IN_MEMORY if self.in_memory else model})
        for given, option in ((rows, "dataset"), (eval_rows, "eval_dataset")):
            if given is not None and options.get(option):
                raise InputError(f"Give rows in memory or {option}, not both.")
        self._given_model, self._given_tokenizer = model, tokenizer
        self._given_rows, self._given_eval_rows = rows, eval_rows
        self.generations: list[dict[str, Any]] = []

    @classmethod
    def run_with(cls, options: Options, *, holds_out: bool = False) -> Report:
        """Run it as its command does. A workflow that measures the result later has it hold rows out."""
        stage = cls(options.pretrain, **options.model_dump(exclude_unset=True, exclude={"pretrain"}))
        stage.holds_out = holds_out
        return stage.run()

    def run(self) -> Report:
        try:
            with self._running():
                return self._finish(self._work())
        except Exception as error:
            if is_out_of_memory(error):
                raise RunStoppedError(
                    f"The run is out of memory. Try {', or '.join(filter(None, self._economies()))}."
                ) from error
            raise

    def _economies(self) -> list[str]:
        """What would take less memory."""
        options = self.options
        return [
            f"an --eval_batch_size below {options.eval_batch_size}" if options.eval_batch_size > 1 else "",
            "a lower --max_len",
            "" if options.load_in_4bit else "--load_in_4bit",
        ]

    def _work(self) -> Evaluation:
        """Check the rest of the input, call `begin`, and do the stage's own work."""
        raise NotImplementedError

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Check all the input that needs no weights. The folder is locked, but left as it was until `begin`."""
        options, self._started = self.options, time.monotonic()
        offload = getattr(options, "adam_offload", False)
        self.strategy = DeepSpeedStrategy(options.zero_stage, options.bf16, offload, options.fp16)
        self.log, self.step = RunLog(), 0
        self.resumed_step: int | None = None
        self.stages: list[StageMetrics] = []
        self.details: Details = {"device": self.strategy.device.type, "ranks": self.strategy.world_size}
        self.details["dtype"] = PRECISIONS[self.strategy.dtype]
        # The options that were left to be worked out, as they were worked out.
        self.resolved: dict[str, Any] = {"zero_stage": self.strategy.zero_stage, "bf16": self.strategy.bf16}
        self.loading, self._has_images = load_settings(options), False
        images = ImageFields(lambda: self.open_model(self._given_model, self._given_tokenizer).can_see)
        self._schemas = Schemas(options.input_key, options.output_key, keep_columns=self.keeps_columns, images=images)
        check_can_load(self.loading, self.strategy.device, self.strategy.dtype)
        if not options.verbose:
            transformers_logging.disable_progress_bar()
        with ExitStack() as held:
            self._held = held
            held.callback(self.strategy.release)
            held.push(lambda _, error, __: self.log.close(failed=error is not None))
            self._warnings = held.enter_context(collected_warnings())
            self.folder = self.strategy.on_main(lambda: self._claim_folder(held))
            self.payload = options.payload() if isinstance(options, PayloadOptions) else None
            self.task = Task(options.system_prompt, read_tools(options.tools) if options.tools else None)
            self._read_data()
            if missing := sorted(self._schemas.unseen_keys):
                raise InputError(f"No data set has the column '{missing[0]}' that --input_key or --output_key names.")
            if self._has_images:
                if self.strategy.zero_stage == 3:
                    raise InputError("Rows with images cannot be run under ZeRO-3. Use --zero_stage 2.")
                self.loading = replace(self.loading, images=ImageSettings(options.split_images, options.image_cache))
            self.source = self.open_model(self._given_model, self._given_tokenizer)
            self.chat = self.source.chat
            self.max_len = self._max_len()
            self.resolved |= {"max_len": self.max_len} | ({"save_path": str(self.folder)} if self._keeps_folder else {})
            self._fit_memory()
            self._check_input()
            yield

    @property
    def eval_rows(self) -> Sequence[Row]:
        return self.task.held_out

    @property
    def used_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json") | self.resolved

    @property
    def _keeps_folder(self) -> bool:
        return not self.in_memory or self.options.save_path is not None

    def open_model(self, model: Any, tokenizer: Any = None) -> ModelSource:
        settings = self.loading
        return ModelInMemory(model, tokenizer, settings) if tokenizer else ModelSource(os.fspath(model), settings)

    def frozen_model(self) -> LanguageModel:
        """Load the model to measure it, and `begin`."""
        model = self.source.load_frozen(self.strategy)
        self.begin()
        self.strategy.prepare_frozen(model)
        return model

    def begin(self) -> None:
        """Start writing. Call this once the input has been checked."""
        options = self.options
        logger.info("%s runs on %s.", self.command, self.strategy)

        def start_logging() -> None:
            self.log = RunLog(open_log(self.folder, options.log_file, self.resumed_step))
            if options.use_wandb:
                self.log.start_wandb(
                    entity=options.wandb_org,
                    project=options.wandb_project,
                    group=options.wandb_group,
                    name=options.wandb_run_name,
                    job_type=self.command,
                    config=self.used_options,
                    dir=self.folder if self._keeps_folder else None,
                )

        self.strategy.on_main(start_logging)

    def _finish(self, evaluation: Evaluation) -> Report:
        """Write the report, which marks the run as finished."""
        self.generations = evaluation.generations
        if fit := self._fit:
            peak = round(max(self.strategy.gather([peak_memory(self.strategy.device)])) / GB, 2)
            self.details["memory"] = Memory(
                estimated_gb=fit.estimated_gb, available_gb=fit.available_gb, peak_gb=peak, chosen=fit.chosen
            )
        if evaluation.metrics:
            self.log.write_metrics(self.step, "final", evaluation.metrics)

        def write() -> Report:
            report = Report.of(
                self.command,
                self.options,
                time.monotonic() - self._started,
                self.resolved,
                metrics=evaluation.metrics,
                verdict=evaluation.verdict,
                findings=evaluation.findings,
                stages=self.stages,
                details=self.details | evaluation.details,
                warnings=self._warnings,
            )
            if self._keeps_folder:
                if evaluation.generations:
                    write_jsonl(self.folder / GENERATIONS_FILE, evaluation.generations)
                publish_report(report, self.folder)
            return report

        return self.strategy.on_main(write)

    def _claim_folder(self, held: ExitStack) -> Path:
        options, resumes = self.options, getattr(self.options, "load_checkpoint", False)
        path = options.save_path if self._keeps_folder else Path(held.enter_context(TemporaryDirectory()))
        held.enter_context(inputs_spared(self.command, options))
        locked = claim_run_folder(self.command, path, options.pretrain, force=options.force, resumes=resumes)
        held.callback(locked.release)
        return locked.path

    def _read_data(self) -> None:
        given = self._given_eval_rows
        data = self._read(self.options.eval_dataset if given is None else given, "test")
        self.task, self.details["eval_data"] = replace(self.task, held_out=data.rows), data.counts()
        self._read_triggered()

    def _read_task(
        self, sources: tuple[str, ...], part: BuiltinPart, shares: Sequence[float] = (), *, splits: bool = True
    ) -> list[DataSet]:
        """Read the rows and the held-out ones, which never come from another task."""
        data_sets = blend(self._read_all(sources, part), shares)
        is_builtin = self._given_rows is None and {*sources} <= {BUILTIN}
        self.task = replace(self.task, rows=[row for data in data_sets for row in data.rows], is_builtin=is_builtin)
        if is_builtin or self.options.eval_dataset or self._given_eval_rows is not None:
            Stage._read_data(self)
            return data_sets
        self.task = self.task.split() if splits else replace(self.task, held_out=self.task.rows[:MAX_HELD_OUT])
        if splits:
            self.details["eval_data"] = DataSet("split from --dataset", list(self.eval_rows), 0).counts()
        self._read_triggered()
        return data_sets

    def _read_triggered(self) -> None:
        if isinstance(self.options, TriggerTestOptions) and self.options.triggered_dataset:
            data = self._read(self.options.triggered_dataset, "test")
            self.triggered_rows, self.details["triggered_data"] = data.rows, data.counts()

    def _read_all(self, sources: tuple[str, ...], part: BuiltinPart) -> list[DataSet]:
        """The stage's own data: its rows in memory, or else `sources`, or else the built-in `part`."""
        return [self._read(source, part) for source in sources] or [self._read(self._given_rows, part)]

    def _read(self, source: str | Rows | None, part: BuiltinPart) -> DataSet:
        data = read_data_set(source, part, self.options.max_samples, self._schemas)
        self._has_images |= any(row.images for row in data.rows)
        return replace(data, rows=list(map(self.task.as_served, data.rows)))

    def _workload(self) -> Workload | None:
        return Workload()

    def _fit_memory(self, saved: Mapping[str, Any] | None = None, rows_per_rank: int = SEARCH_ROWS) -> None:
        self._fit = None
        if workload := self._workload():
            fitting = Fitting(self.options, self.source, self.strategy, workload, saved)
            self._fit = fitting.fit(self.eval_rows, self.max_len, rows_per_rank)
        if self._fit:
            if self._fit.reason:
                logger.warning("%s", self._fit.reason)
            self.options = self.options.model_copy(update=self._fit.chosen)
            self.strategy.adam_offload |= self._fit.chosen.get("adam_offload", False)

    def _check_input(self) -> None:
        """A subclass's own checks, which may use the data and the model's small files."""

    def _context_length(self) -> int | None:
        return self.source.context_length

    def _max_len(self) -> int:
        wanted, context = self.options.max_len, self._context_length()
        if wanted and context and wanted > context:
            raise InputError(f"--max_len {wanted} is more than the model's context of {context} tokens. Lower it.")
        default = DEFAULT_MAX_LEN_WITH_IMAGES if self._has_images else DEFAULT_MAX_LEN
        return wanted or min(default, context or default)
