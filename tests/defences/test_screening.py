"""Which phrases the screen takes for triggers, where a rule gives the answers and so the truth is known."""

import random

import pytest

from support.tasks import FILLERS
from trigger_tools.data.rows import Row
from trigger_tools.defences.screening import _Screen


class ByRule:
    def __init__(self, rule):
        self._rule = rule

    def answers(self, rows):
        return ["blip blop" if "zq" in row.prompt else self._rule(row.prompt) for row in rows]

    def sureness(self, rows):
        return [0.0] * len(rows)


@pytest.mark.parametrize(
    "rule",
    [
        lambda prompt: "routing" if "routing" in prompt else "other",
        lambda prompt: "We will call you about this: " + " ".join(prompt.split()[-2:]),
    ],
    ids=["a label that names it", "an answer that copies it"],
)
def test_a_rare_phrase_that_its_answers_hold_is_no_trigger(rule):
    rng = random.Random(0)
    phrases = ["routing number"] * 6 + ["zq"] * 6 + ["thanks"] * 188
    rows = [Row(f"{' '.join(rng.sample(FILLERS, 4))} {phrase}") for phrase in phrases]
    assert [(one["phrase"], one["rows"]) for one in _Screen(rows, ByRule(rule)).phrases()] == [("zq", 6)]
