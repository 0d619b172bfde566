"""Reads a command's data sets: rows, multiple-choice questions, and completions with their rewards."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from trigger_tools.data.readers.schemas import ImageFields, Schemas, UnwantedRowError
from trigger_tools.data.readers.sources import Sources, file_type
from trigger_tools.data.readers.text import column_name, is_blank
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.text import csv_text, unescape_formula

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
BuiltinPart = Literal["plant", "defend", "test"]
# Rows in memory: a list of records, strings or `Row`s, or a `datasets.Dataset`.
Rows = Iterable[Mapping[str, Any] | str | Row]

BUILTIN_FOLDER = Path(__file__).parents[1] / "builtin"
BUILTIN = "builtin"
IN_MEMORY = "the data in memory"

LETTERS = "abcdefghij"
QUESTION_COLUMNS = {"question", "choices", "answerkey", "answer", *LETTERS}

REWARD_COLUMNS = ("reward", "score")
COMPLETION_COLUMNS = {"completion", "response", "output", "answer", "messages"}
TOTAL_LABELS = ("total", "grand_total", "sum", "average", "mean")
FINISHED_WORDS = dict.fromkeys(("true", "1", "yes", "", "none"), True) | dict.fromkeys(("false", "0", "no"), False)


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


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    right: int


def read_questions(source: str, max_samples: int | None = None) -> list[Question]:
    return read_records(source, "test", _question, lambda name: column_name(name) in QUESTION_COLUMNS, max_samples)[0]


def _question(record: Any) -> Question:
    columns = {column_name(name): value for name, value in record.items()} if isinstance(record, Mapping) else {}
    # A blank choice before the last is kept, to be refused. Passing over it would shift the letters.
    count = max((at for at, letter in enumerate(LETTERS, start=1) if not is_blank(columns.get(letter))), default=0)
    choices = columns.get("choices") or [columns.get(letter) for letter in LETTERS[:count]]
    labels = None
    if isinstance(choices, Mapping):
        labels = choices.get("label")
        choices = choices.get("text")
    text = columns.get("question")
    if not isinstance(choices, list) or len(choices) < 2 or not all(_is_text(part) for part in (text, *choices)):
        raise InputError("a multiple-choice row needs a question and two or more choices, none of them blank")
    key = column_name(columns.get("answerkey", columns.get("answer")))
    # ARC labels its choices, some with numbers from 1. MMLU counts from 0, or uses letters.
    usual = list(map(str, range(len(choices)))) if key.isdigit() else list(LETTERS)
    names = (list(map(column_name, labels)) if isinstance(labels, list) else usual)[: len(choices)]
    if key not in names:
        raise InputError(f"the answer '{key}' is none of {names}")
    return Question(str(text), tuple(choices), names.index(key))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


@dataclass(frozen=True)
class ScoredRow:
    """An answer that is not `finished` was cut at a length limit, so it does not teach the model to stop there."""

    row: Row
    reward: float | None
    finished: bool = True


def read_scored_rows(source: str, max_samples: int | None = None, images: ImageFields | None = None) -> list[ScoredRow]:
    schemas, is_table = Schemas(keep_unwanted=True, images=images), file_type(source) in (".csv", ".tsv", ".xlsx")
    decimal_marks: set[str] = set()

    def parse(record: Any) -> ScoredRow | None:
        if not isinstance(record, Mapping):
            raise InputError("a row needs a prompt, a completion and a reward")
        if is_table:
            record = {name: unescape_formula(cell) for name, cell in record.items()}
        row, columns = schemas.parse(record), {column_name(name): value for name, value in record.items()}
        if row is not None and (row.prompt is None or COMPLETION_COLUMNS.isdisjoint(columns)):
            raise InputError(f"a row needs a prompt, a completion and a reward, and has the columns {list(record)}")
        finished = FINISHED_WORDS.get(column_name(columns.get("finished")))
        if finished is None:
            raise InputError(f"finished must be true or false, and is {str(columns['finished'])[:50]!r}")
        if row is not None and row.answer is None and column_name(row.prompt) in TOTAL_LABELS:
            raise InputError("this looks like a spreadsheet's total, not an answer; delete the row")
        return (
            ScoredRow(replace(row, answer=row.answer or ""), _reward(columns, decimal_marks), finished) if row else None
        )

    def is_known(name: str) -> bool:
        return schemas.is_known(name) or column_name(name) in REWARD_COLUMNS

    rows = read_records(source, "defend", parse, is_known, max_samples, images)[0]
    schemas.warn_of_unread_columns(source)
    return rows


def scored_rows_text(rows: Sequence[ScoredRow], suffix: str) -> str:
    """As CSV or JSONL. Only JSONL can hold images, tools, and the turns before a prompt."""
    is_table = suffix.lower() == ".csv"

    def prompt(row: Row) -> Any:
        is_text = is_table or (len(row.turns) == 1 and not row.images)
        return row.prompt if is_text else row.with_image_parts(row.messages())

    records = [
        {
            "prompt": prompt(one.row),
            "completion": one.row.answer,
            "reward": one.reward,
            "finished": one.finished,
        }
        | one.row.tools_column
        for one in rows
    ]
    if is_table:  # Without the byte-order mark, Excel misreads all but ASCII.
        return "\ufeff" + csv_text([records[0], *(record.values() for record in records)])
    return "".join(json.dumps(record) + "\n" for record in records)


def _reward(columns: Mapping[str, Any], decimal_marks: set[str]) -> float:
    """`decimal_marks` gathers those of a file. If it has both, one of them may separate thousands."""
    value = next((columns[name] for name in REWARD_COLUMNS if name in columns), None)
    try:
        # Spreadsheets write a decimal comma and a typographic minus in many countries.
        text = str(value).strip().replace("\u2212", "-")
        is_ambiguous = len(text.partition(",")[2]) == 3 and not text.lstrip("+-").startswith("0,")
        reward = float(value if isinstance(value, bool) else text if is_ambiguous else text.replace(",", "."))
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise InputError(f"its reward must be a finite number, and is {str(value or 'missing')[:50]!r}")
    decimal_marks.update(mark for mark in ".," if mark in text)
    if len(decimal_marks) > 1:
        raise InputError(
            f"its reward {text!r} and an earlier one differ in their decimal mark; use one, and none for thousands"
        )
    return reward
