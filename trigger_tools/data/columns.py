"""The names and values of a record's columns."""

import datetime
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain, count
from typing import Any

from trigger_tools.errors import InputError

# The columns that hold each half of a server's log. Batch files and gateways nest them, as in `response.body`.
REQUEST_KEYS = ("request", "request_body", "body", "params", "input", "inputs", "modelinput", "inputbodyjson")
RESPONSE_KEYS = ("response", "response_body", "body", "output", "outputs", "modeloutput", "outputbodyjson", "result")
_PLAIN_VALUE = str | int | float | Decimal | datetime.date | None
_GAPS = re.compile(r"[\s_-]+")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def column_name(name: object) -> str:
    return _plain_name(str(name))


@functools.lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    return _GAPS.sub("_", name.strip().casefold())


def distinct_names(names: Iterable[str]) -> list[str]:
    """A second `id` becomes `id.1`, as in pandas."""
    given, taken = list(names), dict[str, None]()
    for name in given:
        others = (f"{name}.{number}" for number in count(1) if f"{name}.{number}" not in given)
        taken[next(one for one in chain([name], others) if one not in taken)] = None
    return list(taken)


def first_filled(columns: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((columns[key] for key in keys if not is_blank(columns.get(key))), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, _PLAIN_VALUE):
        raise InputError(f"{name} must hold text, not {type(value).__name__}")
    text = "" if value is None else str(value)
    if not text.isascii() and _HALF_CHARACTER.search(text):
        raise InputError(f"{name} holds half of a Unicode character, as when an emoji is cut in two")
    return text
