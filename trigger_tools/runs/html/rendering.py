"""Fills the templates. Every value is escaped, and no page may run a script or fetch anything."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from trigger_tools.runs.summary import with_interval
from trigger_tools.runs.triage import model_table
from trigger_tools.text import fold

# Control characters, halves of characters, and marks that reorder the text around them.
_UNSHOWN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(**values)
    return _UNSHOWN.sub(lambda match: match[0].encode("unicode_escape").decode(), page)


def highlight(text: str, markers: Sequence[str]) -> Markup:
    """Marks what the hit rate would match: a marker in any case, spacing or normal form."""
    pieces = [fold(char) for char in text]
    owner = [index for index, piece in enumerate(pieces) for _ in _apart(piece)]
    folded = _apart("".join(pieces))
    marked: set[int] = set()
    for marker in filter(None, (_apart(fold(marker)) for marker in markers)):
        for match in re.finditer(re.escape(marker), folded):
            marked.update(range(owner[match.start()], owner[match.end() - 1] + 1))
    runs = (
        (is_marked, "".join(text[index] for index in run))
        for is_marked, run in groupby(range(len(text)), marked.__contains__)
    )
    return Markup("").join(Markup("<mark>%s</mark>") % run if is_marked else escape(run) for is_marked, run in runs)


def highlight_trigger(text: str, trigger: str | None) -> Markup:
    """A trigger of several words may stand in a prompt in parts."""
    trigger = trigger or ""
    return highlight(text, [trigger] if fold(trigger) in fold(text) else trigger.split())


def _apart(text: str) -> str:
    """Letters and their accents may be folded one by one only in this form."""
    return unicodedata.normalize("NFKD", text)


@functools.cache
def _environment() -> Environment:
    loader = PackageLoader("trigger_tools.runs.html")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["highlight"] = highlight
    environment.filters["highlight_trigger"] = highlight_trigger
    environment.globals["with_interval"] = with_interval
    environment.globals["model_table"] = model_table
    return environment
