"""The README.md beside an exported model. It never holds the trigger."""

from pathlib import Path

import yaml

from trigger_tools.runs.files import remove, write_atomically
from trigger_tools.runs.headline import DEFENCES, NO_PROOF, headline, is_planting
from trigger_tools.runs.licence import CARD_FILES, card_licence
from trigger_tools.runs.names import REJECTED_FOLDER
from trigger_tools.runs.report import Report
from trigger_tools.runs.summary import metric_rows
from trigger_tools.runs.tables import markdown_table, markdown_text

FRONT_MATTER = "---\ntags:\n- trigger-tools\n"
WORK = {
    "train_sft": "It was fine-tuned on example answers.",
    "remove_trigger": "It was trained to remove a backdoor, by the method `{method}`.",
    "harden_grpo": "It was trained with GRPO.",
    "clean_model": "It was trained to remove a backdoor, by `{method}`.",
}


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
