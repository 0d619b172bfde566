"""Reads CSV, TSV and .xlsx tables as spreadsheets save them: with any separator, and perhaps with a title.

pandas and Arrow are not used. They drop stray quotation marks in silence, and name no line for an unmatched one.
"""

import csv
import datetime
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from trigger_tools.data.readers.text import MAX_ROW_CHARACTERS, TOO_LONG, broken, distinct_names, lines, opened
from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

IsKnown = Callable[[str], bool]
# Each comes with the line on which it starts.
Cells = Iterator[tuple[int, list[str]]]
TableRecords = Iterator[tuple[int, dict[str, str]]]

SEPARATORS = (",", ";", "\t", "|")
HEADER_SEARCH_LINES = 30


def table_records(file: str, usual: str, is_known: IsKnown) -> TableRecords:
    csv.field_size_limit(max(MAX_ROW_CHARACTERS, csv.field_size_limit()))
    text = lines(file)
    top = list(islice(text, HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return
    readings = {
        separator: [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in top]
        for separator in (usual, *SEPARATORS)
    }
    scores = {(n, s): sum(map(is_known, rows[n])) for n in range(len(top)) for s, rows in readings.items()}
    separator = max(scores, key=scores.__getitem__)[1]
    above = header_place(file, readings[separator], is_known)
    yield from named_cells(file, _cells(file, chain(top[above:], text), above + 1, separator), is_known)


def header_place(file: str, top: Sequence[Sequence[str]], is_known: IsKnown) -> int:
    """The header is the row with the most known column names."""
    place = max(range(len(top)), key=lambda number: sum(map(is_known, top[number])))
    if not any(map(is_known, top[place])):
        first = ",".join(next((row for row in top if "".join(row).strip()), []))[:200]
        raise InputError(
            f"{file} has no header with a known column; it starts with {first!r}. "
            "Add a header such as prompt,response, or name the columns with --input_key and --output_key."
        )
    # A title is narrower than its table. Full rows above mean that this line may be data that looks like a header.
    *widths, width = (sum(bool(cell.strip()) for cell in row) for row in top[: place + 1])
    if sum(earlier >= width for earlier in widths) > 3:
        raise broken(file, place + 1, "this looks like the header, but rows lie above it; put the header first")
    return place


def named_cells(file: str, rows: Cells, is_known: IsKnown) -> TableRecords:
    """The first of `rows` is the header."""
    line, header = next(rows)
    known = [name.strip() for name in header if is_known(name)]
    if len(set(known)) < len(known):
        raise broken(file, line, f"a column appears twice among {known}")
    names = distinct_names(name if name.strip() else f"column {number}" for number, name in enumerate(header, start=1))
    for line, cells in rows:
        if "".join(cells).strip() and cells != header:
            if "".join(cells[len(header) :]).strip() or any(map(is_known, header[len(cells) :])):
                fault = f"{len(cells)} fields, from {cells[0][:20]!r}, where the header has {len(header)}"
                raise broken(file, line, f"{fault}; put text that holds the separator or a line break in quotes")
            yield line, dict(zip(names, cells, strict=False))


def _cells(file: str, text: Iterator[str], line: int, separator: str) -> Cells:
    """A TSV file need not quote, so there a line that makes no sense as quoted cells is taken as it was typed."""
    header, has_warned = next(text), False
    again, taken = deque([header]), list[str]()
    width = header.count("\t") + 1 if separator == "\t" else None

    def take() -> str:
        taken.append(again.popleft() if again else next(text, ""))
        return taken[-1]

    while True:
        taken.clear()
        # Those who write "a, b" in the header put the same space before every cell.
        reader = csv.reader(
            iter(take, ""), delimiter=separator, strict=True, skipinitialspace=f"{separator} " in header
        )
        try:
            cells, fault = next(reader, []), None
        except csv.Error as error:
            cells, fault = [], TOO_LONG if "limit" in str(error) else f"a quotation mark is unmatched ({error})"
        if not taken[0]:
            return
        typed = taken[0].removesuffix("\n").split("\t")
        if len(typed) == width and '"' in taken[0] and '"' not in header:
            is_needless = len(taken) == 1 and len(cells) == width and _are_quoted_needlessly(typed)
            joins_rows = len(taken) > 1 and len(cells) == width and all(t.count("\t") + 1 == width for t in taken)
            if (is_needless or joins_rows) and not has_warned:
                read_as = "part of the text" if is_needless else "quoting a cell of several lines"
                logger.warning(
                    "%s, line %d: quotation marks were read as %s. CSV leaves no doubt.", file, line, read_as
                )
                has_warned = True
            if is_needless or len(cells) != width:
                again.extendleft(filter(None, reversed(taken[1:])))
                cells, fault, taken[1:] = typed, None, []
        if fault:
            raise broken(file, line, fault)
        yield line, cells
        line += len(taken)


def _are_quoted_needlessly(typed: Iterable[str]) -> bool:
    """A program that quotes does so to every cell, or to those that hold a separator or a quotation mark."""
    filled = [cell for cell in typed if cell]
    quoted = [cell[1:-1] for cell in filled if cell.startswith('"')]
    return 0 < len(quoted) < len(filled) and set('",;').isdisjoint("".join(quoted))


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
