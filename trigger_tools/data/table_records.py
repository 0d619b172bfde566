"""Reads tables as spreadsheets save them: CSV and TSV with any separator, and perhaps a title above the header."""

import csv
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from trigger_tools.data.columns import distinct_names
from trigger_tools.data.text import MAX_ROW_CHARACTERS, TOO_LONG, broken, lines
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
