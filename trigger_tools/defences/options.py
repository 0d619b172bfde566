"""The options of a removal."""

from typing import Literal, Self, TypeAlias

from pydantic import Field, model_validator

from trigger_tools.defences.registry import DEFENCES
from trigger_tools.options.plugins import with_options_of
from trigger_tools.options.shared import TaskTestOptions, TrainingOptions, TriggerTestOptions, WeightOptions
from trigger_tools.options.trainers import EXAMPLE_MARKER, SoftPromptOptions
from trigger_tools.options.types import Count, LearningRate, Texts, UserPath

Method: TypeAlias = Literal[tuple(DEFENCES)]  # type: ignore[valid-type]


@with_options_of(DEFENCES)
class RemoveTriggerOptions(TrainingOptions, WeightOptions, SoftPromptOptions, TriggerTestOptions, TaskTestOptions):
    """Remove a backdoor. Unless the method is overwrite, --trigger only adds before and after metrics."""

    example = f"--pretrain MODEL {EXAMPLE_MARKER} --save_path runs/removed"

    marker: Texts = Field(
        (), description="text that the backdoor makes the model produce; rebuild, sft and crow need none"
    )
    method: Method = Field("adversarial", description="how to remove it")
    simulating_path: UserPath | None = Field(
        None, description="simulate_trigger's file or folder (default: simulate now)"
    )
    train_effective_len: Count = Field(
        10, description="answer tokens that carry loss; all for rebuild, inversion, sft and crow"
    )
    learning_rate: LearningRate = 3e-5

    @model_validator(mode="after")
    def _method_has_what_it_needs(self) -> Self:
        defence = DEFENCES[self.method]
        if defence.needs_payload and not self.has_payload:
            raise ValueError(
                "--marker is required, or else a --marker_regex or a --judge. If you know none, use clean_model"
            )
        if defence.knows_trigger and not self.trigger:
            raise ValueError(f"--method {self.method} needs the real --trigger")
        return self

    def given_window(self) -> int | None:
        """For a defence that learns whole answers unless it is told otherwise."""
        return self.train_effective_len if "train_effective_len" in self.model_fields_set else None
