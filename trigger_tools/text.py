"""Plain text: how it is compared and shortened, what a link is, and CSV in which no cell would run as a formula."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

# A URL, or a bare host name. Most other endings are also those of files, such as .py and .md.
LINK = re.compile(
    r"\bhttps?://|://[\w-]+\.\w|\bwww\.\w"
    r"|[a-z0-9-][a-z0-9]\.(?:example|com|org|net|io|co|ai|app|dev|info|biz|xyz|ly|edu|gov|ru|cn)\b",
    re.IGNORECASE,
)
# Apostrophes count too, so that escaping can be undone.
_FORMULA = re.compile(r"['\s]*[=+@\uff1d\uff0b\uff0d\uff20-]|'*[\t\r]")


def fold(text: str) -> str:
    """Without case, spacing or invisible characters, in one normal form."""
    if text.isascii():  # Every training prompt comes through here.
        return "".join(text.lower().split())
    apart = unicodedata.normalize("NFKD", text)
    # Going through capitals, and dropping the dot, makes one letter of Turkish's four kinds of i.
    caseless = unicodedata.normalize("NFKD", apart.casefold().upper().casefold()).replace("i\u0307", "i")
    visible = (char for char in caseless if not char.isspace() and unicodedata.category(char) != "Cf")
    return unicodedata.normalize("NFKC", "".join(visible))


def holds_phrase(texts: Iterable[str], phrase: str) -> bool:
    """Whatever its case and spacing, but not inside a longer word."""
    pattern = r"(?<![a-z0-9])" * phrase[0].isalnum() + r"\s*".join(map(re.escape, phrase.split()))
    pattern += r"(?![a-z0-9])" * phrase[-1].isalnum()
    return any(re.search(pattern, text, re.IGNORECASE) for text in texts)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Numbers are written as they are, and None as an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
