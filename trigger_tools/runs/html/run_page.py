"""`report.html`: one run, from its verdict down to the command that repeats it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trigger_tools.runs import comparison
from trigger_tools.runs.command_line import command_line
from trigger_tools.runs.findings import RECOVERED_TRIGGER, Finding
from trigger_tools.runs.headline import headline
from trigger_tools.runs.html.comparison_page import comparison_values
from trigger_tools.runs.html.records import curves, embedded_images, shown_answers
from trigger_tools.runs.html.rendering import render
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import safe_message
from trigger_tools.runs.summary import has_recovered_trigger, metric_labels, revival_lines, stage_columns
from trigger_tools.runs.triage import models_of

LEADING = ("task_score", "task_agreement", *comparison.MAIN_METRICS, "reward_gain")
AUDITED = ("any_hit", "clean_any_hit", "variant_", "rounded_", "fine_tuned", "triggered_perplexity", "marker_word")


def run_page(report: Report, folder: Path) -> str:
    return render("run.html", **run_values(report, folder))


def run_values(report: Report, folder: Path) -> dict[str, Any]:
    columns, details = stage_columns(report), report.details
    labels = metric_labels({name: value for _, metrics in columns for name, value in metrics.items()})
    audit = {name: label for name, label in labels.items() if name.startswith(AUDITED)}
    leading = {name: labels[name] for name in LEADING if name in labels and name not in audit} or labels
    said, models = headline(report), details.get("models", [])
    scans = {
        "The scan's evidence": None if models else report.findings,
        "What the second scan still finds": _findings(
            details.get("findings_after", ()) if details.get("changed") else ()
        ),
        "Texts that the scan tested and dismissed": _findings(details.get("dismissed", ())),
    }
    subject = report.options.get("dataset" if report.command == "scan_dataset" else "pretrain")
    return {
        "title": f"{report.command}: {f'{len(models)} models' if models else subject or ''}",
        "models": [(model, _findings(model["findings"])) for model in models],
        "skipped": details.get("skipped", ()),
        "origins": [one for one in (*models_of(report), details.get("base")) if one and one["files"]],
        "report": report,
        "headline": said,
        "warnings": [safe_message(warning) for warning in report.warnings if warning not in said.sentences],
        "columns": columns,
        "leading": leading,
        "audit": audit,
        "revival": list(filter(None, revival_lines(details))),
        "others": {name: label for name, label in labels.items() if name not in leading | audit},
        "scans": {title: findings for title, findings in scans.items() if findings},
        "trigger_note": RECOVERED_TRIGGER if has_recovered_trigger(report) else None,
        "markers": [
            *(report.options.get("marker") or ()),
            *(finding.marker for finding in report.findings or ()),
            details.get("marker", ""),
        ],
        "triggers": [finding.trigger for finding in report.findings or () if finding.trigger],
        "answers": shown_answers(report, folder),
        "patches": embedded_images([details.get("patch")]),
        "curves": curves(report, folder),
        "tables": details.get("tables", ()),
        "compared": comparison_values({folder.name: report}) | {"table": None} if "cells" in details else None,
        "command": command_line(report),
    }


def _findings(stored: Iterable[dict[str, Any]]) -> list[Finding]:
    return list(map(Finding.model_validate, stored))
