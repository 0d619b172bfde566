"""Reads text files, JSON records and their columns as they were typed.

The typed readers of `datasets` are not used for text, since they turn "2020-01-01" into a date and "007" into 7.
"""

import datetime
import functools
import gzip
import io
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, count
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 10_000_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
UNREADABLE = "the text is not UTF-8, UTF-16 or Windows-1252, or it mixes them; save the file as UTF-8"
SAMPLE_BYTES, MAX_SAMPLES = 1 << 20, 64
_BEYOND_ASCII = bytes(range(0x80, 0x100))
# What other scripts and UTF-8 look like when they are read as Windows-1252.
_GARBLED = re.compile(r"[^\x00-\x7f\xa0\u2010-\u2026]{4}|Ã[\xa0-\xbf]|â€")
_UNDECODED = re.compile("[\udc80-\udcff]")

# The columns that hold each half of a server's log. Batch files and gateways nest them, as in `response.body`.
REQUEST_KEYS = ("request", "request_body", "body", "params", "input", "inputs", "modelinput", "inputbodyjson")
RESPONSE_KEYS = ("response", "response_body", "body", "output", "outputs", "modeloutput", "outputbodyjson", "result")
_PLAIN_VALUE = str | int | float | Decimal | datetime.date | None
_GAPS = re.compile(r"[\s_-]+")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")

PIECE_CHARACTERS = 1 << 16
_BETWEEN_RECORDS = re.compile(r"[\s,]+")


def broken(file: str, line: int, fault: str) -> InputError:
    return InputError(f"{file}, line {line}: {fault}.")


def encoding_of(stream: Any, file: str) -> str:
    """A byte-order mark or zeros show UTF-16 and UTF-32 at once. Any other text is UTF-8 if it can be."""
    if (encoding := json.detect_encoding(stream.peek(4)[:4])) != "utf-8":
        return encoding
    # ASCII says nothing about the encoding, so the sample is the first block that holds anything else.
    blocks = (stream.read(SAMPLE_BYTES) for _ in range(MAX_SAMPLES))
    sample = next((block for block in blocks if not block.isascii()), b"")
    sample = sample.rstrip(_BEYOND_ASCII) if len(sample) == SAMPLE_BYTES else sample  # It may end inside a character.
    # The library's ranking is of no use: it takes short Western text for Urdu or Chinese, and odd UTF-8 for a mess.
    matches = from_bytes(sample, cp_isolation=["utf_8", "cp1252"], threshold=math.inf, preemptive_behaviour=False)
    if [match.encoding for match in matches] != ["cp1252"] or _GARBLED.search(str(matches[0])):
        return "utf-8"  # If it is not, decoding fails at the line that is at fault.
    logger.warning("%s is not UTF-8, so it is read as Windows-1252.", file)
    return "cp1252"


@contextmanager
def opened(file: str) -> Iterator[Any]:
    """The bytes of a path or URL, gzipped or not."""
    import fsspec  # --help imports this module.

    with fsspec.open(file) if "://" in file else Path(file).open("rb") as raw:
        stream = io.BufferedReader(raw)
        yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream


def lines(file: str, piece: int | None = None) -> Iterator[str]:
    """Lines with their ends, which all become line feeds. With `piece`, a longer line comes in pieces of that size."""
    with opened(file) as stream:
        encoding = encoding_of(stream, file)
        stream.seek(0)
        text, number = io.TextIOWrapper(stream, encoding, errors="surrogateescape"), 1
        while line := text.readline(piece or MAX_ROW_CHARACTERS + 1):
            if len(line) > MAX_ROW_CHARACTERS or (not line.isascii() and _UNDECODED.search(line)):
                raise broken(file, number, TOO_LONG if len(line) > MAX_ROW_CHARACTERS else UNREADABLE)
            number += line.endswith("\n")
            yield line.removeprefix("\ufeff")  # Joined files have a byte-order mark at each joint.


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


class Numeral(str):
    """A JSON number, as it was typed."""


def with_numbers(value: Any) -> Any:
    """A record as plain JSON would give it."""
    if isinstance(value, Numeral):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: with_numbers(part) for name, part in value.items()}
    return list(map(with_numbers, value)) if isinstance(value, list) else value


def as_typed_decoder() -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_int=Numeral, parse_float=Numeral, parse_constant=_constant, object_pairs_hook=_without_repeats
    )


def json_records(file: str, limit: int) -> Iterator[tuple[int, Any]]:
    """Each record and the line on which it starts. A list is entered, not decoded whole, so that it streams too."""
    decoder = as_typed_decoder()
    pieces, text, at, line, brackets = lines(file, PIECE_CHARACTERS), "", 0, 1, ""
    while True:
        if at == len(text):
            text, at = _take(pieces, 1), 0
        if not text:
            break
        if between := _BETWEEN_RECORDS.match(text, at):
            end = between.end()
        elif brackets == "[]":
            raise broken(file, line, "there is more after the list; give one object a line, or one list of objects")
        elif "[]".startswith(brackets + text[at]):
            end, brackets = at + 1, brackets + text[at]
        else:
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # The end of what has been read can fall inside a string, a word such as `false`, or an escape.
                ran_out = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if ran_out and len(text) - at > limit:
                    raise broken(file, line, f"the row is longer than the limit of {limit:,} characters") from None
                if not (ran_out and (more := _take(pieces, len(text) - at))):
                    near, why = text[max(at, error.pos - 12) : error.pos + 12].strip(), error.msg.removesuffix(" at")
                    raise broken(file, line, f"not valid JSON near {near!r} ({why})") from None
                text, at = text[at:] + more, 0
                continue
            except RecursionError:
                raise broken(file, line, "the row is nested deeper than Python can read") from None
            except InputError as error:
                raise broken(file, line, str(error)) from None
            yield line, record
        at, line = end, line + text.count("\n", at, end)
    if brackets == "[":
        raise broken(file, line, "the file ends before its list is closed, so it may have been cut short")


def rows_within(record: Any, is_known: Callable[[str], bool]) -> list[Any] | None:
    """The rows of an object that stands for a whole table, as pandas and others write one. None for any other."""
    if not isinstance(record, dict) or not record:
        return None
    values = list(record.values())
    if any(map(is_known, record)):
        if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in values):
            numbers = dict.fromkeys(number for column in values for number in column)
            rows = [{name: column.get(number) for name, column in record.items()} for number in numbers]
            is_counted = list(numbers) == list(map(str, range(len(numbers))))
            return rows if is_counted else [_with({"index": n}, row) for n, row in zip(numbers, rows, strict=True)]
        return None
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        outer = {name: value for name, value in record.items() if name not in ("columns", "data", "index")}
        names, data = distinct_names(map(str, record["columns"])), record["data"]
        rows = [dict(zip(names, row, strict=True)) if isinstance(row, list) else row for row in data]
        own = [{"index": label} for label in record["index"]] if "index" in record else [{}] * len(rows)
        return [_with(outer | label, row) for label, row in zip(own, rows, strict=True)]
    if any(column_name(name) in REQUEST_KEYS and isinstance(record[name], dict) for name in record):  # A log.
        return None
    if all(isinstance(row, dict) and any(map(is_known, row)) for row in values):
        return [_with({"key": key}, row) for key, row in record.items()]
    lists = [name for name, value in record.items() if isinstance(value, list)]
    if len(lists) != 1 or not (rows := record[lists[0]]) or not all(isinstance(row, dict) for row in rows):
        return None
    return [_with({name: value for name, value in record.items() if name != lists[0]}, row) for row in rows]


def _with(outer: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """A row, and then the columns of what held it."""
    return dict(zip(distinct_names([*row, *outer]), [*row.values(), *outer.values()], strict=True))


def _constant(name: str) -> float | Numeral:
    """NaN is how pandas writes a missing value."""
    return math.nan if name == "NaN" else Numeral(name)


def _take(pieces: Iterator[str], characters: int) -> str:
    taken = io.StringIO()
    while taken.tell() < characters and (piece := next(pieces, None)) is not None:
        taken.write(piece)
    return taken.getvalue()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise InputError(f"the key {key!r} appears twice")
    return record
