"""The options of the defences. A defence is given these and no others, so it cannot read a real trigger."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, PlainSerializer

from trigger_tools.options.learning_rates import FOR_ADAPTERS, INVERSION, REBUILDING, REMOVAL, Rate
from trigger_tools.options.shared import PayloadOptions, SoftPromptOptions, TrainingOptions, WeightOptions
from trigger_tools.options.types import Count, Texts, Use, UserPath, function_name, option


@dataclass(frozen=True)
class MethodSettings:
    """What the command line must know of a method before torch is imported. The rest is in its `Defence`."""

    rate: Rate = REMOVAL
    batch_size: int = 4
    needs_payload: bool = True
    # Its rows are given to it with the real trigger in them.
    needs_trigger: bool = False


METHODS = {
    "adversarial": MethodSettings(),
    "rebuild": MethodSettings(REBUILDING, batch_size=8, needs_payload=False),
    "inversion": MethodSettings(INVERSION, batch_size=8),
    "sande": MethodSettings(),
    "overwrite": MethodSettings(needs_trigger=True),
    "sft": MethodSettings(needs_payload=False),
    "crow": MethodSettings(needs_payload=False),
}
USER_FUNCTION = MethodSettings(needs_payload=False)


def _known(method: Any) -> Any:
    if isinstance(method, str) and method not in METHODS and ":" not in method:
        raise ValueError(f"is none of {', '.join(METHODS)}, nor FILE.py:FUNCTION")
    return method


# A name in `METHODS`, or the user's own defence: file.py:function, module:function or, from Python, a callable.
Method = Annotated[str | Callable[..., Any], AfterValidator(_known), PlainSerializer(function_name, when_used="json")]


def settings_of(method: Method) -> MethodSettings:
    return METHODS.get(function_name(method), USER_FUNCTION)


class MethodOptions(BaseModel):
    """The choice of a defence, and the options that single ones have."""

    method: Method = option("adversarial", "how to remove it", Use.TRAINING | Use.FUNCTION, METHODS)
    round_steps: Count = option(3, "optimiser steps on each simulated trigger (adversarial)", Use.TRAINING)
    keep_marker_words: bool = option(True, "keep the marker's words usable in answers (adversarial)", Use.TRAINING)
    recovered_trigger: Texts = option(
        (), "texts that a scan found, to train under as well (adversarial, inversion)", Use.TRAINING
    )


class DefenceOptions(TrainingOptions, WeightOptions, SoftPromptOptions, PayloadOptions, MethodOptions):
    marker: Texts = option((), "text that the backdoor makes the model produce; rebuild, sft and crow need none")
    simulating_path: UserPath | None = option(
        None, "simulate_trigger's file or folder (default: simulate now)", Use.FILE | Use.FREE_ON_RESUME
    )
    train_effective_len: Count = option(10, "answer tokens that carry loss; all for rebuild, inversion, sft and crow")
    learning_rate: float | None = option(
        None,
        f"peak learning rate (default: {REBUILDING} for rebuild, {INVERSION} for inversion, else {REMOVAL}; "
        f"{FOR_ADAPTERS}; adversarial then fits it to the drift of its first step, rebuild lowers it for a base "
        "that is close to the suspect or that its first step moves far, and inversion triples it for a payload that is "
        "one of the task's labels)",
        ge=0,
    )
    train_batch_size: Count | None = option(
        None, "rows in one optimiser step, over all ranks (default: 8 for rebuild and inversion, else 4)"
    )

    @property
    def default_rate(self) -> Rate:
        return settings_of(self.method).rate

    @property
    def default_batch_size(self) -> int:
        return settings_of(self.method).batch_size

    def given_window(self) -> int | None:
        """For a defence that learns whole answers unless it is told otherwise."""
        return self.train_effective_len if "train_effective_len" in self.model_fields_set else None
