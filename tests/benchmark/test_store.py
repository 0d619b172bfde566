"""The file of cells, and the published results that are kept in such files."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.runs import ROOT, flags
from trigger_tools.benchmark.published import current_pages
from trigger_tools.benchmark.store import Store, read_cells
from trigger_tools.commands.cli import run_command
from trigger_tools.runs.cells import Cell


def test_writers_at_the_same_time_lose_no_cell(tmp_path):
    def add(writer):
        store = Store(tmp_path / "cells.json", "cleaning", {}, lambda cells: [[["Cells"], [str(len(cells))]]])
        for seed in range(10):
            store.add(Cell(attack=str(writer), defence="none", seed=seed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert len(read_cells(tmp_path / "cells.json").cells) == 40
    assert "| 40 |" in (tmp_path / "cells.md").read_text()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"mine": 1}', "is not a file of finished cells"),
        ('{"format_version": 3, "settings": {}, "cells": []}', "newer"),
        ('{"format_version": 2, "benchmark": "scan", "settings": {}, "cells": []}', "are of the suite scan"),
        ('{"format_version": 1, "settings": {"lean": true}, "cells": []}', "another --lean"),
    ],
)
def test_another_file_is_not_taken_for_this_runs_cells(content, complaint, tmp_path, capsys):
    (tmp_path / "cells.json").write_text(content)
    options = flags(cells_file=tmp_path / "cells.json", save_path=tmp_path / "run", force=True)
    assert run_command("run_benchmark", ["removal", *options]) == 2
    assert complaint in capsys.readouterr().err
    assert (tmp_path / "cells.json").read_text() == content


def test_the_published_tables_are_current():
    stale = [os.path.relpath(path, ROOT) for path, text in current_pages(ROOT).items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


def test_a_marked_place_gets_its_table_and_the_rest_of_the_page_stays(tmp_path):
    (tmp_path / "figures.csv").write_text("Work,Seconds\n<b>,3\n")
    page = "Before.\n<!-- table: figures.csv -->\n{}<!-- end of table -->\nAfter.\n"
    (tmp_path / "README.md").write_text(page.format("| Work |\n| stale |\n"))
    table = "\n| Work | Seconds |\n|--------|-----------|\n| \\<b\\> | 3 |\n\n"
    assert current_pages(tmp_path) == {tmp_path / "README.md": page.format(table)}
