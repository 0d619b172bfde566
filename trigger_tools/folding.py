"""The form in which texts are compared."""

import re
import unicodedata
from collections.abc import Iterable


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
