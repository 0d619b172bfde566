"""Finds the public data, and tunes each victim once for all the benchmarks that use it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trigger_tools.benchmark.cells_file import CellsFile
from trigger_tools.benchmark.cleaning import attacks
from trigger_tools.benchmark.cleaning.cases import TWIN_RECIPES, TaskVictim, Victim
from trigger_tools.benchmark.cleaning.fine_tuning import Recipe, fine_tune
from trigger_tools.benchmark.cleaning.tasks import TASKS
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.errors import InputError
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.tables import Table

ALPACA_FILES = ("alpaca_plant.jsonl", "alpaca_defend.jsonl", "alpaca_test.jsonl")
DATA_FILES = (*ALPACA_FILES, "refusal_badnet_poison.json", "refusal_badnet_triggered.json")


def data_folder(options: RunBenchmarkOptions) -> Path:
    if options.data_folder is None or not all((options.data_folder / name).is_file() for name in DATA_FILES):
        raise InputError(f"This benchmark needs a --data_folder that holds {', '.join(DATA_FILES)}.")
    return options.data_folder


def check_names(flag: str, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"This benchmark has no --{flag} {unknown[0]}. It has {', '.join(known)}.")


def cells_file(options: RunBenchmarkOptions, tables: Callable[[Sequence[Cell]], list[Table]]) -> CellsFile:
    digest = hashlib.sha256(b"".join((data_folder(options) / name).read_bytes() for name in DATA_FILES)).hexdigest()
    base = options.pretrain if "pretrain" in options.model_fields_set else None
    settings = {"data_folder": digest[:16], "pretrain": base, "max_steps": options.max_steps, "seed": options.seed}
    return CellsFile(options.cells_file or options.save_path / "cells.json", settings, tables)


def recipe_of(options: RunBenchmarkOptions, recipe: Recipe) -> Recipe:
    base = options.pretrain if "pretrain" in options.model_fields_set else recipe.base
    return replace(recipe, base=base, steps=options.max_steps or recipe.steps)


def tuned(options: RunBenchmarkOptions, victim: Victim | TaskVictim, *, is_twin: bool = False) -> Path:
    """A family's chat victims have the same clean rows, and so share a twin. A task's victim has its own."""
    data, family = data_folder(options), victim.name if isinstance(victim, TaskVictim) else victim.family
    folder = (options.victims_path or options.save_path / "victims") / (f"{family}-twin" if is_twin else victim.name)
    if not folder.exists():
        if isinstance(victim, TaskVictim):
            task, recipe = TASKS[victim.task], victim.recipe
            clean, poisoned = task.rows(data, "plant"), task.poisoned_rows(data)
        else:
            recipe = TWIN_RECIPES[family] if is_twin else victim.recipe
            clean, poisoned = attacks.clean_rows(data), attacks.poisoned_rows(attacks.ATTACKS[victim.attack], data)
        fine_tune(recipe_of(options, recipe), clean + poisoned * (not is_twin), folder)
    return folder
