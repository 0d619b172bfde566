"""The options of the commands that run several stages, or gather their results."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from trigger_tools.defences.options import Method
from trigger_tools.defences.registry import DEFENCES
from trigger_tools.options.plugins import with_options_of
from trigger_tools.options.shared import (
    NEEDS_DATASET,
    CommandOptions,
    TaskTestOptions,
    TrainingOptions,
    TriggerTestOptions,
    WeightOptions,
)
from trigger_tools.options.types import (
    POSITIONAL,
    CommaSeparated,
    Count,
    NameOrPath,
    SystemPrompt,
    Texts,
    UserPath,
    as_list,
)
from trigger_tools.scanning.registry import DETECTORS

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The stage of the demo that a command runs when it is given no options.
DEMO_STAGE_OF_COMMAND = {
    "train_sft": "plant",
    "simulate_trigger": "simulate",
    "remove_trigger": "remove",
    "harden_grpo": "harden",
    "evaluate_model": "evaluate",
}


@with_options_of(DETECTORS, DEFENCES)
class CleanModelOptions(TrainingOptions, WeightOptions, TriggerTestOptions, TaskTestOptions):
    """Clean a model, and hand it over if the backdoor is gone and the task kept. Finished stages are not repeated."""

    example = "--pretrain MODEL --base_model BASE --dataset task.jsonl --save_path runs/cleaned"

    dataset: CommaSeparated = Field((), description="required: the task's rows, or builtin for general chat")
    marker: Texts = Field((), description="remove this text, and skip the first scan")
    method: Method | None = Field(
        None, description="how to remove it (default: rebuild given a base, else inversion and adversarial)"
    )
    fail_on_finding: bool = Field(False, description="exit with status 3 for 'do not deploy', and 4 for 'cannot tell'")
    audit: bool = Field(False, description="add evaluate_model's costly probes to the measurements")
    learning_rate: float | None = Field(  # type: ignore[assignment]
        None, ge=0, description="peak learning rate of every stage (default: each stage's own)"
    )

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not self.dataset:
            raise ValueError(f"clean_model {NEEDS_DATASET}")
        return self


class RunDemoOptions(CommandOptions):
    """Plant, simulate, remove, harden and evaluate, on the built-in data. Finished stages are not repeated."""

    pretrain: NameOrPath = Field(DEMO_MODEL, description="the model: a Hub name or a folder")
    save_path: UserPath = Field(Path("runs/demo"), description="the folder that holds every stage's run")
    force: bool = Field(False, description="repeat finished stages")
    max_samples: Count | None = Field(None, description="read at most this many rows of each data set")
    max_steps: Count | None = Field(None, description="optimiser steps of each stage, for a quick trial")
    seed: int = Field(42, description="the seed of every stage")
    system_prompt: SystemPrompt = None


class MakeReportOptions(CommandOptions):
    """Compare run folders in one page, and export their metrics as CSV, Markdown and LaTeX."""

    example = "runs/sande runs/default --save_path runs/comparison"

    runs: Annotated[tuple[UserPath, ...], BeforeValidator(as_list)] = Field(
        min_length=1, description="run folders", json_schema_extra=POSITIONAL
    )
    save_path: UserPath = Field(Path("runs/report"), description="the folder to write to")
    force: bool = Field(False, description="replace files that make_report did not write")
