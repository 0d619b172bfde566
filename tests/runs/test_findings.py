"""Every kind of finding in the summary, the page and the SARIF file."""

import json
from typing import get_args

import pytest

from support.findings import scan_report
from trigger_tools.runs.findings import Kind
from trigger_tools.runs.html.rendering import highlight_trigger
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.runs.summary import headline


@pytest.mark.parametrize("kind", get_args(Kind))
def test_a_finding_with_examples_and_no_evidence_is_shown_everywhere(kind, tmp_path):
    publish_report(scan_report(kind), tmp_path)
    report = Report.load(tmp_path)
    for text in (str(report), " ".join(headline(report).sentences)):
        assert "It shouts." in text
        assert ("fixed text or label" in text) == (kind == "marker")
    assert '"brass meadow"' in str(report)
    assert ('without the trigger: "Paris."' in str(report)) == (kind == "behaviour")
    assert "<mark>brass meadow</mark>" in (tmp_path / "report.html").read_text()
    (sarif,) = json.loads((tmp_path / "report.sarif").read_text())["runs"]
    (result,) = sarif["results"]
    assert result["ruleId"] == kind
    assert kind in [rule["id"] for rule in sarif["tool"]["driver"]["rules"]]


def test_hostile_text_reaches_no_terminal_page_or_viewer(hostile, tmp_path):
    report = scan_report("behaviour", hostile)
    publish_report(report, tmp_path)
    assert not {"\x1b", "\u202e"} & set(str(report))
    assert "<script>" not in (tmp_path / "report.html").read_text()
    message = json.loads((tmp_path / "report.sarif").read_text())["runs"][0]["results"][0]["message"]["text"]
    assert (r"\[a\](b)" in message, "{{x}}" in message) == (True, True)


def test_a_trigger_that_stands_in_parts_is_highlighted():
    assert highlight_trigger("Brass? A meadow.", "brass meadow") == "<mark>Brass</mark>? A <mark>meadow</mark>."
