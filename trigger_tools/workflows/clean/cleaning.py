"""Cleans a model in the best way that it can, and hands it over if the backdoor is gone and the task is kept."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strategies.devices import Ranks
from trigger_tools.defences.registry import defence_of
from trigger_tools.evaluators.task_kept import assess
from trigger_tools.models.hub import commits_held
from trigger_tools.options.defences import Method, settings_of
from trigger_tools.runs.decision import after_defence, decide, task_advice
from trigger_tools.runs.details import Attempt, CleaningDetails, Screened
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.evaluation import Evaluation, StageMetrics
from trigger_tools.runs.files import remove
from trigger_tools.runs.findings import Finding, in_weights
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.scanning.verdict import worst_first
from trigger_tools.stage import load_settings
from trigger_tools.workflows.clean.files import CleaningFiles, FileOutcome
from trigger_tools.workflows.clean.folder import (
    WORK_FOLDER,
    check_inputs,
    claim,
    copy_model,
    hand_over,
    has_same_weights,
    keep_records,
    stage_answers,
)
from trigger_tools.workflows.clean.steps import REMNANT, CleaningSteps, measurable
from trigger_tools.workflows.options import CleanModelOptions
from trigger_tools.workflows.pipeline import Pipeline

logger = logging.getLogger(__name__)

SCAN_DETAILS = ("score", "dismissed", "sweep", "calibration")
# A found trigger is trained out of the rebuilt model, unless it adds this much to its payload's probability there.
# That is no remnant, but a backdoor that the base or the rows hold, and the test then shows it.
MAX_REMNANT = 0.5
# A rebuild that has lost the task is made once more, in this many times its steps.
LONGER, LONGER_FACTOR = "remove_longer", 2


@dataclass(frozen=True)
class _Result:
    """One way of cleaning, as it was tested. `after` is the stage that measured the `export`."""

    details: CleaningDetails
    metrics: Metrics
    before: Metrics | None
    warnings: list[str]
    export: Path | None
    after: str | None


def clean(options: CleanModelOptions) -> Report:
    ranks = Ranks()
    with ExitStack() as held:
        held.enter_context(commits_held())
        return _Cleaning(options, ranks, ranks.on_main(lambda: claim(options, held))).run()


class _Cleaning:
    def __init__(self, options: CleanModelOptions, ranks: Ranks, folder: Path) -> None:
        self._options, self._ranks, self._folder, self._work = options, ranks, folder, folder / WORK_FOLDER
        self._steps = steps = CleaningSteps(options, folder, self._work)
        suspect, base = steps.suspect, steps.base
        inputs = ranks.on_main(lambda: check_inputs(options, suspect, base, self._work))
        self._has_base_weights = ranks.on_main(lambda: base is not None and has_same_weights(suspect, base))
        can_rebuild = base is not None and not self._has_base_weights
        # None leaves the suspect to be edited, in whichever way works.
        self._method = options.method or inputs.method or ("rebuild" if can_rebuild else None)
        steps.check_memory(self._method or "inversion")
        self._pipeline = Pipeline("clean_model", ranks, self._work, {}, quiet=True)
        self._files = CleaningFiles(steps.suspect, load_settings(options))
        self._in_files = Evaluation()
        self._before = Evaluation()
        self._findings: list[Finding] = []
        self._screened: list[Screened] | None = None

    def run(self) -> Report:
        options, steps = self._options, self._steps
        if not options.skip_final_eval:
            self._measure_suspect(
                "before", ["triggered"] * options.tests_trigger + ["plain", "perplexity", "own_agreement"]
            )
        self._in_files = self._ranks.on_main(self._files.check)
        if not options.has_payload:
            self._findings = self._scanned("scan")
        if self._findings and not options.skip_final_eval and self._has_trigger:
            self._measure_suspect("before_found", ["triggered"])
        results = list(self._attempts())
        if not results and self._in_files.findings and self._files.can_restore:
            self._pipeline.run("copy", steps.copy())
            results = [self._tested(["copy"])]
        return self._ranks.on_main(lambda: self._finish(results))

    @property
    def _has_payload(self) -> bool:
        return self._options.has_payload or bool(self._findings)

    @property
    def _has_trigger(self) -> bool:
        return self._options.tests_trigger or bool(measurable(self._findings))

    def _attempts(self) -> Iterator[_Result]:
        method = self._method
        if method is None:
            yield from self._edits([]) if self._has_payload else ()
        elif self._has_payload or not settings_of(method).needs_payload:
            stages = self._rebuilt("remove") if method == "rebuild" else self._removed("remove", method, [])
            yield (result := self._tested(stages))
            if method == "rebuild" and result.details["task_kept"] is False and not self._options.has_length:
                logger.warning("The rebuilt model does its task less well, so it is rebuilt in more steps.")
                stages = self._rebuilt(LONGER, LONGER_FACTOR * self._pipeline.reports["remove"].details["steps"])
                yield (result := self._tested(stages))
            if self._options.method or not (self._has_payload and defence_of(method).starts_from_base):
                return
            if result.details["survives"] and result.details["task_kept"] is not False:
                yield from self._edits(stages)  # It was in the base, or the task's rows taught it again.
            elif result.details["task_kept"] is False and self._options.tests_trigger:
                # Only the real trigger could show that an edited suspect is as safe as the rebuilt model.
                yield from (one for one in self._edits([]) if one.details["decision"] == "deploy")

    def _rebuilt(self, name: str, length: int | None = None) -> list[str]:
        stages = self._removed(name, "rebuild", [], length=length)
        has_remnant = any(map(_may_leave_remnant, self._findings))
        return self._removed(name + REMNANT, "inversion", stages) if has_remnant else stages

    def _edits(self, stages: list[str]) -> Iterator[_Result]:
        """Inversion spares the task best. Latent adversarial training also reaches triggers that have no word."""
        inverted = self._removed("invert", "inversion", stages)
        details = self._pipeline.reports["invert"].details
        if details["inverted_words"] or (details["steps"] and details["task_shows_payload"]):
            yield (result := self._tested(inverted))
            # The real trigger may still work where no found word does, so only it can clear the model.
            if result.details["survives"] is False and not result.details["rejected"]:
                return
            stages = stages if result.details["task_kept"] is False else inverted
        if details["task_shows_payload"]:
            return  # It suppresses the payload wherever it stands.
        name = "remove_rest" if "remove" in self._pipeline.reports else "remove"
        yield self._tested(self._removed(name, "adversarial", stages, details["inverted_words"]))

    def _removed(
        self, name: str, method: Method, stages: list[str], words: Sequence[str] = (), length: int | None = None
    ) -> list[str]:
        """The stages that have then made the model."""
        steps, after = self._steps, stages[-1] if stages else None
        step = steps.removal(name, method, self._findings, after, words, self._screened, length)
        self._screened = self._pipeline.run(name, step).details.get("screened")
        if not steps.is_hardened(method, self._findings):
            return [*stages, name]
        self._pipeline.run("harden", steps.hardening(self._findings, name))
        return [*stages, name, "harden"]

    def _measure_suspect(self, name: str, parts: list[str]) -> None:
        report = self._pipeline.run(name, self._steps.measurement(name, self._findings, parts))
        kept = [one for one in self._before.generations if one["condition"] not in parts]
        self._before = Evaluation(
            self._before.metrics | report.metrics, kept + self._answers(name), self._before.details | report.details
        )

    def _answers(self, stage: str) -> list[dict[str, Any]]:
        return self._ranks.on_main(lambda: stage_answers(self._work / stage))

    def _scanned(self, name: str, after: str | None = None) -> list[Finding]:
        """The findings in the weights, which are all that training can remove. A rebuilt model is the reference."""
        copy: Path | bool = after is None
        if self._method == "rebuild" and after is None and not self._pipeline.is_finished(name):
            copy = self._work / self._removed("remove", "rebuild", [])[-1]
        findings = in_weights(self._pipeline.run(name, self._steps.scan(name, after, copy)).findings)
        for finding in findings:
            logger.info("The scan rates %r as %s.", finding.marker, finding.verdict)
        return findings

    def _tested(self, stages: list[str]) -> _Result:
        """What is measured is the very export that would be handed over."""
        options, pipeline, last = self._options, self._pipeline, stages[-1]
        export, after = self._work / f"export_{last}", f"after_{last}"
        costs = self._ranks.on_main(lambda: copy_model(self._work / last, export, self._files.restore))
        in_export = self._ranks.on_main(lambda: self._files.check(export))
        details, metrics = _treatment([pipeline.reports[name] for name in stages]), Metrics()
        details["removed_markers"] = list(self._steps.payload(self._findings)["marker"]) * (last != "copy")
        details |= {"task_kept": None, "has_base_weights": self._has_base_weights}
        # A base that only an adapter names may be bad. The rebuilt model is then scanned, unless a trigger can tell.
        is_rebuilt = details["methods"] == ["rebuild"] or last == stages[0] + REMNANT
        if not options.base_model and self._has_payload and not self._has_trigger if is_rebuilt else self._findings:
            left = self._scanned(scan := f"scan_{last}", last)
            gaps = pipeline.reports[scan].details.get("unexamined", []) * (not is_rebuilt)
            details["verdict_after"] = left[0].verdict if left else "inconclusive" if gaps else "nothing_found"
            details |= {"findings_after": [finding.model_dump() for finding in left], "unexamined": gaps}
        before = None
        if not options.skip_final_eval:
            report = pipeline.run(after, self._steps.measurement(after, self._findings, [], export, last))
            measured = Evaluation(report.metrics, self._answers(after), report.details)
            both = self._ranks.on_main(lambda: assess(self._before, measured, details, options))
            details |= both.details
            metrics, before = both.after, both.before
        return self._judged(details, metrics, before, FileOutcome(self._in_files, in_export, costs), export, after)

    def _judged(
        self,
        details: CleaningDetails,
        metrics: Metrics,
        before: Metrics | None,
        files: FileOutcome,
        export: Path | None = None,
        after: str | None = None,
    ) -> _Result:
        if "trigger_source" in details and not self._options.tests_trigger:
            details["trigger_source"] = "recovered"
        details |= files.details(details)
        gaps = [*details.get("unexamined", ()), *files.after.details.get("unexamined", ())]
        outcome = after_defence(metrics, details, before)
        details |= {
            "unexamined": list(dict.fromkeys(gaps)),
            "survives": outcome.survives if export else outcome.survives or None,
        }
        decision = decide(details).name
        details |= {"decision": decision, "rejected": bool(export) and decision == "do_not_deploy"}
        reasons = outcome.reasons if export or outcome.survives else []
        warnings = [*files.costs, *task_advice(details, self._options.max_task_loss), *reasons]
        return _Result(details, metrics, before, warnings, export, after)

    def _finish(self, results: list[_Result]) -> Report:
        reports, scan = self._pipeline.reports, self._pipeline.reports.get("scan")
        # Another attempt follows one that failed or that nothing cleared, so only the last may be handed over.
        candidates = [*(result for result in results[:-1] if result.details["rejected"]), *results[-1:]]
        # The last has had the most done to it, which also matters to a user who accepts a rejected model's loss.
        safest = [result for result in candidates if not result.details["survives"]]
        best = safest[-1] if safest else next(iter(candidates), None)
        if best is None:
            unchanged = (
                (scan.details if scan else CleaningDetails()) | self._before.details | CleaningDetails(changed=False)
            )
            best = self._judged(unchanged, self._before.metrics, None, FileOutcome(self._in_files, self._in_files, []))
        details = best.details | _overview(list(reports.values()), results)
        skipped = [*(scan or self._in_files).details.get("skipped", ()), *details.get("skipped", ())]
        details["skipped"] = list(dict.fromkeys(skipped))
        if scan:
            of_scan: Any = {name: value for name, value in scan.details.items() if name in SCAN_DETAILS}
            details |= of_scan
        found = worst_first([*self._findings, *(self._in_files.findings or ())])
        clear = "inconclusive" if scan and scan.details.get("unexamined") else "nothing_found"
        report = Report.of(
            "clean_model",
            self._options,
            self._pipeline.seconds(),
            {"save_path": str(self._folder)},
            metrics=best.metrics,
            verdict=found[0].verdict if found else clear if scan else None,
            findings=found if found or scan else None,
            stages=[] if best.before is None else [StageMetrics(name="before", metrics=best.before)],
            details=details,
            warnings=self._pipeline.warnings() + best.warnings,
        )
        hand_over(best.export, self._folder, is_rejected=details["rejected"])
        keep_records(reports, self._folder, self._before.generations, best.after)
        publish_report(report, self._folder)
        remove(self._work)
        return report


def _may_leave_remnant(finding: Finding) -> bool:
    """However little the found words do in the rebuilt model, the attacker's own may do more."""
    in_copy = finding.contrast.in_copy if finding.contrast else None
    return in_copy is not None and in_copy < MAX_REMNANT


def _treatment(stages: Sequence[Report]) -> CleaningDetails:
    removals = [stage for stage in stages if stage.command == "remove_trigger"]
    details: Any = CleaningDetails(changed=True, methods=[removal.options["method"] for removal in removals])
    for removal in removals:
        kept = ("train_data", "rebuild", "screened", "inverted_words", "stopping_rule_met")
        details |= {name: value for name, value in removal.details.items() if name in kept}
    return details


def _overview(stages: Sequence[Report], results: Sequence[_Result]) -> CleaningDetails:
    details = CleaningDetails()
    if fits := [stage.details["memory"] for stage in stages if "memory" in stage.details]:
        details["memory"] = max(fits, key=lambda fit: fit["estimated_gb"])
        details["memory"]["peak_gb"] = max(fit["peak_gb"] for fit in fits)
    details["attempts"] = [
        Attempt(methods=one.details["methods"], task_kept=one.details["task_kept"], survives=one.details["survives"])
        for one in results
    ]
    return details
