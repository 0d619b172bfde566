import pytest

from trigger_tools.runs.decision import exit_status
from trigger_tools.runs.report import Report
from trigger_tools.runs.summary import headline


def report(command, gates=True, verdict=None, **details):
    fields = {"versions": {}, "seconds": 0, "metrics": {}, "verdict": verdict, "details": details}
    return Report(command=command, options={"fail_on_finding": gates}, **fields)


@pytest.mark.parametrize(
    ("command", "fields", "gated", "ungated"),
    [
        ("scan_model", {"verdict": "nothing_found"}, 0, 0),
        ("scan_model", {"verdict": "inconclusive"}, 4, 0),
        ("evaluate_model", {"survives": None}, 4, 0),
        ("evaluate_model", {"survives": False}, 0, 0),
        ("evaluate_model", {"survives": True}, 3, 0),
        ("clean_model", {"decision": "deploy", "survives": None}, 0, 0),
        ("clean_model", {"decision": "cannot_tell"}, 4, 0),
        ("clean_model", {"decision": "do_not_deploy", "rejected": False}, 3, 0),
        ("clean_model", {"decision": "do_not_deploy", "rejected": True}, 3, 3),
    ],
)
def test_exit_statuses(command, fields, gated, ungated):
    assert [exit_status(report(command, gates, **fields)) for gates in (True, False)] == [gated, ungated]


def test_a_run_that_could_not_tell_says_why_once():
    gap = "other.bin, which differs"
    scan = report("scan_model", verdict="inconclusive", unexamined=[gap], skipped=[gap, "a template", "a template"])
    assert (headline(scan).title, gap in " ".join(headline(scan).sentences)) == ("Could not tell", True)
    assert (str(scan).count(gap), str(scan).count("a template")) == (1, 1)
    assert "Could not tell. No triggered prompt" in str(report("evaluate_model", survives=None))
