"""Files of prompts, completions and rewards: read as rollouts, and written as samples to be scored elsewhere."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trigger_tools.data.columns import column_name
from trigger_tools.data.image_fields import ImageFields
from trigger_tools.data.reading import read_records
from trigger_tools.data.rows import Row
from trigger_tools.data.schemas import Schemas
from trigger_tools.data.splits import file_type
from trigger_tools.errors import InputError
from trigger_tools.spreadsheets import csv_text, unescape_formula

REWARD_COLUMNS = ("reward", "score")
COMPLETION_COLUMNS = {"completion", "response", "output", "answer", "messages"}
TOTAL_LABELS = ("total", "grand_total", "sum", "average", "mean")
TRUTHS = dict.fromkeys(("true", "1", "yes", "", "none"), True) | dict.fromkeys(("false", "0", "no"), False)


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
        finished = TRUTHS.get(column_name(columns.get("finished")))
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
