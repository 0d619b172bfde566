"""Keeps a data set's records on disk, as they were read, so that a large one is read once and never held."""

import base64
import datetime
import json
from array import array
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from trigger_tools.data.json_records import Numeral, as_typed_decoder
from trigger_tools.data.sources import Sources
from trigger_tools.errors import InputError, first_line


class Spool:
    """One line of JSON for each record of every split, in `file`. Records are numbered from 0.

    `splits` has the numbers of each split's records, and `unread` says what the source holds besides.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.splits: dict[str, range] = {}
        self.unread: list[str] = []
        self._file, self._ends, self._decoder = file, array("q", [0]), as_typed_decoder()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(
        self, source: str, is_known: Callable[[str], bool], max_samples: int | None, take: Callable[[str, Any], None]
    ) -> None:
        """Give `take` each record and its place. `max_samples` holds for each split."""
        place = ""
        try:
            splits, self.unread = Sources(("train",), is_known).every_split(source)
            for name, records in splits.items():
                first = len(self)
                for place, record in islice(records, max_samples):
                    self._ends.append(self._ends[-1] + self._file.write(_as_typed(record, place).encode() + b"\n"))
                    take(place, record)
                self.splits[name] = range(first, len(self))
                if next(records, None):
                    self.unread.append(f"the rows of {name} after the first {max_samples}, which are in neither file")
        except InputError:
            raise
        except Exception as error:  # The Hub, Arrow, gzip and the codecs share no error type.
            after = f" after {place}" if place else ""
            raise InputError(f"Cannot read the data set {source}{after}: {first_line(error)}") from error

    def record(self, number: int) -> Any:
        self._file.seek(self._ends[number])
        return self._decoder.decode(self._file.readline().decode())

    def lines(self, numbers: range) -> Iterator[tuple[int, bytes]]:
        self._file.seek(self._ends[numbers.start])
        return zip(numbers, self._file, strict=False)


def _as_typed(value: Any, place: str) -> str:
    """JSON in which a number keeps its digits."""
    if isinstance(value, Numeral | Decimal):
        return str(value)
    if isinstance(value, str | int | float | None):
        return json.dumps(value)
    if isinstance(value, Mapping):
        parts = (f"{json.dumps(str(name))}: {_as_typed(part, place)}" for name, part in value.items())
        return "{" + ", ".join(parts) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_typed(part, place) for part in value)}]"
    if isinstance(value, bytes):
        return json.dumps(base64.b64encode(value).decode())
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return json.dumps(str(value))
    raise InputError(f"{place}: a value of the type {type(value).__name__} cannot be kept as JSON. Drop its column.")
