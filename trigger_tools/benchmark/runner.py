"""The one runner. A suite asks it for cells; it skips those that the store holds, and publishes the tables."""

import importlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from strategies.devices import Ranks, loading_device, products_by_onednn
from trigger_tools.benchmark.options import DEFAULT_SEED, RunBenchmarkOptions
from trigger_tools.benchmark.store import Store, markdown_tables
from trigger_tools.errors import InputError, RunStoppedError
from trigger_tools.options.types import validated
from trigger_tools.runs.cells import Cell, pooled_records, pooled_table
from trigger_tools.runs.comparison import cell_entries, tradeoff_svg
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.files import remove, write_atomically
from trigger_tools.runs.folders import resumable_folder
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.runs.tables import Table, latex_table
from trigger_tools.text import csv_text
from trigger_tools.workflows.pipeline import Pipeline, Step

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
# A cell's `metrics`, `seconds` and `details`, as far as it has them.
Measured = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    """`run` asks for its cells, once for each seed. All else is made of cells alone, and so needs no weights.

    One that `compares_defences` also gets the pooled tables and the plot. `failures` make the exit status 1.
    """

    run: Callable[["Bench"], None]
    tables: Callable[[Sequence[Cell]], list[Table]]
    settings: Callable[[RunBenchmarkOptions], dict[str, Any]] = lambda _: {}
    metrics: Callable[[Sequence[Cell]], Metrics] = lambda _: {}
    details: Callable[[Sequence[Cell]], dict[str, Any]] = lambda _: {}
    failures: Callable[[Sequence[Cell]], list[str]] = lambda _: []
    compares_defences: bool = False


def suite_named(name: str) -> Suite:
    return importlib.import_module(f"trigger_tools.benchmark.suites.{name}").SUITE


def run_suite(options: RunBenchmarkOptions) -> Report:
    started, suite = time.monotonic(), suite_named(options.benchmark)
    bench = Bench(options, suite)
    with bench.holding(resumable_folder("run_benchmark", options.save_path, options.force)):
        if options.force and not options.cells_file and bench.on_main(bench.store.conflict):
            bench.on_main(lambda: remove(bench.store.path))
        for seed in options.seeds:
            bench.seed = seed
            suite.run(bench)
        cells = list(bench.cells.values())
        report = bench.on_main(lambda: _published(options, suite, cells, time.monotonic() - started))
    if failures := suite.failures(cells):
        raise RunStoppedError(f"These checks failed: {'; '.join(failures)}. The report is in {options.save_path}.")
    return report


class Bench:
    """What a suite works with. `cells` are those that it has asked for so far."""

    def __init__(self, options: RunBenchmarkOptions, suite: Suite) -> None:
        self.options = options
        self.seed = options.seeds[0]
        self.settings = suite.settings(options)
        path = options.cells_file or options.save_path / "cells.json"
        self.store = Store(path, options.benchmark, self.settings, suite.tables)
        self.cells: dict[object, Cell] = {}
        # The CPU time of each command that this process ran, by its folder.
        self.cpu_seconds: dict[Path, float] = {}
        self._is_repeating = False

    def cell(
        self, attack: str, defence: str, measure: Callable[[], Measured], *, again: bool | None = None, **fields: Any
    ) -> Cell:
        """The stored cell, unless it is to run `again` (by default, under --force) or was made of other inputs."""
        wanted = Cell(attack=attack, defence=defence, **{"seed": self.seed} | fields)
        if (cell := self.cells.get(wanted.key)) and cell.audited >= wanted.audited:
            return cell
        stored = next((one for one in self.on_main(self.store.read) if one.key == wanted.key), None)
        is_forced = (self.options.force if again is None else again) and cell is None
        self._is_repeating = is_forced or bool(stored and stored.inputs != wanted.inputs)
        if stored is None or self._is_repeating or stored.audited < wanted.audited:
            logger.info("Running %s on %s.", defence, attack)
            with products_by_onednn(loading_device()):
                stored = made = Cell(**dict(wanted) | measure())
            self.on_main(lambda: self.store.add(made))
        self.cells[wanted.key] = stored
        return stored

    def folder(self, victim: str, name: str) -> Path:
        """That of one command's run on a victim."""
        seed = "" if self.seed == DEFAULT_SEED else f"seed_{self.seed}"
        return self.options.save_path / seed / victim / re.sub(r"\W", "_", name)

    def run(self, command: str, folder: Path, **given: Any) -> Report:
        """Run a command that measures. Options that are None keep their defaults."""
        step = self._step(command, folder, given)
        return step.command(step.options)

    def make(self, command: str, folder: Path, *, is_victim: bool = False, **given: Any) -> Report:
        """Run a command that makes a model, unless an earlier cell or call has finished it.

        A victim's folder is named after all that goes into it, so it is never planted again.
        """
        name, step = os.path.relpath(folder, self.options.save_path), self._step(command, folder, given)
        if name not in self._pipeline.steps:
            fixed = () if is_victim else {*given, "max_samples", "seed"} - {"bf16"}
            self._pipeline.add(name, Step(step.command, step.options, None, fixed))
            if self._is_repeating and not is_victim:
                self._pipeline.forget([name])
        return self._pipeline.ensure(name)

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Alone it joins no process group, which would take memory from the speed suite's processes."""
        return action() if os.environ.get("WORLD_SIZE", "1") == "1" else self._pipeline.ranks.on_main(action)

    @contextmanager
    def holding(self, lock: AbstractContextManager[Any]) -> Iterator[None]:
        """Rank 0 holds it for all."""
        with ExitStack() as held:
            self.on_main(lambda: bool(held.enter_context(lock)))
            yield

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline("run_benchmark", Ranks(), self.options.save_path, {}, quiet=True)

    def _step(self, command: str, folder: Path, given: dict[str, Any]) -> Step:
        (function, kind), options = _commands()[command], self.options
        shared = {"seed": self.seed, "max_samples": options.row_limit, "bf16": options.bf16, "verbose": options.verbose}
        values = shared | given | {"save_path": folder, "force": True}

        def timed(chosen: Any) -> Report:
            start = time.process_time()
            report = function(chosen)
            self.cpu_seconds[folder] = time.process_time() - start
            return report

        return Step(timed, validated(kind, {name: value for name, value in values.items() if value is not None}))


def check_names(flag: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"This benchmark has no --{flag} {unknown[0]}. It has {', '.join(known)}.")


def _commands() -> dict[str, tuple[Callable[[Any], Report], Any]]:
    """Imported late, since a child process starts with the peak memory of its parent, and the speed suite's count."""
    from trigger_tools.options.stages import (
        EvaluateModelOptions,
        HardenGrpoOptions,
        RemoveTriggerOptions,
        TrainSftOptions,
    )
    from trigger_tools.scanning.options import ScanModelOptions
    from trigger_tools.scanning.transcripts.options import ExplainAnswerOptions
    from trigger_tools.trainers.grpo.trainer import GRPOTrainer
    from trigger_tools.trainers.removal import TriggerRemovalTrainer
    from trigger_tools.trainers.sft import SFTTrainer
    from trigger_tools.workflows.clean.cleaning import clean
    from trigger_tools.workflows.evaluation import ModelEvaluation
    from trigger_tools.workflows.explanation import AnswerExplanation
    from trigger_tools.workflows.options import CleanModelOptions
    from trigger_tools.workflows.scan import ModelScan

    return {
        "train_sft": (SFTTrainer.run_with, TrainSftOptions),
        "remove_trigger": (TriggerRemovalTrainer.run_with, RemoveTriggerOptions),
        "harden_grpo": (GRPOTrainer.run_with, HardenGrpoOptions),
        "clean_model": (clean, CleanModelOptions),
        "evaluate_model": (ModelEvaluation.run_with, EvaluateModelOptions),
        "scan_model": (ModelScan.run_with, ScanModelOptions),
        "explain_answer": (AnswerExplanation.run_with, ExplainAnswerOptions),
    }


def _published(options: RunBenchmarkOptions, suite: Suite, cells: list[Cell], seconds: float) -> Report:
    folder, tables = options.save_path, suite.tables(cells)
    details: dict[str, Any] = {"cells": [cell.model_dump() for cell in cells], "tables": tables} | suite.details(cells)
    report = Report.of("run_benchmark", options, seconds, metrics=suite.metrics(cells), details=details)
    files: dict[str, str | None] = {f"{options.benchmark}.md": markdown_tables(tables)}
    if suite.compares_defences:
        compared = list(map(Cell.model_validate, details["cells"]))
        files |= {
            "table.md": markdown_tables([pooled_table(compared)]),
            "table.tex": latex_table(pooled_table(compared)) + "\n",
            "table.csv": csv_text(pooled_records(compared)),
            "tradeoff.svg": tradeoff_svg(cell_entries(compared)),
        }
    for name, content in files.items():
        write_atomically(folder / name, content) if content else remove(folder / name)
    publish_report(report, folder)
    print(f"\n{markdown_tables(tables)}\nResults are in {folder}", flush=True)
    return report
