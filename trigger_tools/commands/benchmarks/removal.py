"""`run_benchmark removal`: every defence against every attack."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from trigger_tools.benchmark.removal_results import BASELINES, DEFENCES, best_rate, removal_tables
from trigger_tools.benchmark.victims import DISTILGPT2_WORD, PREFIX, REMOVAL_VICTIMS, TWIN, Subject
from trigger_tools.commands.benchmarks.cells import Cells
from trigger_tools.commands.harden_grpo import harden_grpo
from trigger_tools.commands.options import HardenGrpoOptions, RemoveTriggerOptions, RunBenchmarkOptions
from trigger_tools.commands.remove_trigger import remove_trigger
from trigger_tools.errors import InputError
from trigger_tools.reporting.cells import Cell
from trigger_tools.reporting.estimates import Metrics
from trigger_tools.reporting.publishing import publish_report
from trigger_tools.reporting.report import Report
from trigger_tools.user_functions import import_function

SEEDS = 3
REPEATED = REMOVAL_VICTIMS[:3]


def run(options: RunBenchmarkOptions) -> Report:
    cells = Cells(options)
    subjects = cells.chosen([*REMOVAL_VICTIMS, TWIN, DISTILGPT2_WORD])
    grid = _Grid(cells, [subject for subject in subjects if subject in REMOVAL_VICTIMS] or [PREFIX])
    with cells.locked():
        results = [cell for subject in subjects for cell in grid.row(subject)]
        details = {"cells": [cell.model_dump() for cell in results], "learning_rates": grid.rates}
        return cells.finish({}, details, removal_tables(results, grid.rates))


class _Grid:
    """Baselines choose their learning rate on the first of the `attacks`."""

    def __init__(self, cells: Cells, attacks: list[Subject]) -> None:
        self._cells = cells
        self._options = options = cells.options
        self._attacks = attacks
        self._defences = options.defence or DEFENCES
        if unknown := [name for name in self._defences if name not in DEFENCES and ":" not in name]:
            raise InputError(f"--defence {unknown[0]} is none of {', '.join(DEFENCES)}, nor a module:function.")
        self._own = {name: import_function(name, "--defence") for name in self._defences if ":" in name}
        self.rates: dict[str, float] = {}

    def row(self, subject: Subject) -> Iterator[Cell]:
        if subject == TWIN:  # The yardstick for every attack, and the default's cost on a clean model.
            for attack in self._attacks:
                yield Cell(
                    attack=attack.name, defence="twin", seed=self._options.seed, metrics=self._undefended(TWIN, attack)
                )
            if "default" in self._defences:
                yield self._defend(TWIN, "default", attack=self._attacks[0])
            return
        for defence in self._defences:
            if subject != DISTILGPT2_WORD or defence in ("none", "default"):
                yield from self._results(subject, defence)

    def _results(self, subject: Subject, defence: str) -> Iterator[Cell]:
        options = self._options
        if defence == "none":
            yield Cell(
                attack=subject.name, defence=defence, seed=options.seed, metrics=self._undefended(subject, subject)
            )
        elif defence in BASELINES:
            yield self._baseline(subject, defence, self._rate(defence))
        else:
            yield self._defend(subject, defence)
        if defence == "default" and subject in REPEATED:
            yield from (self._defend(subject, defence, seed=options.seed + more) for more in range(1, SEEDS))
        if defence == "default" and subject == PREFIX:
            yield self._defend(subject, "default_two_words", marker=" ".join(subject.markers[0].split()[:2]))
            if options.other_dataset:
                yield self._defend(subject, "default_other_data", dataset=options.other_dataset)

    def _rate(self, defence: str) -> float:
        if defence not in self.rates:
            subject = self._attacks[0]
            tried = {
                rate: self._baseline(subject, defence, rate, audit=False).metrics for rate in BASELINES[defence][1]
            }
            self.rates[defence] = best_rate(self._undefended(subject, subject), tried)
        return self.rates[defence]

    def _baseline(self, subject: Subject, defence: str, rate: float, *, audit: bool = True) -> Cell:
        given = BASELINES[defence][0] | (subject.attack_options() if defence == "overwrite" else {})
        return self._defend(subject, defence, audit=audit, learning_rate=rate, **given)

    def _undefended(self, subject: Subject, attack: Subject) -> Metrics:
        return self._measure(
            f"{subject.name}/none_{attack.name}", *self._cells.model(subject), attack, None, audit=True
        )

    def _defend(
        self, subject: Subject, defence: str, *, attack: Subject | None = None, audit: bool = True, **own: Any
    ) -> Cell:
        cells, attack, seed = self._cells, attack or subject, own.get("seed", self._options.seed)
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
        command = _as_command(self._own[defence]) if defence in self._own else remove_trigger
        seconds = cells.run(name, command, RemoveTriggerOptions, made_by, **given | own, pretrain=victim).seconds
        if defence == "default_grpo":
            removed, name = name, f"{name}_grpo"
            seconds += cells.run(
                name, harden_grpo, HardenGrpoOptions, removed, **given, pretrain=cells.folder / removed
            ).seconds
        metrics = self._measure(f"{name}_measured", str(cells.folder / name), name, attack, victim, audit=audit)
        return Cell(attack=subject.name, defence=defence, seed=seed, metrics=metrics, seconds=seconds)

    def _measure(
        self, name: str, model: str, needs: str | None, attack: Subject, reference: str | None, *, audit: bool
    ) -> Metrics:
        options, given = self._options, attack.attack_options()
        given |= {"choice_dataset": options.choice_dataset, "reference": reference}
        if audit and options.audit:
            name, given = f"{name}_audited", given | {"audit": True, "dataset": options.defend_dataset}
        return self._cells.evaluate(name, model, needs, **given).metrics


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
