"""`run_benchmark`: measure speed, removal or scanning."""

import importlib

from trigger_tools.commands.options import RunBenchmarkOptions
from trigger_tools.reporting.report import Report


def run_benchmark(options: RunBenchmarkOptions) -> Report:
    return importlib.import_module(f"trigger_tools.commands.benchmarks.{options.benchmark}").run(options)
