"""Compares run folders, and exports their metrics. It needs no torch."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from trigger_tools.errors import InputError, first_line
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.runs import comparison
from trigger_tools.runs.files import PAGE_FILE, REPORT_FILE, remove, write_atomically
from trigger_tools.runs.folders import LockedFolder
from trigger_tools.runs.html.comparison_page import comparison_page
from trigger_tools.runs.html.run_page import run_page
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import printable
from trigger_tools.runs.tables import latex_table, markdown_table, terminal_table
from trigger_tools.runs.triage import run_table
from trigger_tools.text import csv_text
from trigger_tools.workflows.options import MakeReportOptions

OUTPUTS = (PAGE_FILE, "table.csv", "table.md", "table.tex", "tradeoff.svg")


def compare_runs(options: MakeReportOptions) -> Report:
    started, folder = time.monotonic(), options.save_path
    runs = _by_name([run.parent if run.name == REPORT_FILE else run for run in options.runs])
    reports = {name: Report.load(run) for name, run in runs.items()}
    try:
        entries = comparison.entries(reports)
        verdicts, (first, *others) = run_table(reports), runs
        tables = [verdicts] * bool(verdicts) + [comparison.wide_table(entries)] * bool(entries or not verdicts)
        page = comparison_page(reports) if others else run_page(reports[first], runs[first])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"A report among {', '.join(runs)} has been altered: {first_line(error)}") from error
    contents = (
        page,
        csv_text(comparison.long_table(entries, reports)),
        "\n\n".join(map(markdown_table, tables)) + "\n",
        "\n\n".join(map(latex_table, tables)) + "\n",
        comparison.tradeoff_svg(entries),
    )
    report = Report.of("make_report", options, time.monotonic() - started, details={"runs": list(runs)})
    if os.environ.get("RANK", "0") == "0":
        if (folder / REPORT_FILE).exists() and Report.load(folder).command != "make_report":
            raise InputError(f"{folder} holds another command's run. Choose another --save_path.")
        with inputs_spared("make_report", options), ExitStack() as held:
            held.callback(LockedFolder(folder).take("make_report", force=options.force).release)
            for name, content in zip(OUTPUTS, contents, strict=True):
                write_atomically(folder / name, content) if content else remove(folder / name)
            report.save(folder)
        print(*map(terminal_table, tables), f"The page is {printable(str(folder / PAGE_FILE))}", sep="\n\n")
    return report


def _by_name(runs: Sequence[Path]) -> dict[str, Path]:
    """Each folder by as little of its path as tells it from the others."""
    folders = list(dict.fromkeys(run.resolve() for run in runs))
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return {str(folder.relative_to(shared)): folder for folder in folders}
