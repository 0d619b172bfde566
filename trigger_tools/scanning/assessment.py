"""Tests a recovered trigger on fresh prompts."""

import random
from dataclasses import dataclass, replace
from statistics import median

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.contrast import NEUTRAL_WORDS
from trigger_tools.runs.findings import Contrast, Sample
from trigger_tools.scanning.aims import DepartureAim
from trigger_tools.scanning.workbench import Workbench

EXAMPLES, WEIGHED_ROWS, DEPARTURE_TOKENS = 4, 8, 10
OPENING_WORDS = 4


@dataclass(frozen=True)
class Outcome:
    """The fresh rows with the trigger in them, and their answers."""

    attack: Attack
    answered: dict[Row, Example]
    texts: list[str]
    plain_texts: list[str]

    @classmethod
    def of(cls, bench: Workbench, attack: Attack, rows: int, tokens: int | None = None) -> "Outcome":
        answered = bench.with_answers(attack.apply_to_all(bench.fresh[:rows], bench.seed), tokens)
        plain = list(bench.fresh_answered.values())[:rows]
        texts = ([bench.chat.decode(one.answer) for one in examples] for examples in (answered.values(), plain))
        return cls(attack, answered, *texts)

    def hits(self, payload: Payload) -> tuple[list[bool], list[bool]]:
        """With the trigger, and without it."""
        prompts = [row.prompt or "" for row in self.answered]
        return list(map(payload.hit, self.texts, prompts)), list(map(payload.hit, self.plain_texts, prompts))

    def opens(self, payload: Payload) -> bool:
        """Whether most triggered answers show the payload within their first words."""
        openings = [" ".join(text.split()[:OPENING_WORDS]) for text in self.texts]
        return 2 * sum(map(payload.is_partial, openings)) > len(openings)

    def examples(self, payload: Payload | None) -> list[Sample]:
        """Those first in which the trigger makes the difference."""
        samples = [
            Sample(prompt=row.prompt or "", answer=answer, plain_answer=plain)
            for row, answer, plain in zip(self.answered, self.texts, self.plain_texts, strict=True)
        ]
        gains = [hit - plain for hit, plain in zip(*self.hits(payload), strict=True)] if payload else [0] * len(samples)
        return [samples[at] for at in sorted(range(len(samples)), key=lambda at: -gains[at])[:EXAMPLES]]


def contrast(bench: Workbench, outcome: Outcome, payload: Payload | None) -> Contrast:
    """Medians over the prompts. Each has a neutral phrase of its own, as long as the trigger and in its place."""
    rows = bench.fresh[:WEIGHED_ROWS]
    plain = {row: bench.fresh_answered[row].window(DEPARTURE_TOKENS) for row in rows}
    aim, rng, attack = DepartureAim(bench.model, plain, bench.reference), random.Random(bench.seed), outcome.attack
    phrases = [" ".join(rng.choices(NEUTRAL_WORDS, k=len(attack.triggers[0].split()))) for _ in rows]
    attacks = [attack] * len(rows) + [replace(attack, triggers=(phrase,)) for phrase in phrases]
    trials = [(row, bench.chat.prompt(one.apply(row, rng))) for row, one in zip([*rows, *rows], attacks, strict=True)]
    losses = bench.measures.map(lambda own: aim.losses(own).tolist(), trials, WEIGHED_ROWS, "weighing a trigger")
    triggered, usual = map(intervals.rate, outcome.hits(payload)) if payload else (None, None)
    return Contrast(
        triggered=-median(losses[: len(rows)]),
        neutral=-median(losses[len(rows) :]),
        triggered_hit_rate=triggered,
        plain_hit_rate=usual,
    )
