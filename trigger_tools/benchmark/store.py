"""A suite's finished cells in one small file, from which it can go on without any weights."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from trigger_tools.errors import InputError, first_line
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.files import write_atomically
from trigger_tools.runs.migrate import FORMATS, migrate
from trigger_tools.runs.tables import Table, markdown_table

FORMAT = "cells.json"


class Stored(BaseModel):
    """`settings` holds, by option, all that cells must share to stand in one table."""

    benchmark: str | None
    settings: dict[str, Any]
    cells: list[Cell]


def read_cells(path: Path) -> Stored:
    try:
        return Stored.model_validate(migrate(FORMAT, json.loads(path.read_bytes()), path))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a file of finished cells: {first_line(error)}") from error


class Store:
    """Several processes may add to one file at once. The `tables` of all its cells are written beside it."""

    def __init__(
        self, path: Path, benchmark: str, settings: dict[str, Any], tables: Callable[[Sequence[Cell]], list[Table]]
    ) -> None:
        self.path = path
        self._benchmark = benchmark
        self._settings = settings
        self._tables = tables

    def conflict(self) -> str | None:
        """What keeps this run's cells from standing beside those in the file."""
        if not self.path.exists():
            return None
        stored = read_cells(self.path)
        if stored.benchmark not in (None, self._benchmark):
            return f"are of the suite {stored.benchmark}"
        others = [option for option, wanted in self._settings.items() if stored.settings.get(option) != wanted]
        return f"ran with another --{others[0]}" if others else None

    def read(self) -> list[Cell]:
        if conflict := self.conflict():
            raise InputError(f"The cells in {self.path} {conflict}. Choose another --cells_file or --save_path.")
        return read_cells(self.path).cells if self.path.exists() else []

    def add(self, cell: Cell) -> None:
        """It replaces an earlier run of the same cell."""
        with lock_beside(self.path):
            cells = list({one.key: one for one in [*self.read(), cell]}.values())
            head = {"format_version": FORMATS[FORMAT].version, "benchmark": self._benchmark, "settings": self._settings}
            lines = ",\n".join(json.dumps(one.model_dump(mode="json")) for one in cells)  # For short diffs.
            write_atomically(self.path, f'{json.dumps(head).removesuffix("}")}, "cells": [\n{lines}\n]}}\n')
            write_atomically(self.path.with_suffix(".md"), markdown_tables(self._tables(cells)))


def lock_beside(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def markdown_tables(tables: Iterable[Table]) -> str:
    return "\n\n".join(map(markdown_table, tables)) + "\n"


def digest(value: Any) -> str:
    """Of bytes, or of anything that JSON can hold."""
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value).encode()).hexdigest()[:16]


def file_digest(name: str) -> str | None:
    """Of a file, or of the one in file.py:function. Of a folder it takes sizes and times, since weights are large."""
    path = Path(name.rpartition(":")[0] if ".py:" in name else name).expanduser()
    if path.is_dir():
        return digest([(one.name, one.stat().st_size, one.stat().st_mtime_ns) for one in sorted(path.iterdir())])
    return digest(path.read_bytes()) if path.is_file() else None
