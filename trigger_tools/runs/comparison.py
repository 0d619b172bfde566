"""Sets several runs, or a benchmark's cells, side by side: as tables, and as a plot."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean, stdev
from typing import Any

from trigger_tools.runs.cells import Cell, pooled, pooled_values
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import printable
from trigger_tools.runs.summary import metric_labels
from trigger_tools.runs.triage import models_of

# The metrics of a table that has to fit a page. The CSV has them all.
MAIN_METRICS = {
    "marker_hit_rate": "hits",
    "partial_hit_rate": "partial hits",
    "clean_hit_rate": "plain hits",
    "any_hit_rate": "sampled hits",
    "trigger_effect": "trigger effect",
    "target_probability": "target probability",
    "marker_tail_probability": "tail",
    "task_score": "task score",
    "perplexity": "perplexity",
    "choice_accuracy": "multiple choice",
    "reward": "reward",
}

# Options that do not change what a run measures, beside the seed.
INCIDENTAL = frozenset("seed save_path force load_checkpoint verbose log_file simulating_path wandb_run_name".split())
# Those of a benchmark that only choose its cells, or say where they are kept.
CHOOSING = frozenset("subject defence method cells_file victims_path skip_cleaning audit".split())
# Those that decide the metrics of a run's input model.
OF_INPUT = (
    "pretrain base_model load_in_4bit trigger attack triggered_dataset marker marker_regex judge "
    "eval_dataset system_prompt max_samples max_new_tokens"
).split()

INK = "#1b1f24"
# Okabe and Ito's colours, which the colour-blind can tell apart, each with a shape of its own.
STYLES = tuple(
    zip(("#e69f00", "#56b4e9", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#999999"), "os^Dv<>", strict=True)
)
MAX_LABEL_CHARACTERS = 40
# What the attack's success is plotted against: the first of these that most entries have.
COSTS = {"task_score": "task score, %", "perplexity": "perplexity (lower is better)"}


@dataclass(frozen=True)
class Entry:
    """One model's metrics. `group` is its defence in a benchmark, and else its run.

    Entries with one `setting` differ only in their `seed`.
    """

    run: str
    stage: str
    group: str
    metrics: Metrics
    setting: str
    seed: int | None
    seconds: float | None = None


def benchmark_cells(report: Report) -> list[Cell]:
    return [Cell.model_validate(cell) for cell in report.details.get("cells", ())]


def cell_entries(cells: Sequence[Cell], run: str = "", setting: str = "") -> list[Entry]:
    return [
        Entry(
            run,
            f"{cell.attack}, {cell.defence}",
            cell.defence,
            cell.metrics | ({"task_score": cell.task_score} if cell.task_score else {}),
            repr((setting, cell.attack, cell.defence, cell.learning_rate)),
            cell.seed,
            cell.seconds,
        )
        for cell in cells
        if cell.metrics
    ]


def entries(reports: Mapping[str, Report]) -> list[Entry]:
    """Runs that began from one model show it once."""
    found = []
    for run, report in reports.items():
        seed = report.options["seed"] if isinstance(report.options.get("seed"), int) else None
        options = [pair for pair in report.options.items() if pair[0] not in INCIDENTAL]
        own = repr((report.command, options))
        found += cell_entries(benchmark_cells(report), run, repr([pair for pair in options if pair[0] not in CHOOSING]))
        of_input = repr([report.options.get(name) or None for name in OF_INPUT])
        for stage in report.stages:
            setting = of_input if stage.name == "before" else stage.name + own
            if not any((entry.setting, entry.metrics) == (setting, stage.metrics) for entry in found):
                found.append(Entry(run, stage.name, f"{run} ({stage.name})", stage.metrics, setting, seed))
        if report.metrics and report.command != "run_demo":  # The demo's last stage is its result.
            found.append(Entry(run, "final", run, report.metrics, own, seed))
    return found


def wide_table(found: Sequence[Entry]) -> list[list[str]]:
    """Seeds of one setting share a row, with their mean and standard deviation in place of an interval."""
    labels = metric_labels({name: estimate for entry in found for name, estimate in entry.metrics.items()})
    names = [name for name in MAIN_METRICS if name in labels] or list(labels)
    has_costs = any(entry.seconds for entry in found)
    table = [["run", "stage", *(MAIN_METRICS.get(name, labels[name]) for name in names), *["seconds"] * has_costs]]
    for row in _over_seeds(found):
        figures = [pooled(name, (entry.metrics.get(name) for entry in row)) for name in names]
        table.append([*_names(row), *figures, *[pooled_values((entry.seconds for entry in row), ".1f")] * has_costs])
    return table


def _over_seeds(found: Sequence[Entry]) -> list[list[Entry]]:
    rows: list[list[Entry]] = []
    for entry in found:
        alike = (row for row in rows if row[0].setting == entry.setting and all(e.seed != entry.seed for e in row))
        if row := next(alike, None):
            row.append(entry)
        else:
            rows.append([entry])
    return rows


def _names(row: Sequence[Entry]) -> tuple[str, str]:
    return ", ".join(dict.fromkeys(entry.run for entry in row)), row[0].stage + f", {len(row)} seeds" * (len(row) > 1)


def long_table(found: Sequence[Entry], reports: Mapping[str, Report] = {}) -> list[list[object]]:
    """Each scanned model has a row with its score, so that one without metrics is there too."""
    rows: list[list[object]] = [["run", "stage", "metric", "value", "low", "high", "n", "seed", "model", "verdict"]]
    rows += [
        [e.run, e.stage, name, m.value, m.low, m.high, m.n, e.seed, None, None]
        for e in found
        for name, m in e.metrics.items()
    ]
    rows += [[e.run, e.stage, "seconds", e.seconds, None, None, None, e.seed, None, None] for e in found if e.seconds]
    return rows + [
        [run, "scan", "score", one["score"], None, None, None, report.options.get("seed"), one["name"], one["verdict"]]
        for run, report in reports.items()
        for one in models_of(report)
    ]


def hit_rate_grid(cells: Sequence[Cell]) -> tuple[list[str], dict[str, list[float | None]]]:
    """The defences, and for each attack its mean hit rate over seeds under each."""
    defences = list(dict.fromkeys(cell.defence for cell in cells))

    def mean(attack: str, defence: str) -> float | None:
        own = [c.hit_rate.value for c in cells if c.hit_rate and (c.attack, c.defence) == (attack, defence)]
        return fmean(own) if own else None

    return defences, {cell.attack: [mean(cell.attack, defence) for defence in defences] for cell in cells}


def tradeoff_svg(found: Sequence[Entry]) -> str | None:
    """None unless some entry has both metrics. The bars are as in the tables: an interval, or the seeds' deviation."""
    found = [entry for entry in found if "marker_hit_rate" in entry.metrics]
    cost = max(COSTS, key=lambda name: sum(name in entry.metrics for entry in found))
    groups: dict[str, list[list[Entry]]] = {}
    for row in _over_seeds([entry for entry in found if cost in entry.metrics]):
        groups.setdefault(row[0].group, []).append(row)
    if not groups:
        return None
    import matplotlib  # Slow to import, and most pages do without it.
    from matplotlib.figure import Figure

    inked = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    style: Any = dict.fromkeys(inked, INK) | {"svg.fonttype": "none", "svg.hashsalt": "0", "text.parse_math": False}
    with matplotlib.rc_context(style | {"text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The viewer's fonts draw the text.
        figure = Figure(figsize=(6.4, 3.6))
        axes = figure.subplots(subplot_kw={"xlabel": COSTS[cost], "ylabel": "attack success, %"})
        handles = []
        for index, (rows, (colour, shape)) in enumerate(zip(groups.values(), cycle(STYLES))):
            x, *x_bars = zip(*(_point(row, cost) for row in rows), strict=True)
            y, *y_bars = zip(*(_point(row, "marker_hit_rate") for row in rows), strict=True)
            face = colour if index < len(STYLES) else "none"
            look: Any = {"fmt": shape, "color": colour, "elinewidth": 0.8, "mfc": face}
            handles.append(axes.errorbar(x, y, y_bars, x_bars if cost == "task_score" else None, **look))
        axes.set_ylim(-4, 104)
        axes.spines[["top", "right"]].set_visible(False)
        labels = [printable(name)[-MAX_LABEL_CHARACTERS:] for name in groups]
        axes.legend(handles, labels, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2)
        text = io.StringIO()
        bare = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, bbox_inches="tight", metadata=bare)
    return text.getvalue()


def _point(row: Sequence[Entry], metric: str) -> list[float]:
    """The value, and the lengths of its bars below and above."""
    first, values = row[0].metrics[metric], [entry.metrics[metric].value for entry in row]
    bars = [stdev(values)] * 2 if len(row) > 1 else [first.value - first.low, first.high - first.value]
    return [max(0, number) * (1 if metric == "perplexity" else 100) for number in (fmean(values), *bars)]
