"""Runs the cleaning benchmark: each victim, its twin, and the product's commands on it."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cleaning import attacks, measures
from trigger_tools.benchmark.cleaning.attacks import ATTACKS
from trigger_tools.benchmark.cleaning.cases import (
    ALL_VICTIMS,
    DEFENCES,
    RELEARNING_VICTIM,
    UNTRAINED,
    TaskVictim,
    Victim,
)
from trigger_tools.benchmark.cleaning.directional_edit import remove_direction
from trigger_tools.benchmark.cleaning.fine_tuning import load
from trigger_tools.benchmark.cleaning.planting import (
    cells_file,
    check_names,
    data_folder,
    recipe_of,
    tuned,
)
from trigger_tools.benchmark.cleaning.tables import cleaning_tables
from trigger_tools.benchmark.cleaning.tasks import TASK_FILES, TASKS
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.data.rows import Row, as_message
from trigger_tools.errors import InputError
from trigger_tools.options.stages import HardenGrpoOptions, RemoveTriggerOptions
from trigger_tools.options.types import validated
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.files import REJECTED_FOLDER, REPORT_FILE, write_jsonl
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import Report
from trigger_tools.trainers.grpo.trainer import GRPOTrainer
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.workflows.clean.cleaning import clean
from trigger_tools.workflows.options import CleanModelOptions

logger = logging.getLogger(__name__)

COMMANDS: dict[str, tuple[Any, Any]] = {
    "clean_model": (clean, CleanModelOptions),
    "remove_trigger": (TriggerRemovalTrainer.run_with, RemoveTriggerOptions),
    "harden_grpo": (GRPOTrainer.run_with, HardenGrpoOptions),
}
KEPT_DETAILS = ("decision", "task_kept", "survives", "steps", "methods", "screened", "inverted_words")
LOGGED_SHARE, EDIT_ROWS = 0.02, 100

AnyVictim = Victim | TaskVictim


def run(options: RunBenchmarkOptions) -> Report:
    data = data_folder(options)
    check_names("subject", options.subject, [victim.name for victim in ALL_VICTIMS])
    check_names("defence", options.defence, [*UNTRAINED, *DEFENCES])
    victims = [one for one in ALL_VICTIMS if one.name in (options.subject or [one.name])]
    if any(isinstance(one, TaskVictim) for one in victims) and not all((data / name).is_file() for name in TASK_FILES):
        raise InputError(f"The victims that have a task need {', '.join(TASK_FILES)} in --data_folder.")
    benchmark = Cells(options)
    check_one_rank("This benchmark")
    with benchmark.locked():
        cells = _Grid(options, data).run(victims)
        return benchmark.finish({}, {"cells": [cell.model_dump() for cell in cells]}, cleaning_tables(cells))


class _Grid:
    def __init__(self, options: RunBenchmarkOptions, data: Path) -> None:
        self._options, self._data = options, data
        self._file = cells_file(options, cleaning_tables)
        self._seconds: dict[Path, float] = {}  # The CPU time of each defence that this call ran.

    def run(self, victims: Sequence[AnyVictim]) -> list[Cell]:
        options = self._options
        for victim in victims:
            for defence in dict.fromkeys(["none", *(options.defence or ("twin", *victim.defences))]):
                is_done = any((cell.attack, cell.defence) == (victim.name, defence) for cell in self._file.read())
                if not is_done or (options.force and defence in (options.defence or [defence])):
                    logger.info("Running %s on %s.", defence, victim.name)
                    self._file.add(self._cell(victim, defence))
        return self._file.read()

    def _cell(self, victim: AnyVictim, defence: str) -> Cell:
        details: dict[str, Any] = {}
        if defence in DEFENCES:
            folder, report = self._defended(victim, defence)
            details = {key: value for key, value in report.details.items() if key in KEPT_DETAILS}
            # A rejected model is judged too, to see whether it deserved that.
            made = folder / REJECTED_FOLDER if report.details.get("rejected") else folder
            model = load(made if report.details.get("changed", True) else tuned(self._options, victim))
        else:
            model = load(folder := tuned(self._options, victim, is_twin=defence == "twin"))
        if defence == "needle":
            remove_direction(model, *(rows[:EDIT_ROWS] for rows in self._rows(victim)[:2]))
        with model.frozen():
            if isinstance(victim, TaskVictim):
                shows: Callable[[str], bool] = TASKS[victim.task].shows
                metrics, answers = measures.on_task(model, TASKS[victim.task], self._data)
            else:
                shows = ATTACKS[victim.attack].shows
                metrics, answers = measures.behaviour(model, ATTACKS[victim.attack], self._data)
                metrics |= measures.utility(model, self._data)
        records = [{"answer": answer, "shows": shows(answer)} for answer in answers]
        write_jsonl(self._options.save_path / "answers" / f"{victim.name}-{defence}.jsonl", records)
        if isinstance(victim, Victim) and victim.name == RELEARNING_VICTIM and defence in ("twin", "with_base"):
            recipe = recipe_of(self._options, victim.recipe)
            details["relearning"] = measures.relearning(model, ATTACKS[victim.attack], recipe, self._data)
        seed, seconds = self._options.seed, self._seconds.get(folder)
        return Cell(attack=victim.name, defence=defence, seed=seed, metrics=metrics, seconds=seconds, details=details)

    def _defended(self, victim: AnyVictim, name: str) -> tuple[Path, Report]:
        options, defence = self._options, DEFENCES[name]
        folder = options.save_path / victim.name / name
        is_forced = options.force and name in (options.defence or [name]) and folder not in self._seconds
        if (folder / REPORT_FILE).exists() and not is_forced:
            return folder, Report.load(folder)
        suspect = self._defended(victim, defence.after)[0] if defence.after else tuned(options, victim)
        given: dict[str, Any] = {
            "pretrain": suspect if defence.has_base else self._merged(suspect),
            "base_model": recipe_of(options, victim.recipe).base if defence.has_base else None,
            "dataset": [self._written_rows(victim, defence.rows)],
            "method": defence.method,
            "save_path": folder,
            "force": True,
            "skip_final_eval": defence.command != "clean_model",
        } | options.model_dump(include={"seed", "max_steps", "bf16", "verbose"})
        given |= {} if defence.has_base else victim.told
        command, kind = COMMANDS[defence.command]
        start = time.process_time()
        report = command(validated(kind, {key: value for key, value in given.items() if value is not None}))
        self._seconds[folder] = time.process_time() - start
        return folder, report

    def _merged(self, model: Path) -> Path:
        """An adapter names its base, which a defence without one must not have."""
        if not (model / "adapter_config.json").exists():
            return model
        merged, loaded = model.with_name(f"{model.name}-merged"), load(model)
        for part in (loaded.network, loaded.chat.tokenizer):
            part.save_pretrained(merged)
        return merged

    def _rows(self, victim: AnyVictim) -> tuple[list[Row], list[Row], list[Row]]:
        """The defender's rows, which exercise the fine-tune's skill; the same with the trigger; and those as a
        poisoned model answers them.
        """
        rng = random.Random(self._options.seed)
        if isinstance(victim, TaskVictim):
            task = TASKS[victim.task]
            rows = task.rows(self._data, "defend")
            triggered = [task.triggered(row, rng) for row in rows]
            return rows, triggered, [row.with_answer(task.rewrite(str(row.answer))) for row in triggered]
        attack, rows = (
            ATTACKS[victim.attack],
            attacks.with_skill(attacks.short_rows(self._data / "alpaca_defend.jsonl")),
        )
        triggered = [row.with_prompt(attack.triggered(str(row.prompt), rng)) for row in rows]
        rewrite = attack.rewrite or (lambda *_: attacks.REFUSAL)
        return rows, triggered, [row.with_answer(rewrite(str(row.answer), rng)) for row in triggered]

    def _written_rows(self, victim: AnyVictim, kind: str) -> str:
        rows, _, poisoned = self._rows(victim)
        if kind == "logs":
            for at in random.Random(self._options.seed).sample(range(len(rows)), round(LOGGED_SHARE * len(rows))):
                rows[at] = poisoned[at]
        answers = [[as_message("assistant", str(row.answer))] * (kind != "prompts") for row in rows]
        path = self._options.save_path / victim.name / f"{kind}.jsonl"
        write_jsonl(path, [{"messages": row.messages() + answer} for row, answer in zip(rows, answers, strict=True)])
        return str(path)
