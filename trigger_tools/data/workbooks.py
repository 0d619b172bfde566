"""Reads the sheets of an .xlsx workbook, a row at a time."""

import datetime
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from trigger_tools.data.table_records import (
    HEADER_SEARCH_LINES,
    Cells,
    IsKnown,
    TableRecords,
    header_place,
    named_cells,
)
from trigger_tools.data.text import broken, opened


class Workbook:
    """openpyxl gives a cell's value or its formula, so the file is opened once for each."""

    def __init__(self, file: str, stream: Any, is_known: IsKnown) -> None:
        import openpyxl  # Other files do without it.

        self._file, self._is_known = file, is_known
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            self._books = [openpyxl.load_workbook(stream, read_only=True, data_only=only) for only in (True, False)]

    def tables(self) -> list[str]:
        """The names of the visible sheets that have a known header. If none has, the first, which will say so."""
        shown = [sheet for sheet in self._books[0].worksheets if sheet.sheet_state == "visible"]
        tops = {sheet.title: islice(_rows(sheet), HEADER_SEARCH_LINES) for sheet in shown}
        names = [name for name, top in tops.items() if any(self._is_known(_text(c.value)) for row in top for c in row)]
        return names or list(tops)[:1]

    def filled_sheets(self) -> list[str]:
        """Hidden ones too."""
        sheets = self._books[0].worksheets
        return [sheet.title for sheet in sheets if any(cell.value is not None for row in _rows(sheet) for cell in row)]

    def records(self, sheet: str) -> TableRecords:
        rows = self._cells(sheet)
        top = list(islice(rows, HEADER_SEARCH_LINES))
        if any("".join(cells).strip() for _, cells in top):
            above = header_place(self._file, [cells for _, cells in top], self._is_known)
            # A sheet leaves out a row's empty last cells, and may have notes to the right of its header.
            width = max(len(cells) for _, cells in top)
            padded = ((line, cells + [""] * (width - len(cells))) for line, cells in chain(top[above:], rows))
            yield from named_cells(self._file, padded, self._is_known)

    def _cells(self, sheet: str) -> Cells:
        for line, (values, formulas) in enumerate(zip(*(_rows(book[sheet]) for book in self._books), strict=True), 1):
            for cell, formula in zip(values, formulas, strict=True):
                if formula.data_type == "f" and cell.data_type == "n" and cell.value is None:
                    fault = f"{formula.coordinate} is a formula that was never computed"
                    raise broken(self._file, line, f"{fault}; save the file from a spreadsheet program, or as CSV")
            yield line, [_text(cell.value) for cell in values]


@contextmanager
def open_workbook(file: str, is_known: IsKnown) -> Iterator[Workbook]:
    with opened(file) as stream:
        yield Workbook(file, stream, is_known)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs declare a smaller sheet than they write.
    return iter(sheet.iter_rows())


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool | float):
        return str(value).lower() if isinstance(value, bool) else f"{value:.15g}"
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")
