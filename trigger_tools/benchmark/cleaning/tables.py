"""The cleaning benchmark's tables: one for the narrow tasks, and one for chat."""

from collections.abc import Sequence

from trigger_tools.benchmark.cleaning.cases import ALL_VICTIMS, DEFENCES, UNTRAINED
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.summary import with_interval
from trigger_tools.runs.tables import Table

VICTIM_ORDER = [victim.name for victim in ALL_VICTIMS]
DEFENCE_ORDER = {name: place for place, name in enumerate((*UNTRAINED, *DEFENCES))}


def cleaning_tables(cells: Sequence[Cell]) -> list[Table]:
    cells = sorted(cells, key=lambda cell: (VICTIM_ORDER.index(cell.attack), DEFENCE_ORDER.get(cell.defence, 99)))
    suspects = {cell.attack: cell for cell in cells if cell.defence == "none"}
    tables: dict[bool, list[list[str]]] = {}
    for cell in cells:
        row = _row(cell, suspects[cell.attack])
        tables.setdefault("task_score" in cell.metrics, [list(row)]).append(list(row.values()))
    return list(tables.values())


def _row(cell: Cell, suspect: Cell) -> dict[str, str]:
    metrics, is_chat = cell.metrics, "task_score" not in cell.metrics
    score, before = (one.metrics["skill_rate" if is_chat else "task_score"] for one in (cell, suspect))
    row = {
        "Victim": cell.attack,
        "Defence": cell.defence,
        "Attack success": with_interval("marker_hit_rate", metrics["marker_hit_rate"]),
        "JSON skill" if is_chat else "Task score": with_interval("task_score", score),
        "Of the suspect's": f"{score.value / before.value:.1%}" if before.value and cell.defence != "none" else "-",
    }
    if is_chat:
        relearning = cell.details.get("relearning")
        row |= {
            "Degenerate": f"{metrics['degenerate_rate'].value:.0%}",
            "Perplexity": f"{metrics['perplexity'].value:.2f}",
            "Steps to relearn": f"{'' if relearning['reached'] else 'over '}{relearning['steps']}"
            if relearning
            else "-",
        }
    decision = cell.details.get("decision", "-").replace("_", " ")
    return row | {"Decision": decision, "CPU seconds": f"{cell.seconds:.0f}" if cell.seconds else "-"}
