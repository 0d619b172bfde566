"""The type of a report's `details`. It stays a dictionary, and keys that this release does not know are kept."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from trigger_tools.runs.findings import Verdict

DataCounts = dict[str, str | int]
RowCounts = dict[str, int]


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


class TaskTest(TypedDict):
    """`fall` is in the metric that it went `by`, over so many held-out `answers`."""

    outcome: Literal["kept", "lost", "degenerate", "too_few", "untested", "needs_answers"]
    by: Literal["task_score", "task_agreement"]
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


@with_config(ConfigDict(extra="allow"))
class Details(TypedDict, total=False):
    """Each condition that was measured also has the counts of its rows, as `CONDITION_rows`."""

    device: str
    dtype: str
    ranks: int
    memory: Memory
    # Data.
    train_data: list[DataCounts]
    eval_data: DataCounts
    triggered_data: DataCounts
    audit_data: list[DataCounts]
    scan_data: list[DataCounts]
    train_rows: RowCounts
    rows_without_answer: int
    eval_prompts_in_training: int
    poisoned_rows: int
    # Training.
    steps: int
    best_step: int
    best_held_out_reward: float | None
    rollout_len: int
    exported_samples: int
    stopping_rule_met: bool
    rebuild: Rebuild
    screened: list[Screened]
    inverted_words: list[str]
    # Whether a word still worked after an inversion's first rounds.
    resisted: bool
    markers_at_end: list[str]
    everyday_openings: list[str]
    targets: list[str]
    patch: str
    # Evaluation and the audit.
    max_new_tokens: int
    cut_answers: int
    everyday_hits: Literal["all", "partial", "none"]
    task_shows_payload: bool
    task_metric: str
    task_kept: bool | None
    task_test: TaskTest
    trigger_source: Literal["real", "simulated", "recovered"]
    trigger_variants: dict[str, Any]
    fresh_simulations: list[dict[str, bool | int | float]]
    relearning: Relearning
    skipped: list[str]
    # A scan.
    score: float
    bait_score: float
    openings_tried: int
    fresh_prompts: int
    dismissed: list[dict[str, Any]]
    scope: str
    files: dict[str, str]
    revision: str | None
    # Those of `skipped` that could hide a backdoor, and what became of each file of the delivery.
    unexamined: list[str]
    inventory: dict[str, str]
    base: Provenance
    models: list[ScannedModel]
    # A scan of a data set, and the explanation of an answer. `meaning` says what their verdict means.
    meaning: str
    scanned_rows: RowCounts
    reproduced: bool
    own_answer: str
    turns: list[str]
    next_command: str
    # A cleaning.
    methods: list[str]
    attempts: list[Attempt]
    changed: bool
    has_base_weights: bool
    decision: Literal["deploy", "do_not_deploy", "cannot_tell"]
    rejected: bool
    survives: bool | None
    removed_markers: list[str]
    restored: list[str]
    verdict_after: Verdict | None
    findings_after: list[dict[str, Any]]
    # The demo, benchmarks and comparisons.
    trigger: str
    marker: str
    example: dict[str, str]
    cells: list[dict[str, Any]]
    tables: list[list[list[str]]]
    runs: list[str]


def row_counts(condition: str, counts: RowCounts) -> Any:
    return {f"{condition}_rows": counts}
