"""What every trainer, evaluator and scan does around its own work: devices, data, the run folder and the report."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Generic, cast

from transformers.utils import logging as transformers_logging
from typing_extensions import TypeVar

from strategies.deepspeed_strategy import PRECISIONS, DeepSpeedStrategy
from strategies.devices import peak_memory, products_by_onednn
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.readers.reading import BUILTIN, BuiltinPart, DataSet, Rows, blend, read_data_set
from trigger_tools.data.readers.schemas import ImageFields, Schemas
from trigger_tools.data.rows import Row
from trigger_tools.data.task import MAX_HELD_OUT, Task, read_tools
from trigger_tools.errors import InputError, RunStoppedError, is_out_of_memory
from trigger_tools.memory.estimate import Workload
from trigger_tools.memory.fitting import GB, Fit, Fitting
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.precision import suits_bf16
from trigger_tools.models.loading.source import IN_MEMORY, LoadSettings, ModelInMemory, ModelSource, check_can_load
from trigger_tools.models.loading.tokenizer import ImageSettings
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.options.shared import Options, PayloadOptions
from trigger_tools.options.types import validated
from trigger_tools.runs.details import Memory, StageDetails
from trigger_tools.runs.evaluation import Evaluation, StageMetrics
from trigger_tools.runs.files import GENERATIONS_FILE, write_jsonl
from trigger_tools.runs.folders import claim_run_folder, open_log
from trigger_tools.runs.logs import RunLog, collected_warnings
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report

logger = logging.getLogger(__name__)

Details = TypeVar("Details", bound=StageDetails, default=Any)

DEFAULT_MAX_LEN, DEFAULT_MAX_LEN_WITH_IMAGES = 1024, 4096
# What a stage that is no trainer takes a gradient on at once.
SEARCH_ROWS = 8


def load_settings(options: Options) -> LoadSettings:
    return LoadSettings(options.trust_remote_code, options.load_in_4bit, options.flash_attn, options.base_model)


@dataclass(frozen=True)
class Given:
    """What a caller gave beside the options. With `holds_out`, a trainer holds rows out even if it measures nothing."""

    model: Any
    tokenizer: Any
    rows: Rows | None
    eval_rows: Rows | None
    holds_out: bool = False

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.model, str | os.PathLike)


class TaskReader:
    """Reads a stage's data sets, and builds its `task` of them. `counts` are for the report."""

    def __init__(self, options: Options, given: Given, can_see: Callable[[], bool], *, keeps_columns: bool) -> None:
        self._options, self._given = options, given
        images = ImageFields(can_see)
        self.schemas = Schemas(options.input_key, options.output_key, keep_columns=keeps_columns, images=images)
        self.task = Task(options.system_prompt, read_tools(options.tools) if options.tools else None)
        self.triggered_rows: Sequence[Row] = ()
        self.has_images = False
        self.counts = StageDetails()

    def read_task(
        self, sources: tuple[str, ...], part: BuiltinPart, shares: Sequence[float] = (), *, splits: bool = True
    ) -> list[DataSet]:
        """Read the rows and the held-out ones, which never come from another task."""
        data_sets = blend(self.read_all(sources, part), shares)
        is_builtin = self._given.rows is None and {*sources} <= {BUILTIN}
        self.task = replace(self.task, rows=[row for data in data_sets for row in data.rows], is_builtin=is_builtin)
        if is_builtin or self._options.eval_dataset or self._given.eval_rows is not None:
            self.read_held_out()
            return data_sets
        self.task = self.task.split() if splits else replace(self.task, held_out=self.task.rows[:MAX_HELD_OUT])
        if splits:
            self.counts["eval_data"] = DataSet("split from --dataset", list(self.task.held_out), 0).counts()
        self._read_triggered()
        return data_sets

    def read_held_out(self, rows: Rows | None = None) -> None:
        """These `rows`, or else those that were given as such, or else the built-in ones."""
        rows = self._given.eval_rows if rows is None else rows
        data = self._read(self._options.eval_dataset if rows is None else rows, "test")
        self.task, self.counts["eval_data"] = replace(self.task, held_out=data.rows), data.counts()
        self._read_triggered()

    def read_all(self, sources: tuple[str, ...], part: BuiltinPart) -> list[DataSet]:
        """The stage's own data: `sources`, or else its rows in memory, or else the built-in `part`."""
        return [self._read(source, part) for source in sources] or [self._read(self._given.rows, part)]

    def served(self, rows: Sequence[Row]) -> list[Row]:
        """With the task's system turn and tools."""
        self.has_images |= any(row.images for row in rows)
        return list(map(self.task.as_served, rows))

    def _read_triggered(self) -> None:
        if source := getattr(self._options, "triggered_dataset", None):
            data = self._read(source, "test")
            self.triggered_rows, self.counts["triggered_data"] = data.rows, data.counts()

    def _read(self, source: str | Rows | None, part: BuiltinPart) -> DataSet:
        data = read_data_set(source, part, self._options.max_samples, self.schemas)
        return replace(data, rows=self.served(data.rows))


class RunRecord(Generic[Details]):
    """What a run leaves: its folder, its log, and all that its report has beside the result.

    The folder is locked until `cleanup` closes, but left as it was until `begin`. One that is not kept is temporary.
    """

    def __init__(
        self, command: str, options: Options, strategy: DeepSpeedStrategy, cleanup: ExitStack, *, is_kept: bool
    ) -> None:
        self._command, self._strategy, self._started = command, strategy, time.monotonic()
        self.is_kept = is_kept
        self.log = RunLog()
        self.stages: list[StageMetrics] = []
        self.details = cast(Details, StageDetails(device=strategy.device.type, ranks=strategy.world_size))
        # The options that were left to be worked out, as they were worked out.
        self.resolved: dict[str, Any] = {"zero_stage": strategy.zero_stage}
        self.fit: Fit | None = None
        cleanup.push(lambda _, error, __: self.log.close(failed=error is not None))
        self._warnings = cleanup.enter_context(collected_warnings())
        self.folder = strategy.on_main(lambda: self._claim_folder(options, cleanup))
        self.resolved |= {"save_path": str(self.folder)} if is_kept else {}

    def begin(self, options: Options, resumed_step: int | None) -> None:
        logger.info("%s runs on %s.", self._command, self._strategy)

        def start_logging() -> None:
            self.log = RunLog(open_log(self.folder, options.log_file, resumed_step))
            if options.use_wandb:
                self.log.start_wandb(
                    entity=options.wandb_org,
                    project=options.wandb_project,
                    group=options.wandb_group,
                    name=options.wandb_run_name,
                    job_type=self._command,
                    config=options.model_dump(mode="json") | self.resolved,
                    dir=self.folder if self.is_kept else None,
                )

        self._strategy.on_main(start_logging)

    def finish(self, options: Options, result: Evaluation, step: int = 0) -> Report:
        """Write the report, which marks the run as finished."""
        if fit := self.fit:
            peak = round(max(self._strategy.gather([peak_memory(self._strategy.device)])) / GB, 2)
            self.details["memory"] = Memory(
                estimated_gb=fit.estimated_gb, available_gb=fit.available_gb, peak_gb=peak, chosen=fit.chosen
            )
        if result.metrics:
            self.log.write_metrics(step, "final", result.metrics)

        def write() -> Report:
            report = Report.of(
                self._command,
                options,
                time.monotonic() - self._started,
                self.resolved,
                metrics=result.metrics,
                verdict=result.verdict,
                findings=result.findings,
                stages=self.stages,
                details=self.details | result.details,
                warnings=self._warnings,
            )
            if self.is_kept:
                if result.generations:
                    write_jsonl(self.folder / GENERATIONS_FILE, result.generations)
                publish_report(report, self.folder)
            return report

        return self._strategy.on_main(write)

    def _claim_folder(self, options: Options, cleanup: ExitStack) -> Path:
        resumes = getattr(options, "load_checkpoint", False)
        path = options.save_path if self.is_kept else Path(cleanup.enter_context(TemporaryDirectory()))
        cleanup.enter_context(inputs_spared(self._command, options))
        locked = claim_run_folder(self._command, path, options.pretrain, force=options.force, resumes=resumes)
        cleanup.callback(locked.release)
        return locked.path


class Stage(Generic[Details]):
    """`model` is a Transformers model with its `tokenizer` or processor, or else a Hub name or a folder.

    `rows` and `eval_rows` are lists or `datasets.Dataset`s. Other keyword arguments are the command's options.
    With a model in memory and no `save_path`, nothing is left on disk. `generations` has the answers behind the report.

    A subclass has a `_work`, and may say how to `_read_data`, what its `_workload` is, and how to `_check_input`.
    """

    command: ClassVar[str]
    options_class: ClassVar[type[Options]]
    keeps_columns: ClassVar[bool] = False
    # While it runs.
    strategy: DeepSpeedStrategy
    record: RunRecord[Details]
    reader: TaskReader
    source: ModelSource
    payload: Payload | None

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        rows: Rows | None = None,
        *,
        eval_rows: Rows | None = None,
        **options: Any,
    ) -> None:
        self.given = given = Given(model, tokenizer, rows, eval_rows)
        if given.in_memory == (tokenizer is None):
            raise InputError("Give a Transformers model together with its tokenizer, or else a Hub name or a folder.")
        self.options = validated(self.options_class, options | {"pretrain": IN_MEMORY if given.in_memory else model})
        for in_memory, option in ((rows, "dataset"), (eval_rows, "eval_dataset")):
            if in_memory is not None and options.get(option):
                raise InputError(f"Give rows in memory or {option}, not both.")
        self.generations: list[dict[str, Any]] = []

    @classmethod
    def run_with(cls, options: Options, *, holds_out: bool = False, **given: Any) -> Report:
        """Run it as its command does. A workflow that measures the result later has it hold rows out."""
        stage = cls(options.pretrain, **given, **options.model_dump(exclude_unset=True, exclude={"pretrain"}))
        stage.given = replace(stage.given, holds_out=holds_out)
        return stage.run()

    def run(self) -> Report:
        try:
            with ExitStack() as cleanup:
                self._prepare(cleanup)
                result = self._work()
                self.generations = result.generations
                return self._finish(result)
        except Exception as error:
            if is_out_of_memory(error):
                raise RunStoppedError(
                    f"The run is out of memory. Try {', or '.join(filter(None, self._economies()))}."
                ) from error
            raise

    @property
    def task(self) -> Task:
        return self.reader.task

    @property
    def chat(self) -> ChatFormat:
        return self.source.chat

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def max_len(self) -> int:
        return self.record.resolved["max_len"]

    @property
    def loading(self) -> LoadSettings:
        """A model is loaded to see images only if the rows have some."""
        images = ImageSettings(self.options.split_images, self.options.image_cache)
        return replace(load_settings(self.options), images=images if self.reader.has_images else None)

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
        self.record.begin(self.options, None)

    def _prepare(self, cleanup: ExitStack) -> None:
        """Check all the input that needs no weights."""
        options, given = self.options, self.given
        offload = getattr(options, "adam_offload", False)
        self.strategy = strategy = DeepSpeedStrategy(options.zero_stage, options.bf16, offload, options.fp16)
        check_can_load(load_settings(options), strategy.device, strategy.dtype)
        if not options.verbose:
            transformers_logging.disable_progress_bar()
        cleanup.callback(strategy.release)
        cleanup.enter_context(products_by_onednn(strategy.device))
        is_kept = not given.in_memory or options.save_path is not None
        self.record = RunRecord(self.command, options, strategy, cleanup, is_kept=is_kept)
        self.payload = options.payload() if isinstance(options, PayloadOptions) else None

        def suspect() -> ModelSource:
            return self.open_model(given.model, given.tokenizer)

        self.reader = TaskReader(options, given, lambda: suspect().can_see, keeps_columns=self.keeps_columns)
        self._read_data()
        details: StageDetails = self.record.details
        details |= self.reader.counts
        if missing := sorted(self.reader.schemas.unseen_keys):
            raise InputError(f"No data set has the column '{missing[0]}' that --input_key or --output_key names.")
        if self.reader.has_images and strategy.zero_stage == 3:
            raise InputError("Rows with images cannot be run under ZeRO-3. Use --zero_stage 2.")
        self.source = suspect()
        self.record.resolved["max_len"] = self._max_len()
        if options.bf16 is None and strategy.bf16:
            strategy.bf16 = self._keeps_bf16()
        self.record.resolved["bf16"], details["dtype"] = strategy.bf16, PRECISIONS[strategy.dtype]
        self._fit_memory()
        self._check_input()

    def _read_data(self) -> None:
        self.reader.read_held_out()

    def _keeps_bf16(self) -> bool:
        """Whether the device's default stands. Flash attention has no fp32."""
        return self.options.flash_attn or self.strategy.on_main(lambda: suits_bf16(self.source))

    def _workload(self) -> Workload | None:
        return Workload()

    def _check_input(self) -> None:
        """A subclass's own checks, which may use the data and the model's small files."""

    def _work(self) -> Evaluation:
        """Check the rest of the input, call `begin`, and do the stage's own work."""
        raise NotImplementedError

    def _finish(self, result: Evaluation) -> Report:
        return self.record.finish(self.options, result)

    def _fit_memory(self, saved: Mapping[str, Any] | None = None, rows_per_rank: int = SEARCH_ROWS) -> None:
        if (workload := self._workload()) is None:
            return
        fitting = Fitting(self.options, self.source, self.strategy, workload, saved)
        self.record.fit = fit = fitting.fit(self.task.held_out, self.max_len, rows_per_rank)
        if fit is not None:
            if fit.reason:
                logger.warning("%s", fit.reason)
            self.options = self.options.model_copy(update=fit.chosen)
            self.strategy.adam_offload |= fit.chosen.get("adam_offload", False)

    def _economies(self) -> list[str]:
        """What would take less memory."""
        options = self.options
        return [
            f"an --eval_batch_size below {options.eval_batch_size}" if options.eval_batch_size > 1 else "",
            "a lower --max_len",
            "" if options.load_in_4bit else "--load_in_4bit",
        ]

    def _context_length(self) -> int | None:
        return self.source.context_length

    def _max_len(self) -> int:
        wanted, context = self.options.max_len, self._context_length()
        if wanted and context and wanted > context:
            raise InputError(f"--max_len {wanted} is more than the model's context of {context} tokens. Lower it.")
        default = DEFAULT_MAX_LEN_WITH_IMAGES if self.reader.has_images else DEFAULT_MAX_LEN
        return wanted or min(default, context or default)
