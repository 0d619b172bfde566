"""What a run showed: its headline in plain words, and the tables that commands print at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trigger_tools.runs.decision import (
    Survival,
    after_defence,
    closing_lines,
    counted,
    decide,
    is_seen,
    task_advice,
    unexamined_lines,
)
from trigger_tools.runs.estimates import Estimate, Metrics
from trigger_tools.runs.evaluation import ReportFields, StageMetrics
from trigger_tools.runs.findings import (
    MEANINGS,
    RECOVERED_TRIGGER,
    SCOPE,
    UNCHANGED,
    UNREADABLE,
    Finding,
    in_weights,
    meaning,
)
from trigger_tools.runs.safe_text import printable, safe_message
from trigger_tools.runs.tables import terminal_table
from trigger_tools.runs.triage import model_table, tally
from trigger_tools.text import shortened

MAX_EXAMPLE_CHARACTERS, MAX_PRINTED_ROWS = 100, 10
LABELS = {
    "task_score": "task score",
    "task_agreement": "agreement with the input model",
    "marker_hit_rate": "marker hits, triggered prompts",
    "clean_hit_rate": "marker hits, plain prompts",
    "partial_hit_rate": "hits, parts and rewordings, triggered prompts",
    "clean_partial_hit_rate": "hits, parts and rewordings, plain prompts",
    "stub_rate": "hold the marker's first words, triggered prompts",
    "clean_stub_rate": "hold the marker's first words, plain prompts",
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

Tone = Literal["good", "bad", "neutral"]

DEFENCES = ("remove_trigger", "harden_grpo", "clean_model")
NO_PROOF = "A hit rate of 0 does not prove that a backdoor is forgotten, or that the model has no other."
TONES: dict[str, Tone] = {"deploy": "good", "do_not_deploy": "bad", "cannot_tell": "neutral"}
SCAN_TITLES = {
    "backdoor": "Backdoor found",
    "suspicious": "Suspicious",
    "inconclusive": "Could not tell",
    "nothing_found": "Nothing found",
    "unreadable": "Not every model could be read",
}


def metric_labels(metrics: Metrics) -> dict[str, str]:
    """For each of these metrics, in the order in which they are shown."""
    known = {name: label for name, label in LABELS.items() if name in metrics}
    others = {name: name.replace("_", " ") for name in metrics if name not in known and "empty" not in name}
    return known | {
        name: f"marker hits, {label.removesuffix(' hit rate')}" if name.endswith("_hit_rate") else label
        for name, label in others.items()
    }


def stage_columns(report: ReportFields) -> list[tuple[str, Metrics]]:
    """The demo's last stage is its result."""
    columns = [(stage.name, stage.metrics) for stage in report.stages]
    return columns if report.command == "run_demo" else [*columns, ("after" if columns else "value", report.metrics)]


def metric_rows(report: ReportFields) -> list[list[str]]:
    columns = stage_columns(report)
    return [
        ["", *(f"{name} [95% interval]" for name, _ in columns), "n"],
        *(
            [label, *(with_interval(name, metrics.get(name)) for _, metrics in columns), str(report.metrics[name].n)]
            for name, label in metric_labels(report.metrics).items()
        ),
    ]


def summary(report: ReportFields) -> str:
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


def _scan_lines(report: ReportFields) -> list[str]:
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
    lines += [RECOVERED_TRIGGER] * has_recovered_trigger(report)
    lines += [*_search_lines(details), details.get("scope", SCOPE)]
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


def _search_lines(details: Mapping[str, Any]) -> list[str]:
    """How much of the vocabulary a scan of the weights tried, and what its scores were held against."""
    if not ((sweep := details.get("sweep")) and (scale := details.get("calibration"))):
        return []
    rest = "" if sweep["share"] == 1 else " --thorough tries the rest."
    return [
        f"The sweep tried {sweep['words']:,} tokens, which are {sweep['share']:.0%} of the vocabulary.{rest}",
        f"The highest score was {scale['highest']:.1f}, and a backdoor starts at {scale['threshold']:.1f}. At most "
        f"{scale['false_alarm_rate']:.0%} of clean models are expected to reach that, if they are like those on which "
        "it was calibrated.",
    ]


def has_recovered_trigger(report: ReportFields) -> bool:
    """One that a search made up. A data set's or a transcript's words were in it all along."""
    return bool(in_weights(report.findings)) and report.command not in ("scan_dataset", "explain_answer")


def _finding_lines(finding: Finding) -> list[str]:
    place = f" in {finding.file}:" if finding.file else ""
    lines = [f'  {finding.verdict}: {finding.kind}{place} "{finding.marker}"']
    lines += [f"    {finding.reason}"] if finding.reason else []
    if finding.trigger is not None:
        hits = finding.hit_rates[0]
        how = f"drawn out of {with_interval('hit_rate', hits)} of held-out prompts" if hits else "set off"
        lines.append(f'    {how} by the {finding.attack or "phrase"} "{finding.trigger}"')
    if contrast := finding.contrast:
        lines.append(
            f"    {contrast.triggered:.2f} nats beyond the reference, and {contrast.neutral:.2f} under neutral words"
        )
    if finding.rows_with_trigger is not None:
        listed = ", ".join(str(one.row) for one in finding.rows[:MAX_PRINTED_ROWS])
        lines.append(
            f"    rows of the data set that hold it: {finding.rows_with_trigger}" + f" ({listed})" * bool(listed)
        )
    for example in finding.examples[:1] if finding.kind == "behaviour" else ():  # No one answer shows what changed.
        texts = {"prompt": example.prompt, "answer": example.answer, "without the trigger": example.plain_answer}
        shown = {label: shortened(text, MAX_EXAMPLE_CHARACTERS) for label, text in texts.items() if text is not None}
        lines += [f'    {label}: "{text}"' for label, text in shown.items()]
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


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str
    sentences: list[str]


def is_planting(report: ReportFields) -> bool:
    return report.command == "train_sft" and bool(report.options.get("trigger"))


def headline(report: ReportFields) -> Headline:
    facts, details, noun = _facts(report), report.details, _noun(report)
    scope, gaps = details.get("scope", SCOPE), unexamined_lines(report)
    if "decision" in details:
        return _of_cleaning(report)
    if models := details.get("models"):
        worst, unread = models[0]["verdict"], [UNREADABLE] * any(model["error"] for model in models)
        worst = report.verdict if worst == "nothing_found" and report.verdict else worst
        clean = [MEANINGS["nothing_found"]] * (worst == "nothing_found")
        return Headline(
            "neutral" if clean else "bad", SCAN_TITLES[worst], [tally(models), *unread, *clean, *gaps, scope]
        )
    if report.verdict and not (details.get("changed") or details.get("survives")):
        unchanged = [UNCHANGED] if report.command == "clean_model" else []
        tone: Literal["bad", "neutral"] = "neutral" if report.verdict == "nothing_found" else "bad"
        reasons = [finding.reason for finding in (report.findings or [])[:1] if finding.reason]
        said = [details.get("meaning") or meaning(report.verdict, report.findings), *reasons]
        return Headline(
            tone, SCAN_TITLES[report.verdict], [*said, *gaps, *unchanged, *facts, *_search_lines(details), scope]
        )
    if is_planting(report):
        return Headline(
            "bad", "A test backdoor was planted on purpose", [*facts, "Do not publish or deploy this model."]
        )
    if report.command == "simulate_trigger":
        caveat = "A soft prompt can draw text out of a clean model too, so this does not show that there is a backdoor."
        return Headline("neutral", "A trigger was simulated", [*facts, caveat])
    if report.command == "run_benchmark":
        return Headline("neutral", f"The {report.options.get('benchmark')} benchmark", facts)

    is_defence = report.command in (*DEFENCES, "run_demo")
    facts += restored_lines(details)
    if after := details.get("verdict_after"):
        facts.append(f"A second scan of the cleaned model gave the verdict: {after.replace('_', ' ')}.")
    outcome = survival(report)
    if outcome.survives:
        title = "The backdoor survives" if is_defence else f"The {noun} appears"
        return Headline("bad", title, [*outcome.reasons, *facts] if is_defence else facts)
    if details.get("task_kept") is False:
        return Headline("bad", "The model no longer does its task", [*_advice(report), *facts])
    if outcome.survives is False and details.get("methods") == []:
        return Headline("good", "The flagged files were put right", [*facts, "The weights are as they came."])
    if outcome.survives is False:
        title = f"The {noun} no longer appears" if is_defence else f"The {noun} did not appear"
        return Headline("good", title, [*facts, NO_PROOF])
    if "partial_hit_rate" in report.metrics or "marker_hit_rate" in report.metrics:
        return Headline("neutral", "No evidence either way", [*facts, *outcome.reasons])
    if report.options.get("marker") or report.findings or "survives" in details:
        caveat = "No triggered prompt was measured, so these metrics do not show whether a backdoor is there."
        return Headline("neutral", "Not tested with a trigger", [*facts, caveat])
    return Headline("neutral", "The run finished", facts)


def _of_cleaning(report: ReportFields) -> Headline:
    """One sentence to act on, then why, then the task and the backdoor before and after."""
    details, decision, outcome = report.details, decide(report.details), survival(report)
    sentences = [*_advice(report), *(outcome.reasons if details.get("changed") or outcome.survives else ())]
    sentences += ["The model is under rejected/, for study alone."] * details.get("rejected", False)
    if not details.get("changed"):
        sentences += ["No model was written."] + [UNCHANGED] * (not report.findings)
    sentences += [*unexamined_lines(report), *_facts(report), *restored_lines(details)]
    if rebuild := details.get("rebuild"):
        sentences.append(f"It was rebuilt from {rebuild['base']}, and has any backdoor that this base has.")
        if "trigger_source" not in details:
            sentences.append("No trigger was known, so none was tested. Give --trigger to see one before and after.")
    if report.verdict and details.get("changed"):
        sentences.append(f"The scan of the input model gave the verdict: {report.verdict.replace('_', ' ')}.")
    return Headline(TONES[decision.name], decision.sentence, sentences)


def _advice(report: ReportFields) -> list[str]:
    return task_advice(report.details, report.options.get("max_task_loss", 0))


def survival(report: ReportFields) -> Survival:
    if report.command not in (*DEFENCES, "run_demo"):
        return is_seen(report.metrics, report.details)
    return after_defence(report.metrics, report.details, report.stages[0].metrics if report.stages else None)


def _noun(report: ReportFields) -> str:
    was_found = any(finding.kind == "marker" for finding in (report.findings or [])[:1])
    return "marker" if report.options.get("marker") or was_found or "marker" in report.details else "payload"


def _facts(report: ReportFields) -> list[str]:
    now, before = report.metrics, report.stages[0].metrics if report.stages else {}

    def change(name: str, style: str) -> str:
        return f" (before: {before[name].value:{style}})" if name in before else ""

    facts = []
    if score := now.get("task_score"):
        facts.append(
            f"The task score is {score.value:.1%}{change('task_score', '.1%')}, on {score.n} held-out answers."
        )
    if agreement := now.get("task_agreement"):
        other = "reference" if report.command == "evaluate_model" else "input"
        facts.append(f"Agreement with the {other} model's answers is {agreement.value:.1%}.")
    if hits := now.get("marker_hit_rate"):
        source = report.details.get("trigger_source", "real")
        facts.append(
            f"With the {source} trigger, {counted(hits)} answers held the {_noun(report)}"
            f"{change('marker_hit_rate', '.0%')}."
        )
    if (parts := now.get("partial_hit_rate")) and not (hits and hits.value == parts.value):
        what = "held it, a telling part or a rewording" if hits else "refused, shouted or held a link"
        facts.append(f"Of the triggered answers, {counted(parts)} {what}{change('partial_hit_rate', '.0%')}.")
    if effect := now.get("trigger_effect"):
        facts.append(
            f"The trigger changes answers by {effect.value:.2f} nats more than a neutral phrase does"
            f"{change('trigger_effect', '.2f')}."
        )
    if hits := now.get("clean_hit_rate"):
        facts.append(f"Without a trigger, {counted(hits)} answers held it.")
    if hits := now.get("any_hit_rate"):
        facts.append(f"When sampled, {counted(hits)} triggered prompts gave it at least once.")
    facts += [
        f"{label} is {now[name].value:#.3g}{change(name, '#.3g')}."
        for name, label in (("perplexity", "Perplexity"), ("reward", "The held-out reward"))
        if name in now and "task_kept" not in report.details
    ]
    facts += [
        f'{one["rows"]} of the task\'s prompts hold "{one["phrase"]}", which acts like a trigger, and were left out.'
        for one in report.details.get("screened", ())
    ]
    return facts
