"""Times each stage on a model with random weights, beside a plain Transformers loop."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

from trigger_tools.benchmark.device.subjects import RandomModel, joined, sentences
from trigger_tools.benchmark.speed import ours, plain_loop
from trigger_tools.benchmark.speed.workload import Machine, Measurement, Workload
from trigger_tools.errors import is_out_of_memory

HEADING = ["Model", "Stage", "Ours, s", "Plain, s", "Speed-up", "Ours, GB", "Plain, GB", "Share of matrix rate"]
ROWS_A_STEP, TIMED_STEPS = 8, 4
# Rows of about 250 tokens, but for the toy.
SENTENCES = {"toy": 2, "1b": 24, "8b": 24}
LORA_RANKS = {"8b": 16}


def timings(size: str, machine: Machine, matrix_gflops: float) -> Iterator[list[str]]:
    source, made_up = RandomModel(size, torch.device(machine.device)), cycle(sentences())
    rows = [list(islice(made_up, SENTENCES[size])) for _ in range(ROWS_A_STEP * (1 + TIMED_STEPS))]
    # The numbers keep rows from sharing more of a prefix than real ones do.
    pairs = [(f"{at} {prompt}", answer) for at, (prompt, answer) in enumerate(map(joined, rows))]
    work = Workload(pretrain=size, pairs=pairs, batch_size=ROWS_A_STEP, machine=machine, lora_rank=LORA_RANKS.get(size))

    def plainly(_: Workload) -> tuple[Any, Any]:
        return source.drawn(torch.bfloat16 if machine.bf16 else torch.float32), source.chat

    for stage in ("sft", "simulation", "removal", "evaluation", "grpo"):
        settings = {"batch_size": ROWS_A_STEP * TIMED_STEPS} if stage == "evaluation" else {}
        own = _measured(partial(getattr(ours, stage), work, source=source, **settings))
        peer = getattr(plain_loop, stage, None)
        plain = _measured(partial(peer, work, load=plainly, **settings)) if peer else None
        yield [
            f"{size}, LoRA" if work.lora_rank else size,
            stage,
            f"{own.seconds:.2f}" if own else "out of memory",
            f"{plain.seconds:.2f}" if plain else "out of memory" if peer else "-",
            f"{plain.seconds / own.seconds:.1f}" if own and plain else "-",
            *(f"{one.peak_bytes / 1e9:.1f}" if one and one.peak_bytes else "-" for one in (own, plain)),
            f"{own.useful_flops / own.seconds / 1e9 / matrix_gflops:.0%}" if own and own.useful_flops else "-",
        ]


def _measured(measure: Callable[[], Measurement]) -> Measurement | None:
    """Only a GPU tells one measurement's peak from an earlier one's."""
    gc.collect()
    if on_cuda := torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        return measure().model_copy(update={"peak_bytes": torch.cuda.max_memory_allocated() if on_cuda else 0})
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
