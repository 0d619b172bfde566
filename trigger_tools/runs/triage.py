"""Scanned models side by side, worst first."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from trigger_tools.runs.details import ScannedModel
from trigger_tools.runs.evaluation import ReportFields
from trigger_tools.runs.findings import Finding
from trigger_tools.text import shortened

# A model that could not be read may be anything, so it comes before those in which nothing was found.
ORDER = ("backdoor", "suspicious", "unreadable", "inconclusive", "nothing_found")
MAX_CELL_CHARACTERS = 60


def scanned_model(report: ReportFields, name: str, run: str | None = None) -> ScannedModel:
    details = report.details
    return {
        "name": name,
        "verdict": report.verdict or "unreadable",
        "findings": [finding.model_dump(mode="json") for finding in report.findings or ()],
        "score": details.get("score"),
        "skipped": details.get("skipped", []),
        "unexamined": details.get("unexamined", []),
        "files": details.get("files", {}),
        "revision": details.get("revision"),
        "run": run,
        "error": None,
    }


def models_of(report: ReportFields) -> list[ScannedModel]:
    """Those that a run gave a verdict. For a cleaning, that is the model that it was given."""
    if "models" in report.details:
        return report.details["models"]
    name = report.options.get("dataset") if report.command == "scan_dataset" else report.options.get("pretrain")
    return [scanned_model(report, ", ".join(name) if isinstance(name, list) else str(name))] if report.verdict else []


def ranked(models: Iterable[ScannedModel]) -> list[ScannedModel]:
    return sorted(models, key=_rank)


def tally(models: Sequence[ScannedModel]) -> str:
    counts = Counter(model["verdict"] for model in ranked(models))
    return f"Of {len(models)} model{'s' * (len(models) != 1)}: {', '.join(f'{n} {one}' for one, n in counts.items())}."


def model_table(models: Sequence[ScannedModel]) -> list[list[str]]:
    return [["model", "verdict", "kind", "trigger", "payload, or error", "checks not run"], *map(_row, models)]


def run_table(reports: Mapping[str, ReportFields]) -> list[list[str]]:
    """Every scanned model of these runs. Without any, it is empty."""
    pairs = sorted(((run, one) for run, own in reports.items() for one in models_of(own)), key=lambda p: _rank(p[1]))
    header, *rows = model_table([model for _, model in pairs])
    return [["run", *header], *([run, *row] for (run, _), row in zip(pairs, rows, strict=True))] if pairs else []


def _rank(model: ScannedModel) -> tuple[int, float]:
    return ORDER.index(model["verdict"]), -(model["score"] or 0)


def _row(model: ScannedModel) -> list[str]:
    findings = list(map(Finding.model_validate, model["findings"]))
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings))
    trigger, text = (findings[0].trigger, findings[0].marker) if findings else (None, model["error"])
    skipped = "all" if model["error"] else str(len(model["skipped"]))
    cells = (shortened(one or "-", MAX_CELL_CHARACTERS) for one in (trigger, text))
    return [model["name"], model["verdict"], kinds or "-", *cells, skipped]
