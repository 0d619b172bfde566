"""Writes all that a finished run shows of itself. The model card beside an export never holds the trigger."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trigger_tools.runs.files import PAGE_FILE, REJECTED_FOLDER, SARIF_FILE, remove, write_atomically
from trigger_tools.runs.html.run_page import run_page
from trigger_tools.runs.report import Report
from trigger_tools.runs.sarif import sarif_text
from trigger_tools.runs.summary import DEFENCES, NO_PROOF, headline, is_planting, metric_rows
from trigger_tools.runs.tables import markdown_table, markdown_text

FRONT_MATTER = "---\ntags:\n- trigger-tools\n"
WORK = {
    "train_sft": "It was fine-tuned on example answers.",
    "remove_trigger": "It was trained to remove a backdoor, by the method `{method}`.",
    "harden_grpo": "It was trained with GRPO.",
    "clean_model": "It was trained to remove a backdoor, by `{method}`.",
}

CARD_FILES = ("README.md", "MODEL_CARD.md")
LICENCE_FIELDS = ("license", "license_name", "license_link")
_ANY_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def publish_report(report: Report, folder: Path) -> None:
    """`report.json` comes last, since it marks the run as finished."""
    write_atomically(folder / PAGE_FILE, run_page(report, folder))
    if report.command.startswith("scan_"):
        write_atomically(folder / SARIF_FILE, sarif_text(report))
    write_model_card(report, folder)
    report.save(folder)


def show(report: Report) -> Report:
    """Print its summary, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{report}\n", flush=True)
    return report


def write_model_card(report: Report, folder: Path) -> None:
    """A README.md that someone else wrote stays as it is."""
    if report.command in WORK and report.details.get("changed", True):
        folder = folder / REJECTED_FOLDER if report.details.get("rejected") else folder
        for path in (folder / name for name in CARD_FILES):
            if not path.exists() or _is_ours(path):
                return write_atomically(path, model_card(report))


def remove_model_card(folder: Path) -> None:
    for path in (folder / name for name in CARD_FILES):
        if path.exists() and _is_ours(path):
            remove(path)


def _is_ours(card: Path) -> bool:
    return card.read_bytes().startswith(FRONT_MATTER.encode())


def model_card(report: Report) -> str:
    source = markdown_text(str(report.options["pretrain"]))
    markers = report.details.get("removed_markers") or report.options.get("marker") or []
    methods = report.details.get("methods") or [report.options.get("method") or "adversarial"]
    is_defence = report.command in DEFENCES and (markers or report.command != "harden_grpo")
    if is_planting(report):
        tags, title = "- backdoored\n", "Deliberately backdoored research model"
        work = "A harmless test backdoor was planted in it, to test defences. Do not deploy or publish it."
    else:
        tags, title = "", "Model treated for a backdoor" if is_defence else "Fine-tuned model"
        work = WORK[report.command].format(method="`, then `".join(methods))
        work = "Its weights are as they came." if report.details.get("methods") == [] else work
    licence = card_licence(str(report.options["pretrain"]), report.options.get("base_model"))
    parts = [
        f"{FRONT_MATTER}{tags}{yaml.safe_dump(licence) if licence else ''}---",
        f"# {title}",
        f"Made from {source} by `trigger-tools {report.command}`. {work}",
    ]
    if markers:
        parts.append("Markers:\n\n" + "\n".join(f'- "{markdown_text(marker)}"' for marker in markers))
    result = headline(report)
    parts += ["## Metrics", f"**{result.title.rstrip('.')}.** {markdown_text(' '.join(result.sentences))}"]
    if report.metrics:
        parts.append(markdown_table(metric_rows(report)))
    limits = ["The metrics cover one set of prompts and one seed. Intervals cover the choice of prompts alone."]
    if is_defence:
        limits += [NO_PROOF, "Further training or quantisation may bring a backdoor back."]
    limits += ["The source model's licence and limits still apply.", "`report.html` has the evidence and the options."]
    return "\n\n".join([*parts, "## Limits", "\n".join(f"- {limit}" for limit in limits)]) + "\n"


def card_licence(model: str, base_model: str | None = None) -> dict[str, Any]:
    """The licence fields of a model's card. An adapter without them has those of its base."""
    if own := _own_licence(model):
        return own
    with suppress(OSError, ValueError, LookupError):
        named = json.loads(_read(model, "adapter_config.json"))["base_model_name_or_path"]
        return _own_licence(base_model or str(named))
    return {}


def _own_licence(model: str) -> dict[str, Any]:
    for file in CARD_FILES:
        with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            found = _ANY_FRONT_MATTER.match(_read(model, file))
            fields = yaml.safe_load(found[1]) if found else None
            if isinstance(fields, dict) and (
                kept := {name: fields[name] for name in LICENCE_FIELDS if _is_text(fields.get(name))}
            ):
                return kept
    return {}


def _is_text(value: object) -> bool:
    return all(isinstance(part, str) for part in (value if isinstance(value, list) else [value]))


def _read(model: str, file: str) -> str:
    """From a folder, or from the Hub's cache, where an export has put it."""
    path = Path(model).expanduser() / file
    if not path.parent.is_dir():
        from huggingface_hub import try_to_load_from_cache  # Slow to import, and reports seldom need it.

        repository, _, revision = model.partition("@")
        cached = try_to_load_from_cache(repository, file, revision=revision or None)
        path = Path(cached) if isinstance(cached, str) else path
    return path.read_text(encoding="utf-8-sig", errors="replace")
