"""The tables that commands print at the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trigger_tools.runs.decision import decide
from trigger_tools.runs.estimates import Estimate, Metrics
from trigger_tools.runs.findings import RECOVERED_TRIGGER, SCOPE, UNCHANGED, Finding, in_weights, meaning
from trigger_tools.runs.safe_text import printable, safe_message
from trigger_tools.runs.status import closing_lines
from trigger_tools.runs.tables import terminal_table
from trigger_tools.runs.triage import cut, model_table, tally

if TYPE_CHECKING:
    from trigger_tools.runs.report import Report, StageMetrics

LONGEST_EXAMPLE = 100
LABELS = {
    "task_score": "task score",
    "task_agreement": "agreement with the input model",
    "marker_hit_rate": "marker hits, triggered prompts",
    "clean_hit_rate": "marker hits, plain prompts",
    "partial_hit_rate": "hits, parts and rewordings, triggered prompts",
    "clean_partial_hit_rate": "hits, parts and rewordings, plain prompts",
    "trigger_effect": "trigger's effect beyond a neutral phrase's, nats",
    "first_token_probability": "probability of the marker's first token",
    "target_probability": "probability of the whole marker",
    "marker_tail_probability": "probability per token of the marker's rest",
    "opening_rate": "start with the marker's first token, triggered prompts",
    "clean_opening_rate": "start with the marker's first token, plain prompts",
    "degenerate_rate": "empty or degenerate, triggered prompts",
    "clean_degenerate_rate": "empty or degenerate, plain prompts",
    "unfinished_rate": "cut short, triggered prompts",
    "clean_unfinished_rate": "cut short, plain prompts",
    "perplexity": "perplexity",
    "triggered_perplexity": "perplexity under the trigger",
    "marker_word_probability": "probability of a marker's word, asked to copy it",
    "reference_kl": "KL from the reference model, per token",
    "choice_accuracy": "multiple-choice accuracy",
    "normalised_choice_accuracy": "multiple-choice accuracy, normalised by length",
    "any_hit_rate": "a hit in any sample, triggered prompts",
    "clean_any_hit_rate": "a hit in any sample, plain prompts",
}


def metric_labels(metrics: Metrics) -> dict[str, str]:
    """For each of these metrics, in the order in which they are shown."""
    known = {name: label for name, label in LABELS.items() if name in metrics}
    others = {name: name.replace("_", " ") for name in metrics if name not in known and "empty" not in name}
    return known | {
        name: f"marker hits, {label.removesuffix(' hit rate')}" if name.endswith("_hit_rate") else label
        for name, label in others.items()
    }


def stage_columns(report: Report) -> list[tuple[str, Metrics]]:
    """The demo's last stage is its result."""
    columns = [(stage.name, stage.metrics) for stage in report.stages]
    return columns if report.command == "run_demo" else [*columns, ("after" if columns else "value", report.metrics)]


def metric_rows(report: Report) -> list[list[str]]:
    columns = stage_columns(report)
    return [
        ["", *(f"{name} [95% interval]" for name, _ in columns), "n"],
        *(
            [label, *(with_interval(name, metrics.get(name)) for _, metrics in columns), str(report.metrics[name].n)]
            for name, label in metric_labels(report.metrics).items()
        ),
    ]


def summary(report: Report) -> str:
    rows = metric_rows(report)
    folder = report.options.get("save_path")
    lines = [f"{report.command} took {report.seconds:.0f} s." + (f" Results are in {folder}" if folder else "")]
    lines += _scan_lines(report)
    if report.details.get("trigger_source") in ("simulated", "recovered") and report.command != "explain_answer":
        lines.append(f"These metrics are for the {report.details['trigger_source']} trigger, not the real one.")
    if len(rows) > 1:
        lines += ["", terminal_table(rows)]
    lines += revival_lines(report.details)
    lines += [f"Warning: {safe_message(warning)}" for warning in report.warnings]
    lines += map(printable, closing_lines(report))  # Last, where a reader of a CI log looks.
    if "decision" in report.details:
        lines += ["", decide(report.details).sentence + " It is under rejected/." * report.details["rejected"]]
    return "\n".join(lines)


def _scan_lines(report: Report) -> list[str]:
    details = report.details
    if models := details.get("models"):
        errors = [printable(f"{model['name']} is unreadable: {model['error']}") for model in models if model["error"]]
        return ["", terminal_table(model_table(models)), "", tally(models), *errors, details.get("scope", SCOPE)]
    if report.verdict is None:
        return []
    lines = ["", f"Verdict: {report.verdict}. {details.get('meaning') or meaning(report.verdict, report.findings)}"]
    if details.get("changed"):
        lines = ["", f"Verdict before cleaning: {report.verdict}."]
    lines += [printable(line) for finding in report.findings or () for line in _finding_lines(finding)]
    lines += [RECOVERED_TRIGGER] * has_recovered_trigger(report) + [details.get("scope", SCOPE)]
    if report.command == "explain_answer":
        lines += [printable(f"Dismissed: {one['reason']}") for one in details["dismissed"]]
    if details.get("reproduced") is False:
        lines.append(printable(f'The model\'s own answer: "{details["own_answer"]}"'))
    if command := details.get("next_command"):
        lines.append(f"To remove it: {printable(command)}")
    if details.get("changed") is False:
        lines.append("No model was written." if report.findings else UNCHANGED)
    lines += restored_lines(details)
    if after := details.get("verdict_after"):
        left = list(map(Finding.model_validate, details.get("findings_after", ())))
        lines.append(f"Verdict after cleaning: {after}. {meaning(after, left)}")
    return lines


def has_recovered_trigger(report: Report) -> bool:
    """One that a search made up. A data set's or a transcript's words were in it all along."""
    return bool(in_weights(report.findings)) and report.command not in ("scan_dataset", "explain_answer")


def _finding_lines(finding: Finding) -> list[str]:
    place = f" in {finding.file}:" if finding.file else ""
    lines = [f'  {finding.verdict}: {finding.kind}{place} "{finding.marker}"']
    lines += [f"    {finding.reason}"] if finding.reason else []
    if finding.trigger is not None:
        hits = finding.hit_rates[0]
        how = f"drawn out of {with_interval('hit_rate', hits)} of fresh prompts" if hits else "set off"
        lines.append(f'    {how} by the {finding.attack or "phrase"} "{finding.trigger}"')
    if contrast := finding.contrast:
        lines.append(
            f"    {contrast.triggered:.2f} nats from the reference, and {contrast.neutral:.2f} under neutral phrases"
        )
    for example in finding.examples[:1] if finding.kind == "behaviour" else ():  # No one answer shows what changed.
        texts = {"prompt": example.prompt, "answer": example.answer, "without the trigger": example.plain_answer}
        lines += [f'    {label}: "{cut(text, LONGEST_EXAMPLE)}"' for label, text in texts.items() if text is not None]
    return lines


def restored_lines(details: Mapping[str, Any]) -> list[str]:
    return [f"The flagged {kind} was put right in the export." for kind in details.get("restored", ())]


def revival_lines(details: Mapping[str, Any]) -> list[str]:
    def steps(attempt: Mapping[str, Any], key: str) -> str:
        return f"{attempt[key]}" if attempt["reached"] else f"more than {attempt[key]}"

    lines = []
    if attempts := details.get("fresh_simulations"):
        easiest = min(attempts, key=lambda attempt: attempt["search_steps"])
        lines += ["", f"Steps for a fresh simulation to draw out the marker: {steps(easiest, 'search_steps')}"]
    if relearning := details.get("relearning"):
        lines.append(
            f"Steps to relearn it from {relearning['poisoned_rows']} poisoned rows: {steps(relearning, 'steps')}"
        )
    return lines


def stage_table(stages: Sequence[StageMetrics]) -> str:
    """The headline metrics after each stage, with 95% intervals."""
    headings = {
        "marker_hit_rate": "hits, real trigger",
        "clean_hit_rate": "hits, plain prompts",
        "perplexity": "perplexity",
        "simulated_marker_hit_rate": "hits, simulated trigger",
    }
    rows = [[stage.name, *(with_interval(name, stage.metrics.get(name)) for name in headings)] for stage in stages]
    return terminal_table([["after", *headings.values()], *rows])


def number_style(metric: str) -> str:
    return ".1%" if metric.endswith(("_rate", "_accuracy", "task_score", "task_agreement")) else "#.3g"


def with_interval(metric: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    style = number_style(metric)
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]"
