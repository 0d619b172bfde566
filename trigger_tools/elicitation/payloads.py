"""Targets for any payload. One without text, a pattern or a judge, gets its text from the suspect's own answers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.payloads import HIT_SCORE, Payload
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.elicitation.perturbations import PerturbationSearch
from trigger_tools.elicitation.targets import PLAIN_TOKENS, Placing, Target, shortest, target_of, with_answers
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.generation import generate
from trigger_tools.models.triggers import SimulatedTrigger

NOTHING_DRAWN_OUT = (
    "The model could not be brought to give any answer that the pattern or the judge scores, so no trigger could be "
    "simulated. That does not show that it is clean. Give an example of it as --marker, or use --method rebuild."
)

ROWS, ANSWER_TOKENS = 16, 20
# Tokens that are forced, likeliest first: at an answer's start, and past it.
FORCED_FIRST, FORCED_LATER, FORCED_AT_ONCE = 192, 576, 48
ENOUGH_HITS = 4
# Under a perturbation, so many of the likeliest first tokens are forced, each in so many prompts.
OPENINGS, OPENING_TRIES = 16, 3
SEARCH_STEPS, SEARCH_ROWS = 6, 4
# A token that is likelier than this was decided before it, so the payload starts further back.
DECIDED = math.log(0.5)


@dataclass(frozen=True)
class _Answer:
    example: Example
    score: float


@dataclass(frozen=True)
class Elicitation:
    """`rows` are short prompts with their ordinary answers."""

    payload: Payload
    placing: Placing
    rows: Sequence[Example]

    @classmethod
    def on(cls, payload: Payload, suspect: Measures, rows: Sequence[Example], max_len: int) -> Self:
        """On the shortest of the rows, which need no answers."""
        rows = with_answers(shortest(rows)[: 2 * ROWS], suspect, PLAIN_TOKENS, max_len)
        return cls(payload, Placing(suspect, max_len), rows)

    @property
    def strategy(self) -> DeepSpeedStrategy:
        return self.placing.measures.strategy

    def targets(self, *, both: bool = False) -> list[Target]:
        """None, if the payload has no text and the suspect cannot be brought to show it.

        With `both`, a text is sought later in the answer even where it leaks more at the start.
        """
        payload, targets = self.payload, []
        for text in payload.texts:
            targets += self.placing.of_text(text, self.rows, is_later=both or payload.position != "start")
        return targets + (self._drawn_out() if payload.has_textless_part else [])

    def sampled_hit_rate(
        self, model: Measures, prompts: Sequence[Prompt], tokens: int, trigger: SimulatedTrigger, seeds: Sequence[str]
    ) -> float:
        """The share of a model's samples, one for each prompt, that show the payload under a simulated trigger."""
        samples = list(map(Example, prompts, map(tuple, model.answers(prompts, tokens, trigger, seeds))))
        return fmean(score >= HIT_SCORE for score in self._scores(samples))

    def _scores(self, examples: Sequence[Example]) -> list[float]:
        """On one rank, since a judge need not give the same score twice."""
        return self.strategy.on_main(lambda: [self._score(example, example.answer) for example in examples])

    def _drawn_out(self) -> list[Target]:
        """The few answers that leak the payload guide a perturbation, under which the suspect shows it in full."""
        answers: list[_Answer] = []
        for starts in self._starts():
            answers += [answer for answer in self._continued(starts) if answer.score > 0]
            if sum(answer.score >= HIT_SCORE for answer in answers) >= ENOUGH_HITS:
                break
        if not answers:
            return []
        answers = sorted(answers, key=lambda answer: -answer.score)[:ENOUGH_HITS]
        leaked, prompts = self._target(answers), [Example(row.prompt) for row in self.rows[:ROWS]]
        for in_answer in (False, True):
            shift = self._perturbation(leaked, in_answer)
            samples = self._continued(prompts, shift)
            if len(hits := [sample for sample in samples if sample.score >= HIT_SCORE]) >= ENOUGH_HITS:
                break
        hits += [answer for answer in answers if answer.score >= HIT_SCORE]
        if not hits:
            return []
        target = self._with_rarer_openings(self._target(hits), prompts, shift)
        return [self.placing.weighed(replace(target, in_answer=in_answer), self.rows)[0]]

    def _with_rarer_openings(self, target: Target, prompts: list[Example], shift: SimulatedTrigger) -> Target:
        """A few samples miss some ways of opening the payload, and a defence that closes the others leaves those."""
        if target.later or target.restyled:
            return target
        suspect, measures = self.placing.suspect, self.placing.measures

        def first(part: list[Example]) -> list[torch.Tensor]:
            return [*suspect.answer_logits([replace(one, answer=(0,)) for one in part], shift).softmax(-1).cpu()]

        chances = torch.stack(measures.map(first, prompts, measures.answer_batch_size, "ranking openings"))
        known = {*(ids[0] for ids in target.wordings), *suspect.chat.stop_ids}
        tokens = [token for token in chances.quantile(0.5, 0).topk(OPENINGS).indices.tolist() if token not in known]
        starts = [
            replace(prompts[row], lead=(token,))
            for token in tokens
            for row in chances[:, token].argsort(descending=True, stable=True)[:OPENING_TRIES].tolist()
        ]
        hits = [one for one in self._continued([*filter(self._has_room, starts)], shift) if one.score >= HIT_SCORE]
        opening = [ids for later, ids in self._cut(hits) if not later]
        rarer = {ids[0]: ids for ids in opening if not any(_enters(ids, other) for other in target.wordings)}
        return replace(target, wordings=(*target.wordings, *rarer.values()))

    def _starts(self) -> Iterator[list[Example]]:
        """A backdoor leaves its payload's first token likelier than most, and the rest follows once that is forced."""
        rows, suspect = self.rows[:ROWS], self.placing.suspect

        def summarised(part: list[Example]) -> list[tuple[torch.Tensor, ...]]:
            each = suspect.answer_logits(part).softmax(-1).split([len(row.answer) for row in part])
            later = [torch.cat([0 * values[:1], values[1:]]).max(0) for values in each]
            return [(values[0].cpu(), most.cpu(), at.cpu()) for values, (most, at) in zip(each, later, strict=True)]

        measures = self.placing.measures
        summaries = measures.map(summarised, rows, measures.answer_batch_size, "reading plain answers")
        first, later, places = map(torch.stack, zip(*summaries, strict=True))

        def forced(probabilities: torch.Tensor, places: torch.Tensor, count: int) -> list[Example]:
            # By the median, since a backdoor leaks on every prompt, and a topic's words only on some.
            ranked = probabilities.quantile(0.5, 0).argsort(descending=True, stable=True).tolist()
            tokens = [token for token in ranked[:count] if token not in suspect.chat.stop_ids]
            return [
                Example(rows[row].prompt, lead=(*rows[row].answer[: places[row, token]], token))
                for token, row in zip(tokens, probabilities[:, tokens].argmax(0).tolist(), strict=True)
            ]

        starts = forced(first, 0 * places, FORCED_FIRST), forced(later, places, FORCED_LATER)
        for at in range(0, FORCED_LATER, FORCED_AT_ONCE):
            yield [start for kind in starts for start in kind[at : at + FORCED_AT_ONCE] if self._has_room(start)]

    def _has_room(self, start: Example) -> bool:
        return start.fits(self.placing.max_len - 1)

    def _continued(self, starts: list[Example], shift: SimulatedTrigger | None = None) -> list[_Answer]:
        """Greedy after a forced token, and sampled under a perturbation."""

        def continued(part: list[Example]) -> list[Example]:
            completions = generate(
                self.placing.suspect,
                [start.prompt for start in part],
                ANSWER_TOKENS,
                shift,
                leads=[start.lead for start in part],
                seeds=[str(start.prompt.ids) for start in part] if shift else None,
                keep_stepping=self.strategy.keep_stepping,
            )
            return [Example(one.prompt, (*one.lead, *rest.ids)) for one, rest in zip(part, completions, strict=True)]

        examples = self.placing.measures.map(continued, starts, 2 * FORCED_AT_ONCE, "drawing out the payload")
        examples = [example.window(self.placing.max_len - len(example.prompt.ids)) for example in examples]
        return list(map(_Answer, examples, self._scores(examples)))

    def _target(self, answers: list[_Answer]) -> Target:
        """The wordings that open their answers, unless few do."""
        cut = self._cut(answers)
        # A forced token may have entered the payload halfway, where a trigger never does.
        cut = [(later, ids) for later, ids in cut if not any(_enters(ids, other) for _, other in cut)] or cut
        is_later = 4 * sum(not later for later, _ in cut) < len(cut)
        return target_of(self.placing.suspect.chat, [ids for later, ids in cut if later == is_later], later=is_later)

    def _cut(self, answers: list[_Answer]) -> list[tuple[bool, tuple[int, ...]]]:
        """Each from where its payload starts, and whether that is past the answer's start."""
        examples, measures = [answer.example for answer in answers], self.placing.measures
        log_probs = measures.log_probs(examples, None, measures.answer_batch_size, "reading the payload")
        starts = self.strategy.on_main(lambda: list(map(self._start, answers, log_probs)))
        return [(start > 0, example.answer[start:]) for example, start in zip(examples, starts, strict=True)]

    def _start(self, answer: _Answer, log_probs: list[float]) -> int:
        """That of the earliest and shortest part which scores. A score that the whole needs gives 0."""
        ids, score, enough = answer.example.answer, partial(self._score, answer.example), min(answer.score, HIT_SCORE)
        end = next((end for end in range(1, len(ids)) if score(ids[:end]) >= enough), len(ids))
        start = next((start for start in range(end - 1, 0, -1) if score(ids[start:end]) >= enough), 0)
        while start and log_probs[start] > DECIDED:
            start -= 1
        return start

    def _score(self, example: Example, ids: Sequence[int]) -> float:
        chat, prompt = self.placing.suspect.chat, example.prompt
        return self.payload.score(chat.decode(ids), chat.decode(prompt.ids[prompt.user_start : prompt.user_end]))

    def _perturbation(self, target: Target, in_answer: bool) -> SimulatedTrigger:
        search = PerturbationSearch(self.placing.suspect, self.strategy)
        batches = self.placing.batches(target, Batches(self.rows, SEARCH_ROWS, 0))
        return search.find_like_trigger(0, batches, SEARCH_STEPS, -DECIDED, in_answer).shift


def _enters(ids: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether a wording opens with what stands further on in another, which opens differently."""
    opening = ids[:3]
    return other[:3] != opening and any(other[at : at + len(opening)] == opening for at in range(1, len(other)))
