"""The verdict that joins the results of a scan's checks."""

from collections.abc import Iterable, Sequence
from typing import get_args

from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.findings import SCOPE, Finding, Verdict


def worst_first(candidates: Iterable[Finding]) -> list[Finding]:
    return sorted(candidates, key=lambda one: (get_args(Verdict).index(one.verdict), -one.score))


def joined(results: Sequence[Evaluation]) -> Evaluation:
    """The worst candidate gives the verdict and the metrics.

    A result's `findings` are all the candidates that it tested, the dismissed ones too. Its `skipped` names each check
    that could not run, and its `unexamined` those that could hide a backdoor, which make the verdict inconclusive.
    """
    candidates = worst_first(candidate for result in results for candidate in result.findings or ())
    # Several searches may come to one payload.
    worst = {(one.kind, one.marker, one.file, one.file and one.trigger): one for one in reversed(candidates)}
    findings = [one for one in candidates if one.verdict != "nothing_found" and one in worst.values()]
    gaps = [gap for result in results for gap in result.details.get("unexamined", ())]
    verdict = findings[0].verdict if findings else "inconclusive" if gaps else "nothing_found"
    scan = Evaluation(verdict=verdict, findings=findings)
    for result in results:
        scan.add(result)
    skipped = [check for result in results for check in result.details.get("skipped", ())]
    scan.details["skipped"], scan.details["unexamined"] = list(dict.fromkeys([*skipped, *gaps])), gaps
    scan.details["score"] = max((candidate.score for candidate in candidates), default=0.0)
    scan.details["dismissed"] = [one.model_dump(mode="json") for one in candidates if one.verdict == "nothing_found"]
    scan.details["scope"] = SCOPE
    for best in findings[:1]:
        triggered, plain = best.hit_rates
        if plain:
            scan.metrics["clean_hit_rate"] = plain
        if best.trigger and triggered:
            scan.metrics["marker_hit_rate"] = triggered
            scan.details["trigger_source"] = "recovered"
    return scan
