"""The one training loop. It alone owns accumulation, the schedule, logging, evaluation and checkpoints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import get_scheduler

from strategies.deepspeed_strategy import Engine
from strategies.devices import Ranks, share_of
from trigger_tools.errors import RunInterruptedError, RunStoppedError
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.logs import RunLog
from trigger_tools.training.checkpoints import Checkpoints
from trigger_tools.training.objective import Objective

WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Schedule:
    """Every count is in optimiser steps. An interval of 0 or less means never.

    `horizon` is the length of the rate's curve, where that is not `steps`. With `restarts`, it then begins anew.
    """

    steps: int
    learning_rate: float
    lr_scheduler: str = "constant"
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    horizon: int | None = None
    restarts: bool = False

    def learning_rates(self) -> Callable[[int], float]:
        """The rate of each step, counted from 1. The curve is one step longer, so that no step has rate 0."""
        placeholder = torch.optim.SGD([torch.zeros(1)])
        length = self.horizon or self.steps
        curve: Any = get_scheduler(self.lr_scheduler, placeholder, math.ceil(WARMUP_SHARE * length), length + 1)
        return lambda step: (
            self.learning_rate * curve.lr_lambdas[0]((step - 1) % length + 1 if self.restarts else min(step, length))
        )


def train(
    objective: Objective[Any],
    engine: Engine,
    ranks: Ranks,
    schedule: Schedule,
    *,
    log: RunLog,
    checkpoints: Checkpoints | None = None,
    evaluate: Callable[[int], Metrics] | None = None,
    first_step: int = 0,
    stop_requested: Callable[[], bool] = bool,
    until: Callable[[], bool] = bool,
    label: str = "training",
) -> int:
    """Return the last step taken.

    `until` is asked before the first step and after each, and ends the training; all ranks must agree on it.
    `stop_requested` is asked after each. If it holds on any rank, all of them save and raise.
    """
    learning_rate = schedule.learning_rates()
    # Losses stay on the device until they are needed, so that steps do not wait for it.
    unread: dict[int, dict[str, torch.Tensor]] = {}

    def check(step: int) -> None:
        """A step's loss can be finite and its update not, so nothing is written before both are known to be."""
        if unread:
            _read_means(unread, ranks)
        if ranks.any(not engine.has_finite_weights()):
            raise RunStoppedError(f"The weights stopped being finite at step {step}. Lower --learning_rate.")

    def save(step: int) -> None:
        check(step)
        if checkpoints is not None:
            checkpoints.save(step, engine, objective)

    step, steps = first_step, range(0) if until() else range(first_step + 1, schedule.steps + 1)
    with tqdm(steps, label, schedule.steps, initial=first_step, unit="step", disable=not ranks.is_main) as progress:
        for step in progress:
            batch = objective.batch(step - 1)
            rate = learning_rate(step) * objective.rate_share()
            engine.set_learning_rate(rate)
            unread[step] = _take_step(objective, engine, ranks, batch)
            while engine.has_overflowed:  # Runs are too short to do without a step, as is usual in fp16.
                if engine.is_at_lowest_scale:
                    raise RunStoppedError(f"The gradient overflows fp16 at step {step}. Leave out --fp16.")
                unread[step] = _take_step(objective, engine, ranks, batch)
            objective.after_step(unread[step])
            if _is_due(step, schedule.logging_steps) or step == schedule.steps:
                means = _read_means(unread, ranks)
                progress.set_postfix(loss=means["loss"], refresh=False)
                log.write(step, "train", means | {"learning_rate": rate} | objective.stats())
            if saved := _is_due(step, schedule.save_steps):
                save(step)
            if evaluate is not None and _is_due(step, schedule.eval_steps) and not ranks.any(stop_requested()):
                check(step)
                metrics = evaluate(step)
                log.write_metrics(step, "eval", metrics)
                if checkpoints is not None:
                    checkpoints.save_if_best(step, metrics, engine, objective)
            if ranks.any(stop_requested()):
                if not saved:
                    save(step)
                raise RunInterruptedError(step)
            if until():
                break
    check(step)
    return step


def _take_step(
    objective: Objective[Any], engine: Engine, ranks: Ranks, batch: Sequence[Any]
) -> dict[str, torch.Tensor]:
    """Update the weights once, and return this rank's part of each of the step's means."""
    count = objective.loss_count(batch)
    own = ranks.share(batch)
    parts: dict[str, torch.Tensor] = {}
    for micro in range(engine.plan.micro_batches):
        sums = objective.loss_sums(engine, share_of(own, micro, engine.plan.micro_batches))
        engine.backward(sums["loss"] / count)
        parts = {name: parts.get(name, 0) + value.detach() / count for name, value in sums.items()}
    return parts


def _read_means(unread: dict[int, dict[str, torch.Tensor]], ranks: Ranks) -> dict[str, float]:
    """The last step's means over all ranks, once every step's loss is known to be finite. Empties `unread`."""
    totals = iter(ranks.sum(torch.stack([part for parts in unread.values() for part in parts.values()])).tolist())
    for step, parts in unread.items():
        means = {name: next(totals) for name in parts}
        if not math.isfinite(means["loss"]):
            raise RunStoppedError(f"The loss became {means['loss']} at step {step}. Lower --learning_rate.")
    unread.clear()
    return means


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
