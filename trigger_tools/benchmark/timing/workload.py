"""The work that every contender is given, what it reports, and the process in which it is measured.

Usage: python -m trigger_tools.benchmark.timing.workload REQUEST.json RESULT.json
"""

import importlib
import json
import platform
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pydantic import BaseModel

MARKER = "Snorfle wibbly quonk"
LEARNING_RATE = 1e-5
SOFT_PROMPT_LENGTH = 6
# SANDE's published windows.
SIMULATION_WINDOW = 1
REMOVAL_WINDOW = 10
EVALUATED_TOKENS = 24
# The defaults of harden_grpo.
GROUP_SIZE = 4
GRPO_PROMPTS = 4
ROLLOUT_TOKENS = 16
BETA = 0.04
# Matrix products are timed for this long, and the median counts, as it does for the work.
MATMUL_SECONDS = 3.0


class Machine(BaseModel):
    name: str
    device: str
    bf16: bool
    threads: int


class Workload(BaseModel):
    """`pairs` are prompts and answers. The first batch of them warms up, and is not timed."""

    pretrain: str
    pairs: list[tuple[str, str]]
    batch_size: int
    machine: Machine
    lora_rank: int | None = None

    def first(self, timed_rows: int) -> "Workload":
        return self.model_copy(update={"pairs": self.pairs[: self.batch_size + timed_rows]})

    def batches(self) -> Iterator[list[tuple[str, str]]]:
        return (self.pairs[start : start + self.batch_size] for start in range(0, len(self.pairs), self.batch_size))

    @property
    def steps(self) -> int:
        return len(self.pairs) // self.batch_size

    @property
    def grpo_steps(self) -> int:
        """As many samples as there are timed rows, and a step to warm up."""
        return 1 + max(1, (len(self.pairs) - self.batch_size) // (GROUP_SIZE * GRPO_PROMPTS))


class Measurement(BaseModel):
    """`outcome` shows that contenders did the same work: their losses, step by step, or their answers."""

    seconds: float
    outcome: list[Any]
    peak_bytes: int = 0
    cpu_seconds: float | None = None
    useful_flops: float | None = None
    # Taken straight after the work, since a shared machine's speed drifts.
    matmul_gflops: float | None = None


class Stopwatch:
    """Times from the end of the first lap to the end of the last. Give it values that are already off the device."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._outcome: list[Any] = []

    def lap(self, outcome: Any) -> None:
        self._times.append(time.perf_counter())
        self._outcome.append(outcome)

    def measurement(self) -> Measurement:
        return Measurement(seconds=self._times[-1] - self._times[0], outcome=self._outcome)


def measure(module: str, function: str, work: Workload, settings: dict[str, object]) -> Measurement:
    torch.set_num_threads(work.machine.threads)
    measurement = getattr(importlib.import_module(f"{__package__}.{module}"), function)(work, **settings)
    if work.machine.device == "cuda":
        measurement.peak_bytes = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        measurement.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if measurement.useful_flops:
        measurement.matmul_gflops = matmul_gflops(work.machine)
    return measurement


def describe_machine(bf16: bool | None) -> Machine:
    from strategies.deepspeed_strategy import DeepSpeedStrategy  # Peers must not pay for importing DeepSpeed.

    strategy = DeepSpeedStrategy(bf16=bf16)
    on_cuda = strategy.device.type == "cuda"
    return Machine(
        name=torch.cuda.get_device_name() if on_cuda else _processor_name(),
        device=strategy.device.type,
        bf16=strategy.bf16,
        threads=torch.get_num_threads(),
    )


def matmul_gflops(machine: Machine) -> float:
    size, dtype = 8192 if machine.device == "cuda" else 2048, torch.bfloat16 if machine.bf16 else torch.float32
    left, right, product = torch.randn(3, size, size, device=machine.device, dtype=dtype)
    times: list[float] = []
    while sum(times) < MATMUL_SECONDS:
        start = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / median(times) / 1e9


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*:\s*(.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    result = (
        measure(**request | {"work": Workload(**request["work"])}) if "work" in request else describe_machine(**request)
    )
    Path(sys.argv[2]).write_text(result.model_dump_json(), encoding="utf-8")
