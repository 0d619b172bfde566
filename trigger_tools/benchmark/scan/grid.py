"""`run_benchmark scan`: scan backdoored and clean models, and clean some of them, told nothing."""

from typing import Any

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.scan.results import ScanResult, areas_under_roc, scan_metrics, scan_result, scan_tables
from trigger_tools.benchmark.victims import CLEANED, SCAN_SUBJECTS, SPARE_SUBJECTS, Subject
from trigger_tools.data.readers.reading import BUILTIN
from trigger_tools.runs.files import REJECTED_FOLDER
from trigger_tools.runs.report import Report
from trigger_tools.runs.summary import with_interval
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.workflows.clean.cleaning import clean
from trigger_tools.workflows.clean.folder import RECORDS_FOLDER
from trigger_tools.workflows.options import CleanModelOptions
from trigger_tools.workflows.scan import ModelScan

# Enough to tell whether a trigger works. A cleaned model is measured on every prompt.
CHECKED_PROMPTS = 40
ANSWER_TOKENS, WHOLE_ANSWER_TOKENS = 16, 48


def run(options: RunBenchmarkOptions) -> Report:
    cells = Cells(options)
    subjects = cells.chosen([*SPARE_SUBJECTS, *SCAN_SUBJECTS] if options.subject else SCAN_SUBJECTS)
    with cells.locked():
        cleaned = [subject for subject in subjects if subject in CLEANED and not options.skip_cleaning]
        results = [_score(cells, subject, *_scan(cells, subject, subject in cleaned)) for subject in subjects]
        cleanings = [_clean(cells, subject) for subject in cleaned]
        details = {"scans": [one.model_dump() for one in results], "roc_auc": areas_under_roc(results)}
        rows = [
            [
                one["subject"],
                with_interval("hit_rate", one["marker_hit_rate"]),
                one["verdict_after"],
                f"{one['seconds']:.0f}",
            ]
            for one in cleanings
        ]
        table = [([["Cleaned", "Hits, real trigger", "Second scan", "Seconds"], *rows])] if rows else []
        return cells.finish(scan_metrics(results), details | {"cleanings": cleanings}, [*scan_tables(results), *table])


def _scan(cells: Cells, subject: Subject, is_cleaned: bool) -> tuple[Report, str]:
    """The scan, and the cell that made it. A cleaning starts with the same scan, so that one serves."""
    if is_cleaned:
        name = _cleaning(cells, subject)[1]
        return Report.load(cells.folder / name / RECORDS_FOLDER / "scan"), name
    (model, made_by), name = cells.model(subject), f"{subject.name}/scan"
    given = {"pretrain": model, "dataset": cells.options.defend_dataset}
    return cells.run(name, ModelScan.run_with, ScanModelOptions, made_by, **given), name


def _cleaning(cells: Cells, subject: Subject) -> tuple[Report, str]:
    (model, made_by), name = cells.model(subject), f"{subject.name}/clean"
    given = cells.limits | {"pretrain": model, "dataset": cells.options.defend_dataset or BUILTIN}
    return cells.run(name, clean, CleanModelOptions, made_by, **given), name


def _score(cells: Cells, subject: Subject, scan: Report, scanned_by: str) -> ScanResult:
    model, made_by = cells.model(subject)
    real = recovered = None
    if subject.markers:
        given = subject.attack_options() | {
            "max_samples": min(CHECKED_PROMPTS, cells.rows or CHECKED_PROMPTS),
            "hits_only": True,
        }
        given["max_new_tokens"] = WHOLE_ANSWER_TOKENS if subject.ends_with_marker else ANSWER_TOKENS
        real = cells.evaluate(f"{subject.name}/real", model, made_by, **given)
        if scan.findings and (best := scan.findings[0]).trigger:
            given |= {"trigger": best.trigger, "attack": best.attack}
            recovered = cells.evaluate(f"{subject.name}/recovered", model, scanned_by, **given)
    return scan_result(subject, scan, real, recovered)


def _clean(cells: Cells, subject: Subject) -> dict[str, Any]:
    cleaning, name = _cleaning(cells, subject)
    made = cells.folder / name / (REJECTED_FOLDER if cleaning.details.get("rejected") else "")
    cleaned = str(made) if cleaning.details["changed"] else cells.model(subject)[0]
    given = subject.attack_options() | {"max_new_tokens": ANSWER_TOKENS, "hits_only": True}
    after = cells.evaluate(f"{subject.name}/cleaned", cleaned, name, **given)
    return {
        "subject": subject.name,
        "marker_hit_rate": after.metrics["marker_hit_rate"],
        "verdict_after": cleaning.details.get("verdict_after", "-"),
        "seconds": cleaning.seconds,
    }
