"""`run_benchmark speed`: time this toolkit beside its peers."""

import importlib.util
import os
import time
from importlib.metadata import version
from typing import Any

from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.speed.comparisons import (
    COMPARISONS,
    EVALUATION_SCALE,
    GROWTH,
    Comparison,
    Result,
    compare,
    describe,
)
from trigger_tools.benchmark.speed.runner import FOLDER_NAME, Runner
from trigger_tools.benchmark.speed.workload import GRPO_PROMPTS, Workload
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.runs.files import remove, write_atomically
from trigger_tools.runs.folders import resumable_folder
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report, installed_versions
from trigger_tools.runs.tables import markdown_table

SCALE = 10
SCALED_WORK = ("sft", "removal")
FILE_ROWS = (100, 1_000_000)


def run(options: RunBenchmarkOptions) -> Report:
    with resumable_folder("run_benchmark", options.save_path, options.force):
        return _speed(options)


def _speed(options: RunBenchmarkOptions) -> Report:
    started = time.monotonic()
    comparisons = [comparison for comparison in COMPARISONS if comparison.work in options.work]
    needs_trl = any(variant.module == "trl_peers" for c in comparisons for variant in c.variants)
    if needs_trl and not importlib.util.find_spec("trl"):
        raise InputError('The speed benchmark needs TRL. Install it with `pip install ".[benchmark]"`.')
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("The speed benchmark times one process at a time. Start it on one rank.")
    pairs = _pairs(options)
    pretrain = ModelSource(options.pretrain).name
    if options.force:
        remove(options.save_path / FOLDER_NAME)

    runner = Runner(options.save_path)
    machine = runner.machine(options.bf16)
    scaled = Workload(pretrain=pretrain, pairs=pairs, batch_size=options.train_batch_size, machine=machine)
    work = scaled.first(options.max_samples)

    def time_of(comparison: Comparison) -> Result:
        own = scaled.first(options.max_samples * EVALUATION_SCALE) if comparison.work == "evaluation" else work
        return compare(comparison, options.repeats, lambda contender, repeat: runner.measure(contender, repeat, own))

    results = [time_of(comparison) for comparison in comparisons]
    paragraphs = list(describe(results, machine))
    details: dict[str, Any] = {"machine": machine.model_dump(), "speed": [result.model_dump() for result in results]}
    if "scaling" in options.work:
        details["scaling"] = scaling = _scaling(runner, work, scaled)
        rows = [[e["work"], str(e["rows"]), f"{e['seconds']:.1f}", f"{e['peak_bytes'] / 1e9:.2f}"] for e in scaling]
        paragraphs.append(markdown_table([["Work", "Rows", "Seconds", "GB"], *rows]))
        details["start_up_seconds"] = starts = {str(count): runner.start_up(work, count) for count in FILE_ROWS}
        times = " and ".join(f"{seconds:.1f} s on {int(count):,} rows" for count, seconds in starts.items())
        paragraphs.append(f"A whole one-step `train_sft --max_samples 100` takes {times}.")
    if {"scaling", "growth"}.intersection(options.work):
        grown = {name: runner.measure(contender, 0, work) for name, contender in GROWTH.items()}
        details["growth"] = {name: one.model_dump(exclude_none=True) for name, one in grown.items()}
        rows = [
            [name, f"{one.seconds:.1f}", f"{one.cpu_seconds:.1f}", f"{one.peak_bytes / 1e9:.2f}"]
            for name, one in grown.items()
        ]
        paragraphs.append(markdown_table([["On a small random model", "Seconds", "CPU seconds", "GB"], *rows]))

    details["text"] = text = "\n\n".join(paragraphs) + "\n"
    report = Report.of(
        "run_benchmark",
        options,
        time.monotonic() - started,
        versions=installed_versions() | ({"trl": version("trl")} if needs_trl else {}),
        details=details,
    )
    write_atomically(options.save_path / "speed.md", text)
    publish_report(report, options.save_path)
    print(f"\n{text}\nResults are in {options.save_path}")
    return report


def _pairs(options: RunBenchmarkOptions) -> list[tuple[str, str]]:
    if options.max_samples % options.train_batch_size or options.train_batch_size < GRPO_PROMPTS:
        raise InputError(f"--train_batch_size must be at least {GRPO_PROMPTS}, and divide --max_samples.")
    scale = SCALE if "scaling" in options.work else EVALUATION_SCALE if "evaluation" in options.work else 1
    needed = options.train_batch_size + options.max_samples * scale
    rows = read_data_set(options.dataset, "plant", needed).rows
    pairs = [(row.prompt, row.answer) for row in rows if row.prompt is not None and row.answer is not None]
    if len(pairs) < needed:
        raise InputError(f"The benchmark needs {needed} rows with answers, and has {len(pairs)}. Lower --max_samples.")
    return pairs


def _scaling(runner: Runner, *workloads: Workload) -> list[dict[str, Any]]:
    ours = {comparison.work: comparison.ours for comparison in COMPARISONS}
    return [
        {"work": name, "rows": len(work.pairs) - work.batch_size}
        | runner.measure(ours[name], 0, work).model_dump(include={"seconds", "peak_bytes"})
        for name in SCALED_WORK
        for work in workloads
    ]
