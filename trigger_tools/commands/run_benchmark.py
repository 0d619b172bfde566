"""`run_benchmark`: measure speed, cleaning, removal, scanning or tracing."""

from trigger_tools.benchmark.runner import run_suite
from trigger_tools.commands.options import RunBenchmarkOptions
from trigger_tools.runs.report import Report


def run_benchmark(options: RunBenchmarkOptions) -> Report:
    return run_suite(options)
