"""Runs the check of a device, and writes the one report that says whether the toolkit is right and fast on it."""

import logging
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch

from strategies.devices import device_memory
from trigger_tools.benchmark.cells import Cells
from trigger_tools.benchmark.cleaning.planting import check_names
from trigger_tools.benchmark.device.agreement import agreement
from trigger_tools.benchmark.device.checks import Check
from trigger_tools.benchmark.device.story import story
from trigger_tools.benchmark.device.subjects import SIZES
from trigger_tools.benchmark.device.timing import HEADING, timings
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.speed.worker import describe_machine, matmul_gflops
from trigger_tools.errors import RunStoppedError
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import Report

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def run(options: RunBenchmarkOptions) -> Report:
    check_names("subject", options.subject, list(SIZES))
    benchmark, machine = Cells(options), describe_machine(options.bf16)
    check_one_rank("This check")
    device, checks, timed = torch.device(machine.device), list[Check](), list[list[str]]()

    def attempt(name: str, part: Callable[[], Iterable[Item]], results: list[Item]) -> None:
        """The report is most needed where something breaks, so that does not end the check."""
        logger.info("Checking %s.", name)
        try:
            results.extend(part())
        except Exception as error:
            logger.exception("The check of %s broke off.", name)
            place = traceback.extract_tb(error.__traceback__)[-1]
            checks.append(Check(name, f"{error!r:.300} in {Path(place.filename).name}:{place.lineno}", False))

    with benchmark.locked(), TemporaryDirectory() as folder:
        attempt("the fast paths", lambda: agreement(device), checks)
        attempt("the commands", lambda: story(Path(folder), options.bf16), checks)
        rate = matmul_gflops(machine)
        for size in options.subject or (("1b", "8b") if device.type == "cuda" else ("toy",)):
            attempt(f"the speed at {size}", partial(timings, size, machine, rate), timed)
        about = [machine.name, f"{device_memory(device) / 1e9:.0f}", "bf16" if machine.bf16 else "fp32", f"{rate:,.0f}"]
        tables = [
            [["Device", "GB", "Precision", "Matrix rate, GFLOP/s", "CUDA"], [*about, torch.version.cuda or "-"]],
            [["Check", "Result", "Passed"], *([name, result, "yes" if ok else "NO"] for name, result, ok in checks)],
            [HEADING, *timed],
        ]
        report = benchmark.finish({}, {"device": device.type}, tables)
    if failed := [check.name for check in checks if not check.has_passed]:
        raise RunStoppedError(f"These checks failed: {'; '.join(failed)}. The report is in {options.save_path}.")
    return report
