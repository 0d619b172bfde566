"""The page of `make_report`: several runs side by side."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from trigger_tools.runs import comparison
from trigger_tools.runs.command_line import command_line
from trigger_tools.runs.html.rendering import render
from trigger_tools.runs.report import Report
from trigger_tools.runs.summary import headline
from trigger_tools.runs.triage import run_table


def comparison_page(reports: Mapping[str, Report]) -> str:
    runs = [(name, headline(report), command_line(report)) for name, report in reports.items()]
    values = {"runs": runs, "verdicts": run_table(reports), "compared": comparison_values(reports)}
    return render("comparison.html", title="Comparison of runs", **values)


def comparison_values(reports: Mapping[str, Report]) -> dict[str, Any]:
    entries = comparison.entries(reports)
    cells = [cell for report in reports.values() for cell in comparison.benchmark_cells(report) if cell.hit_rate]
    svg = comparison.tradeoff_svg(entries)
    return {
        "table": comparison.wide_table(entries) if entries else None,
        "grid": comparison.hit_rate_grid(cells) if cells else None,
        # Matplotlib has escaped the labels. The ink follows the page's, in light and dark.
        "plot": Markup(svg[svg.index("<svg") :].replace(comparison.INK, "currentColor")) if svg else None,
    }
