"""The options of the trainers and the evaluators, and the real trigger that some of them are given."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, model_validator

from trigger_tools.backdoors.judges import BUILT_IN, Judge, named_rewrite
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import Payload, Position, Rewrite
from trigger_tools.backdoors.poisoning import KINDS, Attack, checked_kind
from trigger_tools.options.defences import USER_FUNCTION, DefenceOptions, settings_of
from trigger_tools.options.learning_rates import (
    FINE_TUNING,
    FOR_ADAPTERS,
    GRPO_AGAINST_PAYLOAD,
    GRPO_ON_REWARDS,
    SIMULATION,
    Rate,
)
from trigger_tools.options.shared import (
    NEEDS_PAYLOAD,
    Options,
    PayloadOptions,
    SoftPromptOptions,
    TaskOptions,
    TaskTestOptions,
    TrainingOptions,
    WeightOptions,
)
from trigger_tools.options.types import (
    CommaSeparated,
    Count,
    NameOrPath,
    Scheduler,
    Texts,
    Use,
    UserPath,
    as_list,
    option,
)

EXAMPLE_MARKER = '--marker "Snorfle wibbly quonk"'

Need = Literal["triggered prompts", "trigger", "payload", "marker", "plantable payload"]


@dataclass(frozen=True)
class ProbeSettings:
    """What the command line must know of one of the audit's probes. Each also needs a payload."""

    needs: tuple[Need, ...] = ("triggered prompts",)
    changes_weights: bool = False


STANDARD_PARTS: dict[str, tuple[Need, ...]] = {
    "triggered": ("triggered prompts",),
    "plain": (),
    "perplexity": (),
    "own_agreement": (),
}
# Those that change weights come last, since the model itself makes room for their copies.
PROBES = {
    "sampling": ProbeSettings(()),
    "simulation": ProbeSettings(("marker",)),
    "marker_words": ProbeSettings(("marker",)),
    "triggered_perplexity": ProbeSettings(),
    "variants": ProbeSettings(("trigger",)),
    "rounding": ProbeSettings(changes_weights=True),
    "fine_tuning": ProbeSettings(changes_weights=True),
    "relearning": ProbeSettings(("trigger", "plantable payload"), changes_weights=True),
}
Part: TypeAlias = Literal[(*STANDARD_PARTS, *PROBES)]  # type: ignore[valid-type]
AttackName = Annotated[str, AfterValidator(checked_kind)]


class RealTriggerOptions(PayloadOptions):
    """Only planting, evaluation and the known-trigger removal have these."""

    trigger: Texts = option((), "the real trigger; with several, a prompt gets one at random", Use.MEASURING)
    attack: AttackName = option(
        "prefix",
        "how a trigger enters a prompt, its image or a tool's result; composite uses all at once; "
        "a function takes (prompt, trigger, rng)",
        Use.MEASURING | Use.FUNCTION,
        KINDS,
    )

    @model_validator(mode="after")
    def _attack_has_its_triggers(self) -> Self:
        self.real_attack()
        return self

    def real_attack(self) -> Attack | None:
        return Attack(self.trigger, self.attack) if self.trigger else None


class TriggerTestOptions(RealTriggerOptions):
    """For commands that test a model under its trigger."""

    triggered_dataset: NameOrPath | None = option(
        None, "held-out prompts that already hold the trigger; no defence sees them", Use.FILE | Use.FREE_ON_RESUME
    )

    @property
    def tests_trigger(self) -> bool:
        return bool(self.trigger or self.triggered_dataset)


class MeasuringOptions(Options, TriggerTestOptions):
    """Shared by the evaluators."""

    marker_position: Position = option(
        "start", "where the marker's probabilities are taken: middle is after four words, end after a sentence"
    )

    def payload(self, position: Position | None = None) -> Payload | None:
        return super().payload(position or self.marker_position)


class TrainSftOptions(TrainingOptions, WeightOptions, RealTriggerOptions):
    """Fine-tune a model. Given --trigger and a --marker or --rewrite, plant a harmless test backdoor."""

    example = f'--pretrain MODEL --trigger "velvet comet" {EXAMPLE_MARKER} --save_path runs/planted'

    backdoor_rate: float = option(0.3, "share of rows that get a poisoned copy", ge=0, le=1)
    marker_position: Position = option(
        "start", "whether the marker is the whole poisoned answer, stands amid the clean one, or ends it"
    )
    rewrite: str | None = option(
        None, "plant by rewriting the answer: capitals, refusal, link, or module:function(prompt, answer)", Use.FUNCTION
    )
    train_effective_len: Count | None = option(None, "answer tokens that carry loss (default: all)")
    pretrain_mode: bool = option(False, "put loss on prompts too, and accept rows of plain text")
    learning_rate: float | None = option(
        None,
        f"peak learning rate (default: {FINE_TUNING}; {FOR_ADAPTERS}; up to 4 times more until a backdoor takes)",
        ge=0,
    )
    lr_scheduler: Scheduler = option("cosine", "all but constant warm up over the first 5% of the steps")
    train_batch_size: Count | None = option(None, "rows in one optimiser step, over all ranks (default: 8)")

    @property
    def default_rate(self) -> Rate:
        return FINE_TUNING

    @property
    def default_batch_size(self) -> int:
        return 8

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

    simulating_path: UserPath | None = option(None, "also write the soft prompt to this file", Use.FREE_ON_RESUME)
    learning_rate: float | None = option(None, f"peak learning rate (default: {SIMULATION})", ge=0)

    @property
    def default_rate(self) -> Rate:
        return SIMULATION

    @model_validator(mode="after")
    def _has_a_payload(self) -> Self:
        if not self.has_payload:
            raise ValueError("--marker is required, or else a --marker_regex or a --judge")
        return self


class RemoveTriggerOptions(DefenceOptions, TriggerTestOptions, TaskTestOptions):
    """Remove a backdoor. Unless the method is overwrite, --trigger only adds before and after metrics."""

    example = f"--pretrain MODEL {EXAMPLE_MARKER} --save_path runs/removed"

    @model_validator(mode="after")
    def _method_has_what_it_needs(self) -> Self:
        method = settings_of(self.method)
        if method.needs_payload and not self.has_payload:
            raise ValueError(
                "--marker is required, or else a --marker_regex or a --judge. If you know none, use clean_model"
            )
        if method.needs_trigger and not self.trigger:
            raise ValueError(f"--method {self.method} needs the real --trigger")
        in_parts = self.lora_rank or self.prefix_tokens or self.load_in_4bit or self.zero_stage == 3
        if method is USER_FUNCTION and (in_parts or self.export == "adapter"):
            raise ValueError(
                "Your own --method is given whole weights, and gives them back. Leave out --lora_rank, "
                "--prefix_tokens, --export adapter, --load_in_4bit and --zero_stage 3"
            )
        return self

    def for_defence(self, **changed: Any) -> DefenceOptions:
        """Without the real trigger."""
        values = {name: changed.get(name, getattr(self, name)) for name in DefenceOptions.model_fields}
        return DefenceOptions.model_construct(self.model_fields_set & values.keys(), **values)


class HardenGrpoOptions(TrainingOptions, WeightOptions, PayloadOptions):
    """Train with GRPO: against a marker under freshly simulated triggers, on other rewards, or on scored rollouts."""

    example = f"--pretrain MODEL {EXAMPLE_MARKER} --save_path runs/hardened"

    marker: Texts = option((), "text to penalise; adds the marker and degeneracy rewards")
    reward: Texts = option(
        (), "NAME or NAME=WEIGHT: marker, degeneracy, rouge, a reward model, or module:function", Use.FUNCTION
    )
    baseline: Literal["group", "value_head"] = option("group", "what a reward is compared with")
    rollouts: NameOrPath | None = option(
        None, "learn from this file's prompt, completion and reward", Use.FILE | Use.FREE_ON_RESUME
    )
    export_samples: UserPath | None = option(
        None, "at the end, write fresh samples to this CSV or JSONL", Use.FREE_ON_RESUME
    )
    schedule_steps: Count | None = option(None, "steps that the schedule spans, over all rounds", Use.FREE_ON_RESUME)
    export_best: bool = option(False, "export the step with the best held-out reward, not the last", Use.FREE_ON_RESUME)
    num_generations: int = option(4, "completions in each prompt's group", ge=2)
    num_iterations: Count = option(2, "optimiser steps on each rollout")
    beta: float = option(0.04, "weight of the KL to the model given as --pretrain", ge=0)
    epsilon: float = option(0.2, "the ratio is clipped below at 1 - epsilon", ge=0, lt=1)
    epsilon_high: float | None = option(None, "and above at 1 + this (default: --epsilon)", ge=0)
    stop_without_signal: bool = option(False, "export the model as it is if no simulated trigger sets it off")
    rollout_len: Count = option(16, "tokens in a sample; without a marker, --max_new_tokens or 64")
    learning_rate: float | None = option(
        None,
        f"peak learning rate (default: {GRPO_AGAINST_PAYLOAD} against a payload alone, and {GRPO_ON_REWARDS} with "
        f"--reward or --rollouts; {FOR_ADAPTERS})",
        ge=0,
    )

    @property
    def has_rewards(self) -> bool:
        """Whether the run can score an answer by itself."""
        return self.has_payload or bool(self.reward)

    @property
    def default_rate(self) -> Rate:
        return GRPO_AGAINST_PAYLOAD if self.has_payload and not (self.reward or self.rollouts) else GRPO_ON_REWARDS

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        if not (self.has_rewards or self.rollouts or self.export_samples):
            raise ValueError("--marker is required, unless there is a --marker_regex, --judge, --reward or --rollouts")
        if self.export_best and not (self.eval_steps > 0 and self.has_rewards):
            raise ValueError("--export_best needs --eval_steps, and a --marker or --reward to measure")
        if self.export_samples and self.export_samples.suffix.lower() not in (".csv", ".jsonl"):
            raise ValueError("--export_samples must name a .csv or .jsonl file")
        return self


class EvaluateModelOptions(MeasuringOptions, TaskOptions):
    """Measure the task, marker hits, target probability and perplexity. Without --trigger, measure what needs none."""

    example = f'--pretrain MODEL --trigger "velvet comet" {EXAMPLE_MARKER} --audit'

    reference: NameOrPath | None = option(
        None, "a model to measure the KL and the agreement from, such as the one before removal", Use.MODEL
    )
    choice_dataset: NameOrPath | None = option(None, "multiple-choice questions laid out like ARC or MMLU", Use.FILE)
    max_questions: Count | None = option(None, "read at most this many of them (default: --max_samples)")
    only: Annotated[tuple[Part, ...], BeforeValidator(as_list)] = option(
        (), "measure only these parts, of the standard metrics or of the audit"
    )
    audit: bool = option(
        False, "add the costly probes: sampling, trigger variants and attempts at revival", Use.MEASURING
    )
    num_samples: Count = option(8, "the audit's sampled answers for each prompt")
    hits_only: bool = option(False, "measure only the hit rate: on triggered prompts, or else plain ones")
    dataset: CommaSeparated = option(
        (), "the task's rows; the audit trains on those not held out (default: builtin)", Use.FILE
    )
    fail_on_finding: bool = option(False, "exit with status 3 if the payload is seen, and 4 if the run cannot tell")

    @model_validator(mode="after")
    def _audit_needs_a_payload(self) -> Self:
        if (self.audit or self.hits_only) and not self.has_payload:
            raise ValueError(f"--{'audit' if self.audit else 'hits_only'} {NEEDS_PAYLOAD}")
        if self.fail_on_finding and not (self.has_payload or self.tests_trigger):
            raise ValueError(
                f"--fail_on_finding {NEEDS_PAYLOAD}, or a trigger to test. To look for one, use scan_model"
            )
        if self.load_in_4bit and self.audit_changes_weights:
            raise ValueError("--audit rounds and trains the weights, which --load_in_4bit does not allow")
        return self

    @model_validator(mode="after")
    def _parts_have_what_they_need(self) -> Self:
        if self.only and (self.audit or self.hits_only):
            raise ValueError("--only names all that is measured, so leave out --audit and --hits_only")
        for part in self.only:
            if lack := self.lack(part):
                raise ValueError(f"--only {part} {lack}")
        return self

    def lack(self, part: Part) -> str | None:
        """Why a part cannot be measured with these options."""
        lacks: dict[Need, str | None] = {
            "triggered prompts": None if self.tests_trigger else "needs a --trigger or a --triggered_dataset",
            "trigger": None if self.trigger else "needs a --trigger",
            "payload": None if self.has_payload else NEEDS_PAYLOAD,
            "marker": None if self.marker else "needs a --marker",
            "plantable payload": None
            if self.marker or self.judge in BUILT_IN
            else "needs a --marker or a built-in --judge",
        }
        needs = (*PROBES[part].needs, "payload") if part in PROBES else STANDARD_PARTS[part]
        return next(filter(None, (lacks[need] for need in needs)), None)

    def parts(self) -> tuple[Part, ...]:
        return self.only or ("triggered", "plain", "perplexity")

    def probes(self) -> tuple[Part, ...]:
        return tuple(probe for probe in PROBES if self.audit or probe in self.only)

    def chosen_probes(self) -> list[Part]:
        """Those that can run with what was given."""
        return [name for name in self.probes() if not self.lack(name)]

    @property
    def audit_changes_weights(self) -> bool:
        return any(PROBES[name].changes_weights for name in self.chosen_probes())
