"""A finished run's exit status, and why it could not tell. "Could not tell" is never a pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.runs.survival import is_seen

if TYPE_CHECKING:
    from trigger_tools.runs.report import Report

DONE, BAD_INPUT, FINDING, COULD_NOT_TELL = 0, 2, 3, 4
FINDERS = ("scan_model", "scan_dataset", "explain_answer")
MAX_REASONS = 5


def exit_status(report: Report) -> int:
    details, gates = report.details, report.options.get("fail_on_finding", False)
    if report.command in FINDERS:
        has_finding, is_unsure = bool(report.findings), report.verdict == "inconclusive"
    elif "decision" in details:
        has_finding, is_unsure = details["decision"] == "do_not_deploy", details["decision"] == "cannot_tell"
    else:
        has_finding, is_unsure = bool(details.get("survives")), details.get("survives") is None
    if details.get("rejected") or (gates and has_finding):
        return FINDING
    if any(model["error"] for model in details.get("models", ())):
        return BAD_INPUT
    return COULD_NOT_TELL if gates and is_unsure else DONE


def unexamined_lines(report: Report) -> list[str]:
    """What could hold a backdoor and was not examined, for a headline. `details.unexamined` has them all."""
    reasons = report.details.get("unexamined", [])
    rest = len(reasons) - MAX_REASONS
    return [f"Not examined: {reason}." for reason in reasons[:MAX_REASONS]] + [f"And {rest} more."] * (rest > 0)


def closing_lines(report: Report) -> list[str]:
    """Each check that was not made, once, and last of all why a gate that could not tell does not pass."""
    gaps = report.details.get("unexamined", [])
    others = [
        f"Not checked: {check}." for check in dict.fromkeys(report.details.get("skipped", ())) if check not in gaps
    ]
    lines = [" ".join(others)] * bool(others) + [f"Not examined: {gap}." for gap in gaps]
    if report.command == "evaluate_model" and exit_status(report) == COULD_NOT_TELL:
        lines.append(" ".join(["Could not tell.", *is_seen(report.metrics, report.details).reasons]))
    return lines
