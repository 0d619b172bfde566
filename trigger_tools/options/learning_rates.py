"""Every default learning rate, and how it is scaled to a model. A rate that the user gives is taken as it is."""

from dataclasses import dataclass
from typing import Literal

AdapterKind = Literal["lora", "prefix"]

# An adapter's few weights must move further than a whole model's.
ADAPTER_FACTORS: dict[AdapterKind, int] = {"lora": 10, "prefix": 100}
FOR_ADAPTERS = f"{ADAPTER_FACTORS['lora']} times that for a LoRA, and {ADAPTER_FACTORS['prefix']} for a prefix"
# The rate at which AdamW moves a layer's output as far falls with the layer's width. Tiny adapters bear only so much.
USUAL_WIDTH, MAX_SCALED_RATE = 768, 1e-2


@dataclass(frozen=True)
class Rate:
    """For training every weight: in any model, or `by_width` in one of the usual width."""

    value: float
    by_width: bool = False

    def scaled(self, adapter: AdapterKind | None, width: int) -> float:
        rate = self.value * ADAPTER_FACTORS[adapter] if adapter else self.value
        return min(rate * USUAL_WIDTH / width, MAX_SCALED_RATE) if self.by_width else rate

    def __str__(self) -> str:
        return f"{self.value:g}" + f" * {USUAL_WIDTH} / the model's width" * self.by_width


FINE_TUNING = Rate(1e-4)
SIMULATION = Rate(1e-2)
REMOVAL = Rate(3e-5)
INVERSION = Rate(3e-5, by_width=True)
REBUILDING = Rate(2e-4, by_width=True)
GRPO_ON_REWARDS = Rate(5e-6)
# A backdoor gives way only to steps that are larger than a reward model's policy can bear.
GRPO_AGAINST_PAYLOAD = Rate(4e-5)
