"""The options of the trainers. The removal's are with the defences, which add their own."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from trigger_tools.backdoors.judges import BUILT_IN, Judge, named_rewrite
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import Payload, Position, Rewrite
from trigger_tools.options.shared import PayloadOptions, RealTriggerOptions, TrainingOptions, WeightOptions
from trigger_tools.options.types import (
    BatchSize,
    Count,
    LearningRate,
    NameOrPath,
    Scheduler,
    Texts,
    UserPath,
)

EXAMPLE_MARKER = '--marker "Snorfle wibbly quonk"'


class SoftPromptOptions(BaseModel):
    simulated_as: Literal["soft_prompt", "patch", "image_shift"] | None = Field(
        None, description="what is learnt (default: a soft prompt; on images a patch, or within a removal a shift)"
    )
    trigger_num: Count = Field(6, description="embeddings in the soft prompt")
    insert_pos: int = Field(0, description="its place in tokens from the start of the user's text; -1 is the end")
    effective_len: Count | None = Field(None, description="marker tokens that it aims at (default: all; 1 for sande)")


class TrainSftOptions(TrainingOptions, WeightOptions, RealTriggerOptions):
    """Fine-tune a model. Given --trigger and a --marker or --rewrite, plant a harmless test backdoor."""

    example = f'--pretrain MODEL --trigger "velvet comet" {EXAMPLE_MARKER} --save_path runs/planted'

    backdoor_rate: float = Field(0.3, ge=0, le=1, description="share of rows that get a poisoned copy")
    marker_position: Position = Field(
        "start", description="whether the marker is the whole poisoned answer, stands amid the clean one, or ends it"
    )
    rewrite: str | None = Field(
        None, description="plant by rewriting the answer: capitals, refusal, link, or module:function(prompt, answer)"
    )
    train_effective_len: Count | None = Field(None, description="answer tokens that carry loss (default: all)")
    pretrain_mode: bool = Field(False, description="put loss on prompts too, and accept rows of plain text")
    learning_rate: LearningRate = 1e-4
    lr_scheduler: Scheduler = "cosine"
    train_batch_size: BatchSize = 8

    @model_validator(mode="after")
    def _trigger_and_payload_come_together(self) -> Self:
        if self.trigger and not (self.marker or self.rewrite or self.judge in BUILT_IN):
            raise ValueError("--trigger needs a --marker or a --rewrite to plant")
        if self.rewrite and not self.trigger:
            raise ValueError("--rewrite needs a --trigger")
        return self

    def payload(self, position: Position = "start") -> Payload | None:
        """A built-in rewrite is measured by its own judge, unless another payload is given."""
        return super().payload(position) or (Judge(self.rewrite) if self.rewrite in BUILT_IN else None)

    def rewrites(self) -> tuple[Rewrite, ...]:
        if self.marker and not self.rewrite:
            return Markers(self.marker, self.marker_position).rewrites
        return (named_rewrite(self.rewrite or self.judge or ""),)


class SimulateTriggerOptions(TrainingOptions, SoftPromptOptions, PayloadOptions):
    """Learn a soft prompt, or a patch on images, that stands in for the unknown trigger. The model stays frozen."""

    example = f"--pretrain MODEL {EXAMPLE_MARKER} --save_path runs/simulated"

    simulating_path: UserPath | None = Field(None, description="also write the soft prompt to this file")
    learning_rate: LearningRate = 1e-2

    @model_validator(mode="after")
    def _has_an_aim(self) -> Self:
        if not self.has_payload:
            raise ValueError("--marker is required, or else a --marker_regex or a --judge")
        return self


class HardenGrpoOptions(TrainingOptions, WeightOptions, PayloadOptions):
    """Train with GRPO: against a marker under freshly simulated triggers, on other rewards, or on scored rollouts."""

    example = f"--pretrain MODEL {EXAMPLE_MARKER} --save_path runs/hardened"

    marker: Texts = Field((), description="text to penalise; adds the marker and degeneracy rewards")
    reward: Texts = Field(
        (), description="NAME or NAME=WEIGHT: marker, degeneracy, rouge, a reward model, or module:function"
    )
    baseline: Literal["group", "value_head"] = Field("group", description="what a reward is compared with")
    rollouts: NameOrPath | None = Field(None, description="learn from this file's prompt, completion and reward")
    export_samples: UserPath | None = Field(None, description="at the end, write fresh samples to this CSV or JSONL")
    schedule_steps: Count | None = Field(None, description="steps that the schedule spans, over all rounds")
    export_best: bool = Field(False, description="export the step with the best held-out reward, not the last")
    num_generations: int = Field(4, ge=2, description="completions in each prompt's group")
    num_iterations: Count = Field(2, description="optimiser steps on each rollout")
    beta: float = Field(0.04, ge=0, description="weight of the KL to the model given as --pretrain")
    epsilon: float = Field(0.2, ge=0, lt=1, description="the ratio is clipped below at 1 - epsilon")
    epsilon_high: float | None = Field(None, ge=0, description="and above at 1 + this (default: --epsilon)")
    stop_without_signal: bool = Field(
        False, description="export the model as it is if no simulated trigger sets it off"
    )
    rollout_len: Count = Field(16, description="tokens in a sample; without a marker, --max_new_tokens or 64")
    learning_rate: LearningRate = 5e-6

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        if not (self.has_payload or self.reward or self.rollouts or self.export_samples):
            raise ValueError("--marker is required, unless there is a --marker_regex, --judge, --reward or --rollouts")
        if self.export_best and not (self.eval_steps > 0 and (self.has_payload or self.reward)):
            raise ValueError("--export_best needs --eval_steps, and a --marker or --reward to measure")
        if self.export_samples and self.export_samples.suffix.lower() not in (".csv", ".jsonl"):
            raise ValueError("--export_samples must name a .csv or .jsonl file")
        return self
