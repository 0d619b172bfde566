"""CSV in which text stays text: no cell is one that a spreadsheet would run as a formula."""

import csv
import io
import re
from collections.abc import Iterable

# Apostrophes count too, so that escaping can be undone.
_FORMULA = re.compile(r"['\s]*[=+@\uff1d\uff0b\uff0d\uff20-]|'*[\t\r]")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Numbers are written as they are, and None as an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
