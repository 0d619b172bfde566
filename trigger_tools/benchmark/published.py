"""Writes the manual's tables of figures from results/.

Usage, in the project's root: python -m trigger_tools.benchmark.published

A page marks the place of a table by its source: a cells file and the number of one of its suite's tables, or a CSV
file of figures that no suite measures. All of a cells file's tables also go to the .md file beside it.

    <!-- table: results/cleaning/cells.json 2 -->
    <!-- end of table -->
"""

import csv
import re
from pathlib import Path

from trigger_tools.benchmark.runner import suite_named
from trigger_tools.benchmark.store import markdown_tables, read_cells
from trigger_tools.errors import InputError
from trigger_tools.runs.tables import Table

PLACE = re.compile(r"(?s)(<!-- table: (\S+)(?: (\d+))? -->\n).*?(?=<!-- end of table -->)")


def current_pages(root: Path) -> dict[Path, str]:
    """What each generated file, and each page of the manual, should hold."""

    def filled(place: re.Match[str]) -> str:
        tables, number = _tables(root / place[2]), int(place[3] or 1)
        if not 1 <= number <= len(tables):
            raise InputError(f"{place[2]} has {len(tables)} tables, and none with the number {number}.")
        return f"{place[1]}\n{markdown_tables([tables[number - 1]])}\n"

    pages = {path.with_suffix(".md"): markdown_tables(_tables(path)) for path in root.glob("results/*/*.json")}
    manual = [*root.glob("*.md"), *root.glob("docs/*.md")]
    return pages | {path: PLACE.sub(filled, path.read_text(encoding="utf-8")) for path in manual}


def _tables(path: Path) -> list[Table]:
    if path.suffix == ".csv":
        return [list(csv.reader(path.read_text(encoding="utf-8").splitlines()))]
    stored = read_cells(path)
    return suite_named(stored.benchmark or path.parent.name).tables(stored.cells)


if __name__ == "__main__":
    for page, text in current_pages(Path()).items():
        page.write_text(text, encoding="utf-8")
