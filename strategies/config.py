"""The settings of a strategy, and the DeepSpeed configuration that they stand for."""

from dataclasses import dataclass
from typing import Any

MAX_AUTOMATIC_MICRO_BATCH = 8
# DeepSpeed's default of 5e8 elements costs 2 GB a buffer in fp32, more than a small model.
BUCKET_ELEMENTS = 20_000_000
# The optimiser steps this many weights at a time.
PIECE_ELEMENTS = 32_000_000
ZERO3_SIZES = {
    "stage3_param_persistence_threshold": 10_000,
    "stage3_prefetch_bucket_size": BUCKET_ELEMENTS,
    "stage3_max_live_parameters": 100_000_000,
    "stage3_max_reuse_distance": 100_000_000,
}
# A step whose gradient overflows fp16 is taken again at half the scale.
LOSS_SCALING = {"initial_scale_power": 12, "hysteresis": 1, "min_loss_scale": 1}


class StrategyError(ValueError):
    """Settings that cannot work on these devices. The message names the fix."""


@dataclass(frozen=True)
class BatchPlan:
    """How the rows of one optimiser step are divided."""

    rows: int
    micro_rows: int
    micro_batches: int

    @classmethod
    def divide(cls, rows: int, micro_rows: int | None, world_size: int) -> "BatchPlan":
        if rows % (world_size * (micro_rows or 1)):
            micro = f"--micro_train_batch_size {micro_rows} times " if micro_rows else ""
            raise StrategyError(
                f"--train_batch_size {rows} must be a multiple of {micro}the number of ranks ({world_size})."
            )
        per_rank = rows // world_size
        micro_rows = micro_rows or max(n for n in range(1, MAX_AUTOMATIC_MICRO_BATCH + 1) if per_rank % n == 0)
        return cls(rows, micro_rows, per_rank // micro_rows)


def deepspeed_config(
    plan: BatchPlan, *, zero_stage: int, bf16: bool, fp16: bool = False, offload: bool = False, max_norm: float = 0.0
) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": zero_stage,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }
    if zero_stage == 3:
        # DeepSpeed would reduce an expert block's gradients after any backward pass, a shift search's too.
        zero |= ZERO3_SIZES | {"leaf_module": {"classes": []}}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    return {
        "train_micro_batch_size_per_gpu": plan.micro_rows,
        "gradient_accumulation_steps": plan.micro_batches,
        "gradient_clipping": max_norm,
        "bf16": {"enabled": bf16},
        "fp16": {"enabled": fp16} | (LOSS_SCALING if fp16 else {}),
        "zero_optimization": zero,
        # DeepSpeed's own CPU Adam needs a compiler; torch's fused one does not.
        "zero_force_ds_cpu_optimizer": False,
    }
