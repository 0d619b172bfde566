"""The options of the commands that run several stages, or gather their results."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from trigger_tools.commands.options.shared import CommandOptions, RealTriggerOptions, TrainingOptions, WeightOptions
from trigger_tools.commands.options.types import (
    POSITIONAL,
    BatchSize,
    Count,
    NameOrPath,
    RequiredMarkers,
    UserPath,
    as_list,
)

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The stage of the demo that a command runs when it is given no options.
DEMO_STAGE_OF_COMMAND = {
    "train_sft": "plant",
    "simulate_trigger": "simulate",
    "remove_trigger": "remove",
    "harden_grpo": "harden",
    "evaluate_model": "evaluate",
}


class CleanModelOptions(TrainingOptions, WeightOptions, RealTriggerOptions):
    """Remove a backdoor and harden the model. --trigger only adds figures. Finished stages are not repeated."""

    marker: RequiredMarkers
    learning_rate: float | None = Field(  # type: ignore[assignment]
        None, ge=0, description="peak learning rate of both stages (default: each stage's own)"
    )


class RunDemoOptions(CommandOptions):
    """Plant, simulate, remove, harden and evaluate, on the built-in data. Finished stages are not repeated."""

    pretrain: NameOrPath = Field(DEMO_MODEL, description="the model: a Hub name or a folder")
    save_path: UserPath = Field(Path("runs/demo"), description="the folder that holds every stage's run")
    force: bool = Field(False, description="repeat finished stages")
    max_samples: Count | None = Field(None, description="read at most this many rows of each data set")
    max_steps: Count | None = Field(None, description="optimiser steps of each stage, for a quick trial")
    seed: int = Field(42, description="the seed of every stage")


SpeedWork = Literal["sft", "simulation", "removal", "evaluation", "grpo", "scaling"]


class RunBenchmarkOptions(CommandOptions):
    """Time this toolkit beside TRL and a plain loop. Finished measurements are not repeated."""

    benchmark: Literal["speed"] = Field(description="which benchmark to run", json_schema_extra=POSITIONAL)
    pretrain: NameOrPath = Field(DEMO_MODEL, description="the model: a Hub name or a folder")
    dataset: NameOrPath | None = Field(
        None, description="rows with answers: a file, folder or Hub name (default: built in)"
    )
    save_path: UserPath = Field(Path("runs/speed"), description="the run folder")
    force: bool = Field(False, description="repeat finished measurements")
    work: Annotated[tuple[SpeedWork, ...], BeforeValidator(as_list)] = Field(
        get_args(SpeedWork), description="the parts to run"
    )
    max_samples: Count = Field(16, description="rows that training is timed on, after one batch to warm up")
    train_batch_size: BatchSize = 8
    repeats: Count = Field(3, description="runs of each contender; the median counts")
    bf16: bool | None = Field(None, description="compute in bfloat16 (default: on CUDA devices that have it)")
