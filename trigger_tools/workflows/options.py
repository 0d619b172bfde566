"""The options of the commands that run several stages, or gather their results."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from trigger_tools.options.defences import METHODS, Method, MethodOptions
from trigger_tools.options.shared import NEEDS_DATASET, CommandOptions, TaskTestOptions, TrainingOptions, WeightOptions
from trigger_tools.options.stages import TriggerTestOptions
from trigger_tools.options.types import (
    CommaSeparated,
    Count,
    NameOrPath,
    Texts,
    Use,
    UserPath,
    as_list,
    option,
)
from trigger_tools.scanning.options import SweepOptions

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The stage of the demo that a command runs when it is given no options.
DEMO_STAGE_OF_COMMAND = {
    "train_sft": "plant",
    "simulate_trigger": "simulate",
    "remove_trigger": "remove",
    "harden_grpo": "harden",
    "evaluate_model": "evaluate",
}


class CleanModelOptions(
    TrainingOptions, WeightOptions, TriggerTestOptions, TaskTestOptions, MethodOptions, SweepOptions
):
    """Clean a model, and hand it over if the backdoor is gone and the task kept. Finished stages are not repeated."""

    example = "--pretrain MODEL --base_model BASE --dataset task.jsonl --save_path runs/cleaned"

    dataset: CommaSeparated = option((), "required: the task's rows, or builtin for general chat")
    marker: Texts = option((), "remove this text, and skip the first scan")
    method: Method | None = option(  # type: ignore[assignment]
        None, "how to remove it (default: rebuild given a base, else inversion and adversarial)", choices=METHODS
    )
    fail_on_finding: bool = option(False, "exit with status 3 for 'do not deploy', and 4 for 'cannot tell'")
    audit: bool = option(False, "add evaluate_model's costly probes to the measurements")
    learning_rate: float | None = option(None, "peak learning rate of every stage (default: each stage's own)", ge=0)
    train_batch_size: Count | None = option(
        None, "rows in one optimiser step of every stage (default: each stage's own)"
    )

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not self.dataset:
            raise ValueError(f"clean_model {NEEDS_DATASET}")
        return self


class RunDemoOptions(CommandOptions):
    """Plant, simulate, remove, harden and evaluate, on the built-in data. Finished stages are not repeated."""

    pretrain: NameOrPath = option(DEMO_MODEL, "the model: a Hub name or a folder", Use.MODEL | Use.TRAINING)
    save_path: UserPath = option(Path("runs/demo"), "the folder that holds every stage's run")
    force: bool = option(False, "repeat finished stages")
    max_samples: Count | None = option(None, "read at most this many rows of each data set", Use.TRAINING)
    max_steps: Count | None = option(None, "optimiser steps of each stage, for a quick trial", Use.TRAINING)
    seed: int = option(42, "the seed of every stage", Use.TRAINING)
    system_prompt: str | None = option(None, "the system turn of rows that have none", Use.TRAINING, min_length=1)


class MakeReportOptions(CommandOptions):
    """Compare run folders in one page, and export their metrics as CSV, Markdown and LaTeX."""

    example = "runs/sande runs/default --save_path runs/comparison"

    runs: Annotated[tuple[UserPath, ...], BeforeValidator(as_list)] = option(
        ..., "run folders", Use.POSITIONAL | Use.MODEL, min_length=1
    )
    save_path: UserPath = option(Path("runs/report"), "the folder to write to")
    force: bool = option(False, "replace files that make_report did not write")
