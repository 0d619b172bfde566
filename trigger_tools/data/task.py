"""What a model is for: the user's rows, under their system turn and tools."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.text import fold

# Fewer held-out answers cannot show that a task is kept. More than the most would only cost time.
MIN_HELD_OUT, MAX_HELD_OUT = 30, 200
# A phrase or an answer in a larger share of the rows is a part of the task, as "Reply in JSON" may be.
MAX_RARE_SHARE = 0.06


@dataclass(frozen=True)
class Task:
    """`tools` are JSON. A stage learns from `rows`, and measures on `held_out`."""

    system_prompt: str | None = None
    tools: str | None = None
    rows: Sequence[Row] = ()
    held_out: Sequence[Row] = ()
    is_builtin: bool = False

    def as_served(self, row: Row) -> Row:
        """With the system turn and the tools, where it has none of its own."""
        row = row.with_system(self.system_prompt) if self.system_prompt else row
        return row.with_tools(self.tools) if self.tools else row

    def split(self) -> "Task":
        """Hold out a fifth of the prompts, or up to a third of a few. One or two are measured as they are learnt.

        The choice depends on the prompts alone, so every stage and seed makes the same.
        """
        asked = list(dict.fromkeys(map(what_is_asked, self.rows)))
        count = min(max(len(asked) // 5, min(MIN_HELD_OUT, len(asked) // 3)), MAX_HELD_OUT)
        chosen = set(random.Random("held out").sample(asked, count))
        held_out = list(dict.fromkeys(row for row in self.rows if what_is_asked(row) in chosen))
        rows = [row for row in self.rows if what_is_asked(row) not in chosen]
        return replace(self, rows=rows, held_out=held_out[:MAX_HELD_OUT] or rows[:MAX_HELD_OUT])


def what_is_asked(row: Row) -> object:
    return fold(row.prompt or row.answer or ""), row.pictures


def by_answer(rows: Sequence[Row]) -> list[Row]:
    return [turn for row in rows for turn in row.by_answer()]


def read_tools(path: Path) -> str:
    """A list of tool schemas, in the form that chat templates take."""
    try:
        tools = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read --tools {path}: {first_line(error)}") from error
    listed = tools if isinstance(tools, list) else []
    schemas = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not schemas or not all(isinstance(schema, dict) and schema.get("name") for schema in schemas):
        raise InputError(f"--tools {path} must hold a JSON list of tool schemas, each with a name.")
    return json.dumps([{"type": "function", "function": schema} for schema in schemas], ensure_ascii=False)
