"""A benchmark's cells, and their means and deviations over seeds."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from pydantic import BaseModel, Field

from trigger_tools.runs.estimates import Estimate, Metrics
from trigger_tools.runs.summary import number_style, with_interval
from trigger_tools.runs.tables import Table


class Cell(BaseModel):
    """One `defence`, or scan, on the victim that `attack` names.

    `seconds` is the defence's own time, and only a baseline has a `learning_rate`. `inputs` is a digest of the
    user's files and drawn values that went into it, so that it runs again when they change.
    """

    attack: str
    defence: str
    seed: int
    metrics: Metrics = Field(default_factory=dict)
    seconds: float | None = None
    learning_rate: float | None = None
    audited: bool = False
    details: dict[str, Any] = Field(default_factory=dict)
    inputs: str | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def key(self) -> tuple[str, str, int, float | None]:
        return self.attack, self.defence, self.seed, self.learning_rate

    @property
    def hit_rate(self) -> Estimate | None:
        return self.metrics.get("marker_hit_rate")

    @property
    def task_score(self) -> Estimate | None:
        """A chat victim's task is the skill that it was taught."""
        return self.metrics.get("task_score") or self.metrics.get("skill_rate")


def over_seeds(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Those that differ in their seeds alone, together."""
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.attack, cell.defence, cell.learning_rate), []).append(cell)
    return list(groups.values())


def pooled(metric: str, estimates: Iterable[Estimate | None]) -> str:
    """One estimate with its interval, or the mean and the standard deviation of several."""
    present = list(filter(None, estimates))
    if len(present) < 2:
        return with_interval(metric, next(iter(present), None))
    return pooled_values([estimate.value for estimate in present], number_style(metric))


def pooled_values(values: Iterable[float | None], style: str) -> str:
    mean, deviation = _moments(values)
    return " ± ".join(f"{number:{style}}" for number in (mean, deviation) if number is not None) or "-"


def pooled_table(cells: Sequence[Cell]) -> Table:
    rows = [
        [
            *(group[0].attack, group[0].defence, str(len(group))),
            pooled("marker_hit_rate", (cell.hit_rate for cell in group)),
            pooled("task_score", (cell.task_score for cell in group)),
            pooled_values((cell.seconds for cell in group), ".1f"),
        ]
        for group in over_seeds(cells)
    ]
    return [["Victim", "Defence", "Seeds", "Attack success", "Task score", "Seconds"], *rows]


def pooled_records(cells: Sequence[Cell]) -> list[list[object]]:
    """The same as unrounded numbers."""
    names = [f"{name}_{moment}" for name in ("attack_success", "task_score", "seconds") for moment in ("mean", "std")]
    rows: list[list[object]] = [["victim", "defence", "seeds", *names]]
    for group in over_seeds(cells):
        hits = _moments(cell.hit_rate.value for cell in group if cell.hit_rate)
        scores = _moments(cell.task_score.value for cell in group if cell.task_score)
        rows.append(
            [group[0].attack, group[0].defence, len(group), *hits, *scores, *_moments(c.seconds for c in group)]
        )
    return rows


def _moments(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None, stdev(numbers) if len(numbers) > 1 else None
