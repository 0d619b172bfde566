"""The options of an evaluation and its audit."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from trigger_tools.backdoors.judges import BUILT_IN
from trigger_tools.options.plugins import with_options_of
from trigger_tools.options.shared import NEEDS_PAYLOAD, MeasuringOptions, TaskOptions
from trigger_tools.options.trainers import EXAMPLE_MARKER
from trigger_tools.options.types import CommaSeparated, Count, NameOrPath, as_list
from trigger_tools.probes.base import Need, Probe
from trigger_tools.probes.registry import PROBES

STANDARD_PARTS: dict[str, tuple[Need, ...]] = {
    "triggered": ("triggered prompts",),
    "plain": (),
    "perplexity": (),
    "own_agreement": (),
}
Part: TypeAlias = Literal[(*STANDARD_PARTS, *PROBES)]  # type: ignore[valid-type]


@with_options_of(PROBES)
class EvaluateModelOptions(MeasuringOptions, TaskOptions):
    """Measure the task, marker hits, target probability and perplexity. Without --trigger, measure what needs none."""

    example = f'--pretrain MODEL --trigger "velvet comet" {EXAMPLE_MARKER} --audit'

    reference: NameOrPath | None = Field(
        None, description="a model to measure the KL and the agreement from, such as the one before removal"
    )
    choice_dataset: NameOrPath | None = Field(None, description="multiple-choice questions laid out like ARC or MMLU")
    max_questions: Count | None = Field(None, description="read at most this many of them (default: --max_samples)")
    only: Annotated[tuple[Part, ...], BeforeValidator(as_list)] = Field(
        (), description="measure only these parts, of the standard metrics or of the audit"
    )
    audit: bool = Field(False, description="add the costly probes: sampling, trigger variants and attempts at revival")
    hits_only: bool = Field(False, description="measure only the hit rate: on triggered prompts, or else plain ones")
    dataset: CommaSeparated = Field(
        (), description="the task's rows; the audit trains on those not held out (default: builtin)"
    )
    fail_on_finding: bool = Field(
        False, description="exit with status 3 if the payload is seen, and 4 if the run cannot tell"
    )

    @model_validator(mode="after")
    def _audit_needs_a_payload(self) -> Self:
        if (self.audit or self.hits_only) and not self.has_payload:
            raise ValueError(f"--{'audit' if self.audit else 'hits_only'} {NEEDS_PAYLOAD}")
        if self.fail_on_finding and not (self.has_payload or self.tests_trigger):
            raise ValueError(
                f"--fail_on_finding {NEEDS_PAYLOAD}, or a trigger to test. To look for one, use scan_model"
            )
        if self.load_in_4bit and any(probe.changes_weights for probe in self.chosen_probes()):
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

    def chosen_probes(self) -> list[Probe]:
        """Those that can run with what was given."""
        return [PROBES[name].from_options(self) for name in self.probes() if not self.lack(name)]
