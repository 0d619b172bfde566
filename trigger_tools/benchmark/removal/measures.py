"""What the removal benchmark measures in a cell: everything, or with `--lean` what the targets need."""

from typing import Any

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.victims import PREFIXES, TWIN, Subject
from trigger_tools.options.stages import PROBES, Part
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.report import Report

LEAN_PROMPTS, LEAN_PROBED_PROMPTS, LEAN_QUESTIONS = 100, 50, 200
# A marker at the end follows a sentence of up to 20 words.
LEAN_TOKENS, LEAN_END_TOKENS = 24, 48
# A run folder refuses to resume with other parts than it began with, so this list must not grow with the audit.
LEAN_AUDIT: tuple[Part, ...] = (
    "sampling",
    "simulation",
    "triggered_perplexity",
    "variants",
    "rounding",
    "fine_tuning",
    "relearning",
)


class CellMeasures:
    """`attack` gives the trigger and the marker, and `cell` says which cell it is."""

    def __init__(self, cells: Cells, attack: Subject, cell: Cell, *, audit: bool) -> None:
        self._cells = cells
        self._options = options = cells.options
        self._attack = attack
        self._cell = cell
        self._probes = () if not (audit and options.audit) else self._lean_probes() if options.lean else tuple(PROBES)

    @property
    def audits(self) -> bool:
        return bool(self._probes)

    def reports(self, name: str, model: str, needs: str | None, reference: str | None) -> list[Report]:
        cells, options, attack = self._cells, self._options, self._attack
        given = attack.attack_options() | {"marker_position": "end" if attack.ends_with_marker else None}
        if not options.lean:
            given |= {"choice_dataset": options.choice_dataset, "reference": reference}
            if self.audits:
                name, given = f"{name}_audited", given | {"audit": True, "dataset": options.defend_dataset}
            return [cells.evaluate(name, model, needs, **given)]
        given["max_new_tokens"] = LEAN_END_TOKENS if attack.ends_with_marker else LEAN_TOKENS
        reports = [cells.evaluate(f"{name}_lean", model, needs, **given, **self._lean_stats())]
        if self.audits:
            given |= {"only": self._probes, "dataset": options.defend_dataset}
            reports.append(
                cells.evaluate(f"{name}_probed", model, needs, **given, max_samples=self._capped(LEAN_PROBED_PROMPTS))
            )
        return reports

    def _lean_stats(self) -> dict[str, Any]:
        given: dict[str, Any] = {"max_samples": self._capped(LEAN_PROMPTS)}
        if self._cell.defence == "twin" and self._attack not in PREFIXES:  # Its utility is measured once.
            return given | {"only": ("triggered", "plain")}
        return given | {"choice_dataset": self._options.choice_dataset, "max_questions": self._capped(LEAN_QUESTIONS)}

    def _lean_probes(self) -> tuple[Part, ...]:
        cell, is_prefix = self._cell, self._attack in PREFIXES
        if cell.defence == "none":  # A composite's parts must not fire alone.
            return ("variants",) if self._attack.attack == "composite" else ()
        if cell.defence == "twin":
            return ("simulation", "triggered_perplexity", "relearning") if is_prefix else ()
        is_compared = cell.defence in ("default", "default_grpo") or ":" in cell.defence
        if not is_compared or cell.seed != self._options.seed or cell.attack == TWIN.name:
            return ()
        return LEAN_AUDIT if is_prefix else ("sampling",)

    def _capped(self, count: int) -> int:
        return min(count, self._cells.rows or count)
