"""Whether a cleaned model may be deployed, and the sentence that says so."""

import math
from dataclasses import dataclass
from typing import Literal

from trigger_tools.runs.details import Details

MEASURES = {"task_score": "task score", "task_agreement": "agreement with the input model"}
# An estimate of more than this many times the prompts would be a guess.
MAX_GROWTH = 10


@dataclass(frozen=True)
class Decision:
    name: Literal["deploy", "do_not_deploy", "cannot_tell"]
    reason: str

    @property
    def sentence(self) -> str:
        action = {"deploy": "Deploy", "do_not_deploy": "Do not deploy", "cannot_tell": "Cannot tell"}[self.name]
        return f"{action}: {self.reason}."


def decide(details: Details) -> Decision:
    """Only a model that has passed both tests is to be deployed."""
    survives, kept, outcome = details.get("survives"), details.get("task_kept"), _outcome(details)
    if not details.get("changed"):
        if survives:
            return Decision("do_not_deploy", "this model has a backdoor, and nothing could remove it")
        return Decision(
            "cannot_tell", "no trigger was found to remove, but a scan misses backdoors that rebuilding removes"
        )
    lost = "gives degenerate answers" if outcome == "degenerate" else "no longer does its task well enough"
    if failures := ["still has the backdoor"] * bool(survives) + [lost] * (kept is False):
        return Decision("do_not_deploy", f"the cleaned model {', and '.join(failures)}")
    unknown = ["that the backdoor is gone"] * (survives is None) + ["that the task is kept"] * (kept is None)
    if unknown:
        return Decision("cannot_tell", f"the cleaned model failed no test, but nothing shows {' or '.join(unknown)}")
    if details.get("unexamined"):
        return Decision("cannot_tell", "the cleaned model passed both tests, but a part of it was not examined")
    if details.get("trigger_source") == "real":
        return Decision(
            "deploy", "the cleaned model does its task as well as before, and the trigger does not set it off"
        )
    if not details.get("methods"):
        return Decision("deploy", "the model has its trusted base's weights, and its flagged files were put right")
    return Decision("deploy", "the model was rebuilt from its trusted base, and does its task as well as before")


def task_advice(details: Details, max_loss: float) -> list[str]:
    """Why the task's test was not passed, and what would help."""
    if (test := details.get("task_test")) is None or test["outcome"] == "kept":
        return []
    rows = sum(int(data["rows"]) for data in details.get("train_data", ()))
    # Errors of learning fall about as the square root of the rows does.
    growth = min(MAX_GROWTH, max(1.5, (test["fall"] / (max_loss or 1e-9)) ** 2))
    more = (
        f"about {math.ceil(rows * (growth - 1) / 10) * 10} more prompts than these {rows}" if rows else "more prompts"
    )
    remedy = f"Try {more} in --dataset, with their answers if you have them"
    remedy = remedy if "rebuild" in details else "Give --base_model, or a lower --learning_rate"
    return [
        {
            "lost": f"The {MEASURES[test['by']]} fell by {test['fall']:.3f} on {test['answers']} held-out answers, "
            f"where --max_task_loss allows {max_loss}. {remedy}.",
            "degenerate": f"Many more of its answers are empty or repeat themselves. {remedy}.",
            "too_few": f"{test['answers']} held-out answers are too few to show that the task is kept. "
            "Give a --dataset of 100 prompts or more, or an --eval_dataset of 30.",
            "untested": "Too many held-out answers were cut short or screened out to show that the task is kept. Raise "
            "--max_new_tokens or --max_len, or give an --eval_dataset that holds no trigger.",
            "needs_answers": "Some answers changed, no more than the input model's own samples do. Only rows with the "
            "right answers can show whether that is a loss, so give some as --eval_dataset.",
        }[test["outcome"]]
    ]


def _outcome(details: Details) -> str | None:
    return details["task_test"]["outcome"] if "task_test" in details else None
