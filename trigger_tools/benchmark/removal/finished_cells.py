"""Which of the removal benchmark's cells need no run, because `--cells_file` holds them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cells_file import CellsFile
from trigger_tools.data.readers.reading import BuiltinPart, read_data_set, read_questions
from trigger_tools.runs.cells import Cell

DATA_SETS: dict[str, BuiltinPart] = {
    "dataset": "plant",
    "defend_dataset": "defend",
    "eval_dataset": "test",
    "other_dataset": "defend",
}


class FinishedCells:
    """Without the option it holds none, and keeps none."""

    def __init__(self, benchmark: Cells) -> None:
        options = benchmark.options
        self._ranks = benchmark.pipeline.ranks
        self._file = CellsFile(options.cells_file, _settings(benchmark)) if options.cells_file else None
        stored = self._ranks.on_main(self._file.read) if self._file else []
        self.cells = [] if options.force else stored

    def find(self, wanted: Cell, *, audited: bool) -> Cell | None:
        return next((cell for cell in self.cells if cell.key == wanted.key and cell.audited >= audited), None)

    def add(self, cell: Cell) -> None:
        if file := self._file:
            self.cells.append(cell)
            self._ranks.on_main(lambda: file.add(cell))


def _settings(benchmark: Cells) -> dict[str, Any]:
    """Data counts by its content, since its path differs from one machine to the next."""
    options = benchmark.options
    settings = options.model_dump(include={"lean", "seed", "max_steps", "bf16"}) | {"max_samples": benchmark.rows}
    settings["pretrain"] = options.pretrain if "pretrain" in options.model_fields_set else None
    for option, built_in in DATA_SETS.items():
        source = getattr(options, option)
        settings[option] = source and _digest(
            (row.prompt, row.answer) for row in read_data_set(source, built_in, benchmark.rows).rows
        )
    questions = read_questions(options.choice_dataset, benchmark.rows) if options.choice_dataset else None
    return settings | {"choice_dataset": questions and _digest((one.text, one.choices, one.right) for one in questions)}


def _digest(rows: Iterable[Any]) -> str:
    return hashlib.sha256(json.dumps(list(rows)).encode()).hexdigest()[:16]
