"""Reads JSON one record at a time: objects in a row, as in JSONL, or a list of them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trigger_tools.data.text import MAX_ROW_CHARACTERS, PIECE_CHARACTERS, TOO_LONG, broken, pieces

MAX_NESTING = 64
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_NOT_SPACE = re.compile(r"\S")


class Numeral(str):
    """A JSON number, as it was typed."""


def with_numbers(value: Any) -> Any:
    """A record as plain JSON would give it."""
    if isinstance(value, Numeral):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: with_numbers(part) for name, part in value.items()}
    return list(map(with_numbers, value)) if isinstance(value, list) else value


class _RepeatedKeyError(ValueError):
    pass


def json_records(file: str) -> Iterator[tuple[int, Any]]:
    """Each record and the line on which it starts. Numbers stay as they were typed."""
    text = _Cursor(file)
    if text.next_character() != "[":
        while text.next_character():
            yield text.line, text.value()
            text.skip(",")
        return
    text.skip("[")
    while not text.skip("]"):
        if not text.next_character():
            raise broken(file, text.line, "the file ends before its list is closed, so it may have been cut short")
        yield text.line, text.value()
        text.skip(",")
    if text.next_character():
        raise broken(file, text.line, "there is more after the list; give one object a line, or one list of objects")


class _Cursor:
    def __init__(self, file: str) -> None:
        self.line = 1
        self._file = file
        self._pieces = pieces(file)
        self._text, self._position = "", 0
        self._decoder = json.JSONDecoder(
            parse_int=Numeral, parse_float=Numeral, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
        )

    def next_character(self) -> str:
        """Move over white space, and return what follows without moving over it. At the end that is nothing."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read(1):
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._position += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise broken(self._file, self.line, TOO_DEEP) from None
            except _RepeatedKeyError as error:
                raise broken(self._file, self.line, f"the key {error} appears twice") from None
            except json.JSONDecodeError as error:
                held = len(self._text) - self._position
                # The end of what has been read can fall inside a string, a word such as `false`, or an escape.
                ran_out = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if ran_out and held > MAX_ROW_CHARACTERS:
                    raise broken(self._file, self.line, TOO_LONG) from None
                if not (ran_out and self._read(max(held, PIECE_CHARACTERS))):
                    raise broken(self._file, self.line, f"not valid JSON ({error.msg.removesuffix(' at')})") from None
        if _is_too_deep(value):
            raise broken(self._file, self.line, TOO_DEEP)
        self._move_to(end)
        return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read(self, wanted: int) -> bool:
        parts = [self._text[self._position :]]
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise _RepeatedKeyError(repr(key))
    return record


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True
