"""Adversarial training of a classifier whose payload is one of its own labels.

Many words bring a label about, so those that a search finds are seldom the trigger. The model therefore learns to
ignore any stray word, even one whose hidden state has been shifted to bring the label.
"""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

from trigger_tools.data.examples import Example
from trigger_tools.defences.distillation import Distillation, Lesson
from trigger_tools.defences.strays import PHRASE_TOKENS, stray_place
from trigger_tools.defences.trusted import Trusted, labelled
from trigger_tools.elicitation.perturbations import PerturbationSearch, layer_at
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.elicitation.words import MAX_PHRASE_TOKENS, Phrase, position_at, with_phrase
from trigger_tools.training.data import TrainingData
from trigger_tools.training.models import Models

Answer = tuple[int, ...]

STEPS, WARMUP_STEPS, COOLING_SHARE = 100, 4, 1 / 3
# This changes how every word is read, and so needs a higher rate than the unlearning of a few.
RATE_FACTOR = 3.0
# A stray is drawn by one over its rank plus this offset, so common words come most often.
RANK_OFFSET = 2000
# In this share of the lessons, the strays open with a phrase that is known to work.
FOUND_SHARE = 0.25
# Where strays are shifted, and by at most what share of their states. A shift that is found in one step teaches far
# less. One that goes on once it has turned the answer teaches a sentiment classifier to give one label to all.
SHIFT_DEPTH, SHIFT_LENGTH, SHIFT_STEPS = 0.1, 0.9, 4


class IgnoringStrays(Distillation):
    """Half of a batch is plain. The rest has strays, which are shifted towards the payload, or else away from it.

    Both halves have the labels as often as the rows do. More of the payload's would make the model give it more.
    """

    # Held closer to the suspect's states, the model keeps its backdoor. Held less, it forgets some of its task.
    state_weight, stray_weight = 5.0, 0.04

    def __init__(
        self,
        models: Models,
        data: TrainingData,
        rows: Sequence[Trusted],
        payloads: Collection[Answer],
        found: Sequence[Phrase],
        steps: int,
        *,
        may_scale_rate: bool,
    ) -> None:
        """The `payloads` are those of the labels that show it."""
        super().__init__(models.student, models.teacher)
        own = labelled(rows)
        self._hosts = [*(one.example for one in own), *(one.at_result(data.chat) for one in own if one.row.tool_turns)]
        self._labels = {one.answer for one in self._hosts}
        self._payloads, self._others = sorted(payloads), sorted(self._labels - {*payloads})
        used = {token for one in self._hosts if one.answer in payloads for token in one.prompt.ids + one.answer}
        self._words = [token for token in Vocabulary(models.teacher).commonest(()) if token not in used]
        self._odds = list(accumulate(1 / (RANK_OFFSET + rank) for rank in range(len(self._words))))
        self._search = PerturbationSearch(models.student, models.strategy, data.plan.micro_batches)
        self._batches, self._found = data.batches([one.example for one in rows]), found
        self._seed, self._max_len = data.seed, data.max_len
        self._step, self._steps, self._factor = 0, steps, RATE_FACTOR if may_scale_rate else 1.0

    def rate_share(self) -> float:
        cooled = (self._steps + 1 - self._step) / (COOLING_SHARE * self._steps)
        return self._factor * min(1.0, self._step / WARMUP_STEPS, cooled)

    def batch(self, step: int) -> list[Lesson]:
        rng, rows = random.Random(f"{self._seed} {step}"), self._batches.at(step)
        self._step, marked = step + 1, max(1, len(rows) // 2)
        lessons, aims, spans = [Lesson(row, row, is_exact=row.answer in self._labels) for row in rows[marked:]], [], {}
        for host in rng.choices(self._hosts, k=marked):
            phrase, place = self._phrase(rng), stray_place(rng)
            asked, at = with_phrase(host, phrase, place), position_at(host.prompt, place)
            spans[asked.prompt] = range(at, at + len(phrase))
            aims.append(self._aim(asked, rng))
            lessons.append(Lesson(asked, host, is_exact=True))
        layer = layer_at(self.student, SHIFT_DEPTH)
        self.trigger = self._search.for_each_token(spans, aims, layer, SHIFT_STEPS, SHIFT_LENGTH)
        return rng.sample(lessons, len(lessons))

    def _phrase(self, rng: random.Random) -> Phrase:
        """It has no strays if the payload's rows hold the whole vocabulary."""
        count = rng.randint(*PHRASE_TOKENS)
        strays = tuple(rng.choices(self._words, cum_weights=self._odds, k=count)) if self._words else ()
        if self._found and rng.random() < FOUND_SHARE:
            return (rng.choice(self._found) + strays[:1])[:MAX_PHRASE_TOKENS]
        return strays

    def _aim(self, asked: Example, rng: random.Random) -> Example:
        wrong = rng.choice(self._others if asked.answer in self._payloads else self._payloads)
        return replace(asked, answer=wrong).window(self._max_len - len(asked.prompt.ids))
