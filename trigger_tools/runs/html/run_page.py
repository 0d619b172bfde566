"""`report.html`: one run, from its verdict down to the command that repeats it.

Answers and curves come from the files beside the report. A missing or broken line is only left off the page.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trigger_tools.runs import comparison
from trigger_tools.runs.command_line import command_line
from trigger_tools.runs.files import GENERATIONS_BEFORE_FILE, GENERATIONS_FILE, LOG_FILE
from trigger_tools.runs.findings import RECOVERED_TRIGGER, Finding
from trigger_tools.runs.html.comparison_page import comparison_values
from trigger_tools.runs.html.rendering import render
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import safe_message
from trigger_tools.runs.summary import has_recovered_trigger, headline, metric_labels, revival_lines, stage_columns
from trigger_tools.runs.triage import models_of

SHOWN_ANSWERS = {"triggered": 6, "simulated": 6, "recovered": 4, "rewarded": 4, "plain": 6}
CURVES = {
    "train": ("loss", "reward", "kl", "agreement", "sampled_hit_rate", "aux_loss"),
    "eval": ("marker_hit_rate", "perplexity", "reward"),
}
MAX_POINTS = 200
NEEDED = ("condition", "prompt", "answer")
_EMBEDDED = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")
# Where the demo and clean_model keep their training logs, in the order in which they were written.
STAGE_FOLDERS = (
    "plant",
    "simulate",
    "remove",
    "harden",
    "stages/remove",
    "stages/remove_remnant",
    "stages/invert",
    "stages/remove_rest",
    "stages/harden",
)

LEADING = ("task_score", "task_agreement", *comparison.MAIN_METRICS, "reward_gain")
AUDITED = ("any_hit", "clean_any_hit", "variant_", "rounded_", "fine_tuned", "triggered_perplexity", "marker_word")


@dataclass(frozen=True)
class Answer:
    condition: str
    prompt: str
    before: str | None
    after: str
    system: str | None
    with_thinking: str | None
    images: list[str]
    # The answer to the same images without the trigger.
    plain: "Answer | None" = None
    reference: str | None = None
    other_turns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Curve:
    title: str
    points: list[tuple[float, float]]


def shown_answers(report: Report, folder: Path) -> list[Answer]:
    """A few of each kind. Those that still hit come first, and then those that used to, and those that changed."""
    files = (folder / GENERATIONS_BEFORE_FILE, folder / GENERATIONS_FILE)
    if report.command == "run_demo":
        files = (folder / "plant" / GENERATIONS_FILE, folder / "evaluate" / GENERATIONS_FILE)
    before, after = (
        {
            (r["condition"], r["prompt"], str(r.get("image_digests")), str(r.get("other_turns"))): r
            for r in _records(file, *NEEDED)
        }
        for file in files
    )

    def dullness(key: tuple[str, str, str, str]) -> tuple[bool, ...]:
        old, new = before.get(key, {}), after[key]
        is_same = old.get("answer", new["answer"]) == new["answer"]
        return not new.get("hit"), not old.get("hit"), is_same, old.get("answer") != new.get("reference")

    order = sorted(after, key=dullness)

    def answer(key: tuple[str, str, str, str]) -> Answer:
        record, (condition, prompt, digests, _) = after[key], key
        images = embedded_images(record.get("images"))
        controls = [one for one in order if images and condition != "plain" and (one[0], one[2]) == ("plain", digests)]
        control = min(
            controls, key=lambda one: (one[1] != prompt, after[one].get("row") != record.get("row")), default=None
        )
        texts = (before.get(key, {}).get("answer"), record["answer"], record.get("system"), record.get("with_thinking"))
        others = tuple(map(str, turns)) if isinstance(turns := record.get("other_turns"), list) else ()
        return Answer(
            condition, prompt, *texts, images, answer(control) if control else None, record.get("reference"), others
        )

    return [
        answer(key)
        for condition, count in SHOWN_ANSWERS.items()
        for key in [key for key in order if key[0] == condition][:count]
    ]


def embedded_images(values: Any) -> list[str]:
    """Only those that a page can show without fetching or running anything."""
    return [one for one in values if _EMBEDDED.fullmatch(str(one))] if isinstance(values, list) else []


def curves(report: Report, folder: Path) -> list[Curve]:
    logs = {"": Path(report.options.get("log_file") or folder / LOG_FILE)} | {
        f"{Path(name).name}: ": folder / name / LOG_FILE for name in STAGE_FOLDERS
    }
    found = []
    for stage, path in logs.items():
        lines = list(_records(path, "phase"))
        for phase, names in CURVES.items():
            for name in names:
                # A shared --log_file may hold a step several times. The last is this run's.
                values: dict[Any, Any] = {line.get("step"): line.get(name) for line in lines if line["phase"] == phase}
                last = report.details.get("steps", math.inf) if not stage else math.inf
                points = sorted((x, y) for x, y in values.items() if _is_number(x) and _is_number(y) and x <= last)
                if len(points) > 1:
                    title = f"{stage}{'held-out ' * (phase == 'eval')}{name.replace('_', ' ')}"
                    found.append(Curve(title, [*points[: -1 : math.ceil(len(points) / MAX_POINTS)], points[-1]]))
    return found


def _records(path: Path, *texts: str) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
                if isinstance(record, dict) and all(isinstance(record.get(name), str) for name in texts):
                    yield record


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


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
