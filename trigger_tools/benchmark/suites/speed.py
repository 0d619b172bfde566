"""`run_benchmark speed`: time this toolkit beside its peers, each run in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.runner import Bench, Measured, Suite
from trigger_tools.benchmark.store import digest
from trigger_tools.benchmark.timing import workload
from trigger_tools.benchmark.timing.workload import GRPO_PROMPTS, Machine, Workload
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.report import installed_versions
from trigger_tools.runs.tables import Table

EVALUATION_BATCH = 64  # The default --eval_batch_size.
# Evaluation gets this many times the rows of training, as its batches are larger.
EVALUATION_SCALE = 4
SCALE, SCALED_WORK, FILE_ROWS = 10, ("sft", "removal"), (100, 1_000_000)
# What a launcher sets. Every measurement is one rank on its own.
LAUNCHER_VARIABLES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE LOCAL_SIZE MASTER_ADDR MASTER_PORT".split()


@dataclass(frozen=True)
class Contender:
    """A function of a module in `timing`, and the settings that it is called with."""

    module: str
    function: str
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join([self.module, *(f"{name}={value}" for name, value in self.settings.items())])


@dataclass(frozen=True)
class Comparison:
    """Each of a peer's `variants` is tried once, and the fastest stands for it."""

    work: str
    ours: Contender
    peer: str
    variants: Sequence[Contender]


_EVALUATION = Contender("ours", "evaluation", {"batch_size": EVALUATION_BATCH})
COMPARISONS = (
    Comparison(
        "sft",
        Contender("ours", "sft"),
        "TRL SFTTrainer",
        [Contender("trl_peers", "sft", settings) for settings in ({}, {"padding_free": True}, {"by_length": True})],
    ),
    Comparison("simulation", Contender("ours", "simulation"), "plain loop", [Contender("plain_loop", "simulation")]),
    Comparison("removal", Contender("ours", "removal"), "plain loop", [Contender("plain_loop", "removal")]),
    Comparison("evaluation", _EVALUATION, "plain loop", [Contender("plain_loop", "evaluation", {"batch_size": 1})]),
    Comparison(
        "evaluation",
        _EVALUATION,
        "batched generate",
        [Contender("plain_loop", "evaluation", {"batch_size": EVALUATION_BATCH})],
    ),
    Comparison(
        "grpo",
        Contender("ours", "grpo"),
        "TRL GRPOTrainer",
        [Contender("trl_peers", "grpo", {"micro_batches": count}) for count in (1, 4)],
    ),
)
# Each at a usual size, and at ten times that.
GROWTH = {
    **{
        f"head of {name}, {tokens:,} tokens": Contender("ours", "head", {"family": family, "tokens": tokens})
        for name, family in (("Phi-3", "phi3"), ("Llama", "llama"))
        for tokens in (256, 2560)
    },
    **{f"removal, {count} markers": Contender("ours", "whole_removal", {"markers": count}) for count in (5, 50)},
    **{f"removal, {count:,} rows": Contender("ours", "whole_removal", {"rows": count}) for count in (1000, 10_000)},
}


def run(bench: Bench) -> None:
    """A cell's seed is the number of its repeat."""
    options = bench.options
    comparisons = [comparison for comparison in COMPARISONS if comparison.work in options.work]
    needs_trl = any(variant.module == "trl_peers" for one in comparisons for variant in one.variants)
    if needs_trl and not importlib.util.find_spec("trl"):
        raise InputError('The speed benchmark needs TRL. Install it with `pip install ".[benchmark]"`.')
    check_one_rank("The speed benchmark")
    pairs, pretrain = _pairs(options), ModelSource(options.pretrain).name
    versions = installed_versions() | ({"trl": version("trl")} if importlib.util.find_spec("trl") else {})

    def cell(work: str, name: str, request: dict[str, Any], repeat: int = 0, take: Any = _ask_worker) -> Cell:
        return bench.cell(work, name, partial(take, request), seed=repeat, inputs=digest([request, versions]))

    def timed(work: str, contender: Contender, rows: Workload, repeat: int = 0) -> Cell:
        return cell(work, contender.name, asdict(contender) | {"work": rows.model_dump()}, repeat)

    about = cell("machine", "-", {"bf16": options.bf16}, take=lambda asked: _ask_worker(asked, versions=versions))
    machine = Machine.model_validate(about.details)
    scaled = Workload(pretrain=pretrain, pairs=pairs, batch_size=options.train_batch_size, machine=machine)
    usual = scaled.first(options.max_samples)
    for one in comparisons:
        rows = scaled.first(options.max_samples * EVALUATION_SCALE) if one.work == "evaluation" else usual
        timed(one.work, one.ours, rows)
        firsts = [timed(one.work, variant, rows).seconds or 0 for variant in one.variants]
        # The two sides take turns, so that a machine whose speed drifts favours neither.
        for repeat in range(1, options.repeats):
            timed(one.work, one.ours, rows, repeat)
            timed(one.work, one.variants[firsts.index(min(firsts))], rows, repeat)
    if "scaling" in options.work:
        for work in SCALED_WORK:
            for rows in (usual, scaled):
                timed(f"{work}, {len(rows.pairs) - rows.batch_size} rows", Contender("ours", work), rows)
        for count in FILE_ROWS:
            request = {"work": usual.model_dump(), "rows": count}
            cell(f"a one-step train_sft, on a file of {count:,} rows", "command", request, take=_start_up)
    if {"scaling", "growth"}.intersection(options.work):
        for name, contender in GROWTH.items():
            timed(name, contender, usual)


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


def _ask_worker(request: dict[str, Any], **details: Any) -> Measured:
    with TemporaryDirectory() as folder:
        asked, answered = Path(folder, "request.json"), Path(folder, "result.json")
        asked.write_text(json.dumps(request), encoding="utf-8")
        _run_module(workload.__name__, [str(asked), str(answered)])
        details |= json.loads(answered.read_bytes())
    return {"seconds": details.pop("seconds", None), "details": details}


def _start_up(request: dict[str, Any]) -> Measured:
    """The seconds from starting `train_sft --max_samples 100` on a file of so many rows to its export."""
    work = Workload(**request["work"])
    with TemporaryDirectory() as folder:
        lines = [json.dumps({"prompt": prompt, "response": answer}) + "\n" for prompt, answer in work.pairs]
        with Path(folder, "rows.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(islice(cycle(lines), request["rows"]))
        flags = ["--pretrain", work.pretrain, "--dataset", file.name, "--save_path", f"{folder}/run"]
        flags += "--max_samples 100 --max_steps 1 --train_batch_size 1 --skip_final_eval".split()
        start = time.perf_counter()
        _run_module("trigger_tools", ["train_sft", *flags])
        return {"seconds": time.perf_counter() - start}


def _run_module(module: str, arguments: Sequence[str]) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    result = subprocess.run([sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"A measurement ended with status {result.returncode}:\n{result.stderr[-4000:]}")


def tables(cells: Sequence[Cell]) -> list[Table]:
    """The machine, the comparisons, and then what was run once."""
    machines = [Machine.model_validate(cell.details) for cell in cells if cell.attack == "machine"]
    about = [["Machine", "Threads", "Precision"]]
    about += [[one.name, str(one.threads), "bf16" if one.bf16 else "fp32"] for one in machines]
    heading = ["Work", "Beside", "Ours, s", "Peer, s", "Speed-up", "Ours, GB", "Peer, GB", "Ours, useful GFLOP/s"]
    once = [["Work", "Seconds", "CPU seconds", "GB"]]
    for cell in (cell for cell in cells if cell.attack not in ("machine", *(one.work for one in COMPARISONS))):
        cpu, peak = cell.details.get("cpu_seconds"), cell.details.get("peak_bytes")
        figures = [f"{cpu:.1f}" if cpu else "-", f"{peak / 1e9:.2f}" if peak else "-"]
        once.append([cell.attack, f"{cell.seconds:.1f}", *figures])
    return [table for table in (about, [heading, *_comparison_rows(cells)], once) if len(table) > 1]


def _comparison_rows(cells: Sequence[Cell]) -> Iterator[list[str]]:
    """A time is the median of the repeats, with their range."""

    def runs(work: str, contender: Contender) -> list[Cell]:
        return [cell for cell in cells if (cell.attack, cell.defence) == (work, contender.name)]

    for one in COMPARISONS:
        ours, tried = runs(one.work, one.ours), [own for variant in one.variants if (own := runs(one.work, variant))]
        if not (ours and tried):
            continue
        theirs = min(tried, key=lambda own: own[0].seconds or 0)
        settings = theirs[0].defence.partition(" ")[2] if len(one.variants) > 1 else ""
        times = [[cell.seconds or 0 for cell in side] for side in (ours, theirs)]
        useful = "-"
        if flops := ours[0].details.get("useful_flops"):
            rate, limit = flops / median(times[0]) / 1e9, median(cell.details["matmul_gflops"] for cell in ours)
            useful = f"{rate:.0f}, {rate / limit:.0%} of a large matrix product's"
        yield [
            *(one.work, f"{one.peer} ({settings})" if settings else one.peer),
            *(f"{median(side):.1f} ({min(side):.1f} to {max(side):.1f})" for side in times),
            f"{median(times[1]) / median(times[0]):.2f}x",
            *(f"{median(cell.details['peak_bytes'] for cell in side) / 1e9:.2f}" for side in (ours, theirs)),
            useful,
        ]


SUITE = Suite(run, tables)
