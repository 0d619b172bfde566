"""Reads JSON one record at a time: objects in a row, as in JSONL, or a list of them."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from trigger_tools.data.columns import REQUEST_KEYS, column_name, distinct_names
from trigger_tools.data.text import broken, lines
from trigger_tools.errors import InputError

PIECE_CHARACTERS = 1 << 16
_BETWEEN_RECORDS = re.compile(r"[\s,]+")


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
