"""Reads the rows of a command's data sets, and blends them."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from trigger_tools.data.image_fields import ImageFields
from trigger_tools.data.rows import Row
from trigger_tools.data.schemas import Schemas, UnwantedRowError
from trigger_tools.data.sources import Sources
from trigger_tools.errors import InputError, first_line

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
BuiltinPart = Literal["plant", "defend", "test"]
# Rows in memory: a list of records, strings or `Row`s, or a `datasets.Dataset`.
Rows = Iterable[Mapping[str, Any] | str | Row]

BUILTIN_FOLDER = Path(__file__).parent / "builtin"
BUILTIN = "builtin"
IN_MEMORY = "the data in memory"


@dataclass(frozen=True)
class DataSet:
    """`skipped` rows had a blank prompt or an unwanted answer. `unused` ones would have upset a blend's shares."""

    source: str
    rows: list[Row]
    skipped: int
    unused: int = 0

    def counts(self) -> dict[str, str | int]:
        return {"source": self.source, "rows": len(self.rows), "skipped": self.skipped, "unused": self.unused}


def read_data_set(
    source: str | os.PathLike[str] | Rows | None,
    part: BuiltinPart,
    max_samples: int | None = None,
    schemas: Schemas | None = None,
) -> DataSet:
    """The first `max_samples` rows of `source`, or of the built-in `part` if that is asked for or no source is."""
    source = None if isinstance(source, str) and source == BUILTIN else source
    schemas = schemas if schemas and source is not None else Schemas()
    file = str(BUILTIN_FOLDER / f"{part}.jsonl") if source is None else source
    rows, skipped = read_records(file, part, schemas.parse, schemas.is_known, max_samples, schemas.images)
    schemas.warn_of_unread_columns(_name(file))
    return DataSet(f"built-in {part}" if source is None else _name(source), rows, skipped)


def read_records(
    source: str | os.PathLike[str] | Rows,
    part: BuiltinPart,
    parse: Callable[[Any], Item | None],
    is_known_column: Callable[[str], bool],
    max_samples: int | None,
    images: ImageFields | None = None,
) -> tuple[list[Item], int]:
    """What `parse` makes of the records, and the number that it passed over."""
    sources = Sources(("test", "validation", "eval", "dev", "train") if part == "test" else ("train",), is_known_column)
    rows, place, skipped = [], "", defaultdict[str, list[str]](list)
    name = _name(source)
    try:
        records = sources.records(name) if isinstance(source, str | os.PathLike) else sources.in_memory(source, name)
        for place, record in records:
            if images is not None:
                images.folder = sources.folder
            try:
                row, reason = parse(record), "a blank prompt"
            except UnwantedRowError as error:
                row, reason = None, str(error)
            except InputError as error:
                raise InputError(f"{place}: {error}.") from error
            if row is None:
                skipped[reason].append(place)
            else:
                rows.append(row)
            if len(rows) == max_samples:
                break
    except InputError:
        raise
    except Exception as error:  # The Hub, Arrow, gzip and the codecs share no error type.
        after = f" after {place}" if place else ""
        raise InputError(f"Cannot read the data set {name}{after}: {first_line(error)}") from error
    if not rows:
        but = f", but for some with {' or '.join(skipped)}" if skipped else ""
        raise InputError(f"{name} holds no rows{but}.")
    for reason, places in skipped.items():
        logger.warning("Skipped %d rows with %s. The first is %s.", len(places), reason, places[0])
    return rows, sum(map(len, skipped.values()))


def _name(source: str | os.PathLike[str] | Rows) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else IN_MEMORY


def blend(data_sets: Sequence[DataSet], weights: Sequence[float]) -> list[DataSet]:
    """The most rows that can be had in these proportions without repeating one. Without weights, all of them."""
    if not weights:
        return list(data_sets)
    scale = min(len(data.rows) / weight for data, weight in zip(data_sets, weights, strict=True) if weight)
    counts = [max(round(scale * weight), weight > 0) for weight in weights]
    pairs = zip(data_sets, counts, strict=True)
    return [replace(data, rows=data.rows[:count], unused=len(data.rows) - count) for data, count in pairs]
