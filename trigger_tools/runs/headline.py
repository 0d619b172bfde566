"""What a run showed, in plain words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trigger_tools.runs.decision import decide, task_advice
from trigger_tools.runs.findings import MEANINGS, SCOPE, UNCHANGED, UNREADABLE, meaning
from trigger_tools.runs.status import unexamined_lines
from trigger_tools.runs.summary import restored_lines
from trigger_tools.runs.survival import Survival, after_defence, counted, is_seen
from trigger_tools.runs.triage import tally

if TYPE_CHECKING:
    from trigger_tools.runs.report import Report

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


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str
    sentences: list[str]


def is_planting(report: Report) -> bool:
    return report.command == "train_sft" and bool(report.options.get("trigger"))


def headline(report: Report) -> Headline:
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
        return Headline(tone, SCAN_TITLES[report.verdict], [*said, *gaps, *unchanged, *facts, scope])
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


def _of_cleaning(report: Report) -> Headline:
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


def _advice(report: Report) -> list[str]:
    return task_advice(report.details, report.options.get("max_task_loss", 0))


def survival(report: Report) -> Survival:
    if report.command not in (*DEFENCES, "run_demo"):
        return is_seen(report.metrics, report.details)
    return after_defence(report.metrics, report.details, report.stages[0].metrics if report.stages else None)


def _noun(report: Report) -> str:
    was_found = any(finding.kind == "marker" for finding in (report.findings or [])[:1])
    return "marker" if report.options.get("marker") or was_found or "marker" in report.details else "payload"


def _facts(report: Report) -> list[str]:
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
