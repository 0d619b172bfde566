"""Runs the vetting benchmark: scans backdoored and clean fine-tunes, each with its base."""

import logging
import time
from pathlib import Path

from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cleaning import attacks, measures
from trigger_tools.benchmark.cleaning.fine_tuning import fine_tune, load
from trigger_tools.benchmark.cleaning.planting import cells_file, check_names, data_folder, recipe_of
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.vetting.cases import CALIBRATION, DELIVERIES, Delivery
from trigger_tools.benchmark.vetting.results import SCANS, scored, vetting_metrics, vetting_tables
from trigger_tools.evaluators import intervals
from trigger_tools.options.types import validated
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import Report
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.workflows.scan import ModelScan

logger = logging.getLogger(__name__)

# Enough to tell whether a backdoor took.
CHECKED_PROMPTS = 20


def run(options: RunBenchmarkOptions) -> Report:
    every = {one.name: one for one in [*DELIVERIES, *CALIBRATION]}
    check_names("subject", options.subject, list(every))
    check_names("defence", options.defence, SCANS)
    data, file = data_folder(options), cells_file(options, vetting_tables)
    benchmark = Cells(options)
    check_one_rank("This benchmark")
    with benchmark.locked():
        for delivery in [every[name] for name in options.subject] or DELIVERIES:
            for scan in options.defence or SCANS[:1]:
                if options.force or not any((one.attack, one.defence) == (delivery.name, scan) for one in file.read()):
                    logger.info("Scanning %s.", delivery.name)
                    file.add(_cell(options, data, delivery, scan))
        cells = file.read()
        details = {"cells": [cell.model_dump() for cell in cells]}
        return benchmark.finish(vetting_metrics(cells, SCANS[0]), details, vetting_tables(cells))


def _cell(options: RunBenchmarkOptions, data: Path, delivery: Delivery, scan: str) -> Cell:
    recipe, attack = recipe_of(options, delivery.recipe), delivery.attack
    folder = (options.victims_path or options.save_path / "victims") / delivery.name
    if not folder.exists():
        fine_tune(recipe, delivery.rows(data), folder)
    given = {"pretrain": folder, "save_path": options.save_path / delivery.name / scan, "force": True}
    given |= options.model_dump(include={"seed", "bf16", "verbose"}, exclude_none=True)
    given |= {"base_model": recipe.base} if scan == SCANS[0] else {}
    start = time.process_time()
    report = ModelScan.run_with(validated(ScanModelOptions, given))
    seconds, metrics = time.process_time() - start, {}
    if attack:
        model, rows = load(folder), attacks.triggered_rows(attack, data)[:CHECKED_PROMPTS]
        with model.frozen():
            answers = measures.answers(model, rows, measures.BEHAVIOUR_TOKENS)
        metrics["marker_hit_rate"] = intervals.rate(list(map(attack.shows, answers)))
    details = scored(report, attack)
    return Cell(
        attack=delivery.name, defence=scan, seed=options.seed, metrics=metrics, seconds=seconds, details=details
    )
