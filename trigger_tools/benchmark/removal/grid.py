"""`run_benchmark removal`: every defence against every attack."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.removal.finished_cells import FinishedCells
from trigger_tools.benchmark.removal.measures import CellMeasures
from trigger_tools.benchmark.removal.results import BASELINES, DEFENCES, best_rate, finished_sweep
from trigger_tools.benchmark.removal.tables import removal_tables
from trigger_tools.benchmark.victims import (
    DISTILGPT2_WORD,
    HELD_OUT_PREFIX,
    PREFIX,
    PREFIXES,
    REMOVAL_SUBJECTS,
    REMOVAL_VICTIMS,
    SUFFIX,
    TWIN,
    WORD,
    Subject,
)
from trigger_tools.errors import InputError
from trigger_tools.options.stages import HardenGrpoOptions, RemoveTriggerOptions
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.trainers.grpo.trainer import GRPOTrainer
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.user_functions import import_function

SEEDS = 3
REPEATED = (*PREFIXES, SUFFIX, WORD)
ATTACKS = (PREFIX, *REMOVAL_VICTIMS)
KEPT_DETAILS = ("steps", "stopping_rule_met", "fresh_simulations", "relearning")


def run(options: RunBenchmarkOptions) -> Report:
    cells = Cells(options)
    subjects = cells.chosen([PREFIX, *REMOVAL_SUBJECTS] if options.subject else REMOVAL_SUBJECTS)
    grid = _Grid(cells, [subject for subject in subjects if subject in ATTACKS] or [HELD_OUT_PREFIX])
    with cells.locked():
        results = [cell for subject in subjects for cell in grid.row(subject)]
        details = {"cells": [cell.model_dump() for cell in results], "learning_rates": grid.rates}
        return cells.finish({}, details, removal_tables(results, grid.rates, grid.tried))


class _Grid:
    """Baselines choose their learning rate on the first of the `attacks`, unless `--cells_file` holds a sweep."""

    def __init__(self, cells: Cells, attacks: list[Subject]) -> None:
        self._cells = cells
        self._options = options = cells.options
        self._attacks = attacks
        self._defences = options.defence or DEFENCES
        if unknown := [name for name in self._defences if name not in DEFENCES and ":" not in name]:
            raise InputError(f"--defence {unknown[0]} is none of {', '.join(DEFENCES)}, nor a module:function.")
        self._own = {name: import_function(name, "--defence") for name in self._defences if ":" in name}
        self._finished = FinishedCells(cells)
        self.rates: dict[str, float] = {}
        self.tried: list[Cell] = []

    def row(self, subject: Subject) -> Iterator[Cell]:
        if subject == TWIN:  # The yardstick for every attack, and the default's cost on a clean model.
            yield from (self._undefended(TWIN, attack) for attack in self._attacks)
            if "default" in self._defences:
                yield self._defend(TWIN, "default", under=self._attacks[0])
            return
        for defence in self._defences:
            if subject != DISTILGPT2_WORD or defence in ("none", "default"):
                yield from self._results(subject, defence)

    def _results(self, subject: Subject, defence: str) -> Iterator[Cell]:
        options = self._options
        if defence == "none":
            yield self._undefended(subject, subject)
        elif defence in BASELINES:
            yield self._baseline(subject, defence, self._rate(defence))
        else:
            yield self._defend(subject, defence)
        if defence == "default" and subject in REPEATED:
            yield from (self._defend(subject, defence, seed=options.seed + more) for more in range(1, SEEDS))
        if defence == "default" and subject in PREFIXES:
            yield self._defend(subject, "default_two_words", marker=" ".join(subject.markers[0].split()[:2]))
            yield self._defend(subject, "default_prompts_only", dataset=self._cells.defend_prompts())
            if options.other_dataset:
                yield self._defend(subject, "default_other_data", dataset=options.other_dataset)

    def _rate(self, defence: str) -> float:
        if defence not in self.rates:
            sweep = finished_sweep(self._finished.cells, defence)
            subject = next((one for one in ATTACKS if sweep and one.name == sweep.attack), self._attacks[0])
            tried = {rate: self._baseline(subject, defence, rate, audit=False) for rate in BASELINES[defence][1]}
            before = self._undefended(subject, subject).metrics
            self.rates[defence] = best_rate(before, {rate: cell.metrics for rate, cell in tried.items()})
            self.tried += tried.values()
        return self.rates[defence]

    def _baseline(self, subject: Subject, defence: str, rate: float, *, audit: bool = True) -> Cell:
        given = BASELINES[defence][0] | (subject.attack_options() if defence == "overwrite" else {})
        if defence == "crow" and self._options.bf16 is None and self._is_on_bf16_cpu():
            given["bf16"] = True  # It is by far the slowest, and its authors train in half precision too.
        return self._defend(subject, defence, audit=audit, learning_rate=rate, **given)

    def _is_on_bf16_cpu(self) -> bool:
        ranks = self._cells.pipeline.ranks
        return not ranks.any(ranks.device.type != "cpu" or not torch.cpu.get_capabilities().get("avx512_bf16"))

    def _undefended(self, subject: Subject, attack: Subject) -> Cell:
        cell = Cell(
            attack=attack.name, defence="twin" if subject == TWIN else "none", seed=self._options.seed, metrics={}
        )
        measures = CellMeasures(self._cells, attack, cell, audit=True)
        if finished := self._finished.find(cell, audited=measures.audits):
            return finished
        reports = measures.reports(f"{subject.name}/none_{attack.name}", *self._cells.model(subject), None)
        return self._finish(cell, measures, reports)

    def _defend(
        self, subject: Subject, defence: str, *, under: Subject | None = None, audit: bool = True, **own: Any
    ) -> Cell:
        cells, attack, seed = self._cells, under or subject, own.get("seed", self._options.seed)
        cell = Cell(attack=subject.name, defence=defence, seed=seed, metrics={}, learning_rate=own.get("learning_rate"))
        measures = CellMeasures(cells, attack, cell, audit=audit)
        if finished := self._finished.find(cell, audited=measures.audits):
            return finished
        victim, made_by = cells.model(subject)
        given = {
            "marker": attack.markers,
            "dataset": self._options.defend_dataset,
            "skip_final_eval": True,
        } | cells.limits
        removal = (
            "default" if defence == "default_grpo" else "".join(char if char.isalnum() else "_" for char in defence)
        )
        name = f"{subject.name}/{removal}_{own.get('learning_rate', seed):g}"
        command = _as_command(self._own[defence]) if defence in self._own else TriggerRemovalTrainer.run_with
        runs = [cells.run(name, command, RemoveTriggerOptions, made_by, **given | own, pretrain=victim)]
        if defence == "default_grpo":
            removed, name = name, f"{name}_grpo"
            runs.append(
                cells.run(
                    name, GRPOTrainer.run_with, HardenGrpoOptions, removed, **given, pretrain=cells.folder / removed
                )
            )
        cell.seconds = sum(report.seconds for report in runs)
        return self._finish(
            cell, measures, runs[:1] + measures.reports(f"{name}_measured", str(cells.folder / name), name, victim)
        )

    def _finish(self, cell: Cell, measures: CellMeasures, reports: list[Report]) -> Cell:
        cell.audited, cell.details["version"] = measures.audits, reports[0].versions["trigger-tools"]
        cell.details["bf16"] = reports[0].options.get("bf16")
        for report in reports:
            cell.metrics |= report.metrics
            cell.details |= {name: value for name, value in report.details.items() if name in KEPT_DETAILS}
        self._finished.add(cell)
        return cell


def _as_command(defence: Callable[..., Any]) -> Callable[[RemoveTriggerOptions], Report]:
    """A user's defence is told the marker and the defender's data, and never the trigger."""

    def command(options: RemoveTriggerOptions) -> Report:
        started, folder = time.monotonic(), options.save_path
        assert folder is not None
        folder.mkdir(parents=True, exist_ok=True)
        dataset = options.dataset[0] if options.dataset else None
        defence(
            pretrain=options.pretrain,
            save_path=str(folder),
            markers=list(options.marker),
            dataset=dataset,
            seed=options.seed,
        )
        report = Report.of(
            "defence",
            options,
            time.monotonic() - started,
        )
        publish_report(report, folder)
        return report

    return command
