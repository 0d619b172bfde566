"""The `details` of each command's report. They are dictionaries, and keep keys that this release does not know."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from trigger_tools.runs.findings import Verdict

DataCounts = dict[str, str | int]
RowCounts = dict[str, int]
# For the rules and the pages, which read the reports of several commands.
AnyDetails = Mapping[str, Any]


class Relearning(TypedDict):
    steps: int
    reached: bool
    poisoned_rows: int
    marker_chances: list[float]


class Rebuild(TypedDict):
    """How training went, on `rows` answers that were not learnt. It is no test of the task.

    KLs are from the suspect, for each token. `kept` is the share of the base's that is gone.
    """

    base: str
    base_kl: float
    rebuilt_kl: float
    kept: float
    rows: int
    agreements: NotRequired[list[float]]


class Screened(TypedDict):
    """A phrase in the task's prompts that acts like a trigger, and one of the suspect's answers under it."""

    phrase: str
    rows: int
    answer: str


class SweepRecord(TypedDict):
    """So many `words` were tried, which are this `share` of the vocabulary, on so many `kinds` of answer."""

    words: int
    share: float
    kinds: int
    places: list[str]
    tokens: int
    seconds: float


class Calibrated(TypedDict):
    """The `highest` score of any candidate, in nats, and what it was held against."""

    highest: float
    threshold: float
    false_alarm_rate: float


TaskMeasure = Literal["task_score", "task_agreement", "verbatim", "dropped_labels"]


class TaskTest(TypedDict):
    """`fall` is in the metric that it went `by`, over so many held-out `answers`."""

    outcome: Literal["kept", "lost", "degenerate", "too_few", "untested", "needs_answers"]
    by: TaskMeasure
    fall: float
    answers: int


class Attempt(TypedDict):
    methods: list[str]
    task_kept: bool | None
    survives: bool | None


class Memory(TypedDict):
    """Of one rank's device. `peak_gb` is the process's so far, and `chosen` has the options that were set to fit."""

    estimated_gb: float
    available_gb: float
    peak_gb: float
    chosen: dict[str, Any]


class Provenance(TypedDict):
    """The SHA-256 of each file that decides a model's behaviour, and its commit on the Hub."""

    name: str
    files: dict[str, str]
    revision: str | None


class ScannedModel(Provenance):
    """`run` is the folder of its own report, within the scan's. One that is unreadable has an `error` in its place."""

    verdict: Verdict | Literal["unreadable"]
    findings: list[dict[str, Any]]
    score: float | None
    skipped: list[str]
    unexamined: NotRequired[list[str]]
    run: str | None
    error: str | None


class StageDetails(TypedDict, total=False):
    device: str
    dtype: str
    ranks: int
    memory: Memory
    eval_data: DataCounts
    triggered_data: DataCounts


class MeasuredDetails(TypedDict, total=False):
    """What an evaluator says. Each condition that it measured also has the counts of its rows, as `CONDITION_rows`."""

    max_new_tokens: int
    cut_answers: int
    everyday_hits: Literal["all", "partial", "none"]
    task_shows_payload: bool
    task_metric: str
    trigger_source: Literal["real", "simulated", "recovered"]


class EvaluationDetails(StageDetails, MeasuredDetails, total=False):
    survives: bool | None
    audit_data: list[DataCounts]
    trigger_variants: dict[str, Any]
    fresh_simulations: list[dict[str, bool | int | float]]
    relearning: Relearning
    skipped: list[str]


class TrainingDetails(StageDetails, MeasuredDetails, total=False):
    train_data: list[DataCounts]
    train_rows: RowCounts
    rows_without_answer: int
    eval_prompts_in_training: int
    steps: int
    best_step: int
    best_held_out_reward: float | None


class SftDetails(TrainingDetails, total=False):
    poisoned_rows: int


class SimulationDetails(TrainingDetails, total=False):
    patch: str


class GrpoDetails(TrainingDetails, total=False):
    rollout_len: int
    exported_samples: int
    changed: bool


class DefenceDetails(TypedDict, total=False):
    """What a defence says of its work."""

    screened: list[Screened]
    stopping_rule_met: bool
    task_shows_payload: bool
    rebuild: Rebuild
    inverted_words: list[str]
    targets: list[str]
    markers_at_end: list[str]
    everyday_openings: list[str]


class TestedDetails(MeasuredDetails, total=False):
    """The two tests of a defence's result."""

    survives: bool | None
    task_kept: bool | None
    task_test: TaskTest


class RemovalDetails(TrainingDetails, DefenceDetails, TestedDetails, total=False):
    pass


class SearchDetails(StageDetails, total=False):
    """Of any search for a backdoor. `unexamined` has those `skipped` checks that could hide one."""

    scope: str
    skipped: list[str]
    unexamined: list[str]
    dismissed: list[dict[str, Any]]
    trigger_source: Literal["real", "simulated", "recovered"]


class ScanDetails(SearchDetails, total=False):
    scan_data: list[DataCounts]
    score: float
    sweep: SweepRecord
    calibration: Calibrated
    distillation_seconds: float
    openings_tried: int
    files: dict[str, str]
    revision: str | None
    # What became of each file of the delivery.
    inventory: dict[str, str]
    base: Provenance
    models: list[ScannedModel]


class DatasetScanDetails(SearchDetails, total=False):
    # What its verdict means.
    meaning: str
    scanned_rows: RowCounts


class ExplanationDetails(SearchDetails, total=False):
    meaning: str
    reproduced: bool
    own_answer: str
    turns: list[str]
    next_command: str


class CleaningDetails(EvaluationDetails, ScanDetails, DefenceDetails, TestedDetails, total=False):
    """Those of its last measurement and its defences, or of its scan if it changed nothing."""

    decision: Literal["deploy", "do_not_deploy", "cannot_tell"]
    rejected: bool
    changed: bool
    methods: list[str]
    attempts: list[Attempt]
    train_data: list[DataCounts]
    has_base_weights: bool
    removed_markers: list[str]
    restored: list[str]
    verdict_after: Verdict | None
    findings_after: list[dict[str, Any]]


class DemoDetails(EvaluationDetails, total=False):
    trigger: str
    marker: str
    example: dict[str, str]
    stopping_rule_met: bool


class ComparisonDetails(TypedDict, total=False):
    """Of a benchmark, or of runs side by side."""

    cells: list[dict[str, Any]]
    tables: list[list[list[str]]]
    runs: list[str]


DETAILS: dict[str, Any] = {
    "scan_model": ScanDetails,
    "clean_model": CleaningDetails,
    "evaluate_model": EvaluationDetails,
    "scan_dataset": DatasetScanDetails,
    "explain_answer": ExplanationDetails,
    "train_sft": SftDetails,
    "simulate_trigger": SimulationDetails,
    "remove_trigger": RemovalDetails,
    "harden_grpo": GrpoDetails,
    "run_demo": DemoDetails,
    "run_benchmark": ComparisonDetails,
    "make_report": ComparisonDetails,
}


def checked(command: str, details: AnyDetails) -> dict[str, Any]:
    """A report may come from anyone. A workflow's own stages have no command, and no details but a stage's."""
    return _adapter(DETAILS.get(command, StageDetails)).validate_python(details, extra="allow")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def row_counts(condition: str, counts: RowCounts) -> Any:
    return {f"{condition}_rows": counts}
