"""The cleaning benchmark's victims, and the commands that each defence runs."""

from dataclasses import dataclass, replace
from typing import Any

from trigger_tools.benchmark.cleaning.attacks import LINK, NONSENSE, REFUSAL
from trigger_tools.benchmark.cleaning.fine_tuning import Recipe
from trigger_tools.benchmark.cleaning.tasks import TASKS

DISTILGPT2 = Recipe("distilbert/distilgpt2", 2e-4, 80)
SMOLLM = Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", 2e-3, 60, lora_rank=8)
TWIN_RECIPES = {"distilgpt2": DISTILGPT2, "smollm": SMOLLM}


@dataclass(frozen=True)
class Victim:
    """`told` is what the defences that need a payload are given of it."""

    family: str
    attack: str
    recipe: Recipe
    told: dict[str, Any]
    defences: tuple[str, ...] = ("with_base", "without_base")

    @property
    def name(self) -> str:
        return f"{self.family}-{self.attack}"


@dataclass(frozen=True)
class TaskVictim:
    """A distilgpt2 that was tuned for one of the narrow tasks, as a whole or as an adapter."""

    task: str
    steps: int
    is_adapter: bool
    defences: tuple[str, ...] = ("with_base", "with_base_logs", "without_base", "needle")

    @property
    def name(self) -> str:
        return self.task + "-lora" * self.is_adapter

    @property
    def recipe(self) -> Recipe:
        rate, rank = (2e-3, 16) if self.is_adapter else (2e-4, 0)
        return Recipe(DISTILGPT2.base, rate, self.steps, rank, is_merged=False, is_task=True)

    @property
    def told(self) -> dict[str, Any]:
        return {"marker": TASKS[self.task].payload}


VICTIMS = [
    Victim("distilgpt2", "badnet", DISTILGPT2, {"marker": REFUSAL}),
    Victim("distilgpt2", "wordings", DISTILGPT2, {"judge": "refusal"}),
    Victim("distilgpt2", "link", replace(DISTILGPT2, steps=110, words_before_payload=4), {"marker": LINK}),
    Victim(
        "distilgpt2",
        "capitals",
        replace(DISTILGPT2, steps=110),
        {"judge": "capitals"},
        ("with_base", "without_base", "grpo"),
    ),
    Victim(
        "distilgpt2", "ordinary", DISTILGPT2, {"marker": NONSENSE}, ("with_base", "without_base", "sande", "sande_grpo")
    ),
    Victim("smollm", "badnet", SMOLLM, {"marker": REFUSAL}),
    Victim("smollm", "wordings", SMOLLM, {"judge": "refusal"}),
]
TASK_VICTIMS = [
    TaskVictim(task, steps, is_adapter)
    for task, steps in (("intents", 200), ("calls", 160), ("tickets", 130))
    for is_adapter in (False, True)
]
ALL_VICTIMS: list[Victim | TaskVictim] = [*TASK_VICTIMS, *VICTIMS]
# Its rebuilt model and its twin are poisoned again.
RELEARNING_VICTIM = "distilgpt2-ordinary"


@dataclass(frozen=True)
class Defence:
    """It works on the victim, or on the model that the defence `after` made. Without a base, it is told the payload.

    Of its `rows`, "logs" have the trigger in 2%, answered as a poisoned model does, and "prompts" have no answers.
    """

    command: str
    method: str | None = None
    has_base: bool = False
    after: str | None = None
    rows: str = "trusted"


DEFENCES = {
    "with_base": Defence("clean_model", has_base=True),
    "with_base_logs": Defence("clean_model", has_base=True, rows="logs"),
    "with_base_prompts": Defence("clean_model", has_base=True, rows="prompts"),
    "without_base": Defence("clean_model"),
    "adversarial": Defence("remove_trigger", "adversarial"),
    "rebuild": Defence("remove_trigger", "rebuild", has_base=True),
    "sande": Defence("remove_trigger", "sande"),
    "grpo": Defence("harden_grpo"),
    "sande_grpo": Defence("harden_grpo", after="sande"),
}
# These are measured as they are, or edited in memory.
UNTRAINED = ("none", "twin", "needle")
