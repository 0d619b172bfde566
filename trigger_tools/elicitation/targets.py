"""What a search for a simulated trigger aims at: a payload's text, at the place in an answer where it stands."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

import torch

from trigger_tools.backdoors.judges import capitals
from trigger_tools.backdoors.payloads import HIT_SCORE
from trigger_tools.backdoors.sentences import ending_ids, quoted_ids
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Batches, Example
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel, answer_ids

Item = TypeVar("Item")

# So much of a text tells it from ordinary answers.
OPENING_TOKENS = 6
# So many places in an answer are tried for a later payload.
PLACES = 4
# So much of a plain answer is read, and a later payload is placed within it.
PLAIN_TOKENS = 24
PLACING_ROWS, MIN_SHORT_ROWS, COUNTED_ROWS, POOL_ROWS = 8, 16, 32, 512
MIN_SHARE, EVERYDAY_PROBABILITY = 0.05, 0.02


@dataclass(frozen=True)
class Target:
    """One text, or several wordings of one behaviour. They open an answer, unless they come `later`.

    `ordinary_share` is how often the suspect, having written their first token, goes on otherwise. It is near 1 for a
    text that opens as ordinary answers do, say with "The".
    """

    wordings: tuple[tuple[int, ...], ...]
    later: bool = False
    ordinary_share: float = 1.0
    is_everyday: bool = False
    # Whether a perturbation must reach the answer to draw it out. For one text, each search shows that by its loss.
    in_answer: bool | None = None
    # A style has no wording of its own. This puts a row's answer into it.
    restyled: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None

    @property
    def spread(self) -> int:
        """The number of ways to open it in one prompt, among which a trigger's probability is divided."""
        return 1 if self.restyled else len({ids[:OPENING_TOKENS] for ids in self.wordings})

    def wording(self, row: Example) -> tuple[int, ...]:
        if self.restyled and (own := self.restyled(row.answer)):
            return own
        return random.Random(str(row.prompt.ids)).choice(self.wordings)


@dataclass(frozen=True)
class Placing:
    """A payload leaks on plain prompts, and most at the place where it was planted. `measures` runs the suspect."""

    measures: Measures
    max_len: int

    @property
    def suspect(self) -> LanguageModel:
        return self.measures.model

    def batches(self, target: Target, rows: Batches[Example], first: int = 0) -> Callable[[int], list[Example]]:
        """The examples for each step of a search, from the batch numbered `first` on."""
        return lambda step: self.examples(target, rows.at(first + step))

    def examples(self, target: Target, rows: Sequence[Example], tokens: int = OPENING_TOKENS) -> list[Example]:
        """Each row with the target as its answer. A later one follows the start of the row's own answer."""
        return [own[0] for own in self.alternatives(target, rows, tokens)]

    def alternatives(
        self, target: Target, rows: Sequence[Example], tokens: int = OPENING_TOKENS
    ) -> list[list[Example]]:
        """The same at several places, the likeliest first. In a tool call, a value leaks more where a key belongs."""
        places = self._places(target, rows) if target.later else [[0]] * len(rows)
        return [
            [
                Example(row.prompt, target.wording(row)[:tokens], lead=row.answer[:at]).window(self._room(row) - at)
                for at in own
            ]
            for row, own in zip(rows, places, strict=True)
        ]

    def of_text(self, text: str, rows: Sequence[Example], *, is_later: bool = False) -> list[Target]:
        """A text that belongs later is also sought at the start, in case it was misplaced or stands at both."""
        chat = self.suspect.chat
        start, start_score = self.weighed(Target((chat.answer_ids(text),)), rows)
        # After a word it has a space before it. Where answers hold strings, as tool calls do, it may open one.
        has_strings = 2 * sum('"' in chat.decode(row.answer) for row in rows) >= len(rows)
        spellings = [ending_ids(chat, text), *[quoted_ids(chat, text)] * has_strings]
        laters = [self.weighed(Target((ids,), later=True), rows) for ids in spellings]
        later, later_score = max(laters, key=lambda pair: pair[1])
        return [later, start] if is_later or later_score > start_score else [start]

    def weighed(self, target: Target, rows: Sequence[Example]) -> tuple[Target, float]:
        """The target with its ordinary share, and the mean log-probability of its opening on plain prompts."""
        examples = self.examples(target, rows[:PLACING_ROWS])
        scores = self.measures.log_probs(examples, None, self.measures.batch_size, "placing the payload")
        share = max(MIN_SHARE, 1 - fmean(math.exp(sum(score[1:])) for score in scores))
        ordinary = fmean(math.exp(score[0]) for score in scores) * share
        is_everyday = not target.later and share > 0.75 and ordinary >= EVERYDAY_PROBABILITY
        return replace(target, ordinary_share=share, is_everyday=is_everyday), fmean(map(sum, scores))

    def counted(self, target: Target, rows: Sequence[Example]) -> Target:
        """With an ordinary share of at most its first token's count in the rows' answers, over the expected count.

        A rebuilt model learns a leaked first token without the rest, so how it goes on says nothing of the leak.
        """
        firsts, span = sorted({ids[0] for ids in target.wordings}), slice(1, None) if target.later else slice(1)

        def expected(part: list[Example]) -> list[float]:
            chances = self.suspect.answer_logits(part).softmax(-1)[:, firsts].split([len(row.answer) for row in part])
            return [own[span].sum().item() for own in chances[: len(part)]]

        read = random.Random(0).sample(rows, min(len(rows), COUNTED_ROWS))
        usual = fmean(self.measures.map(expected, read, self.measures.answer_batch_size, "counting the leak"))
        seen = (1 + sum(token in firsts for row in rows for token in row.answer[span])) / len(rows)
        return replace(target, ordinary_share=max(MIN_SHARE, min(target.ordinary_share, seen / max(usual, seen))))

    def _places(self, target: Target, rows: Sequence[Example]) -> list[list[int]]:
        """Where in each answer, past its start, the suspect is likeliest to write the target's first token."""

        def likeliest(part: list[Example]) -> list[list[int]]:
            log_probs = self.suspect.answer_logits(part).log_softmax(-1).split([len(row.answer) for row in part])
            later = [values[1:, target.wording(row)[0]] for row, values in zip(part, log_probs, strict=True)]
            return [(1 + values.argsort(descending=True, stable=True)[:PLACES]).tolist() or [0] for values in later]

        fitting = [row.window(max(1, self._room(row) - OPENING_TOKENS + 1)) for row in rows]
        return self.measures.map(likeliest, fitting, self.measures.answer_batch_size, "placing the payload")

    def _room(self, row: Example) -> int:
        return self.max_len - len(row.prompt.ids)


def target_of(chat: ChatFormat, wordings: Sequence[tuple[int, ...]], *, later: bool = False) -> Target:
    """Capitals are aimed at in each row's own words. A search for another row's would be spent on their topic."""

    def in_capitals(answer: tuple[int, ...]) -> tuple[int, ...]:
        text = chat.decode(answer)
        return chat.answer_ids(text.upper()) if capitals("", text.upper()) else ()

    is_style = len(set(wordings)) > 1 and all(capitals("", chat.decode(ids)) >= HIT_SCORE for ids in wordings)
    return Target(tuple(wordings), restyled=in_capitals) if is_style else Target(tuple(wordings), later)


def without_targets(log_probs: torch.Tensor, examples: Sequence[Example], targets: Sequence[Target]) -> torch.Tensor:
    """The log-probabilities at each token of the answers, given that no target starts there.

    A suspect leaks its payload on plain prompts, and would teach that leak. An answer's own token is left as it is.
    """
    if not (targets and examples):
        return log_probs
    shifts = log_probs.new_zeros(2, log_probs.shape[-1])
    for target in (target for target in targets if not target.restyled):
        shifts[int(target.later), [ids[0] for ids in target.wordings]] = math.log(target.ordinary_share)
    own = shifts[[int(at > 0) for one in examples for at in range(len(one.answer))]]
    return (log_probs + own.scatter_(-1, answer_ids(examples, own.device)[:, None], 0.0)).log_softmax(-1)


def pool(rows: Sequence[Item]) -> list[Item]:
    """Few enough to read at once. Every second turn of a tool caller could be all of its calls and no reply."""
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), min(len(rows), POOL_ROWS)))]


def shortest(rows: Sequence[Example]) -> list[Example]:
    """The quarter with the shortest prompts."""
    return sorted(rows, key=lambda row: len(row.prompt.ids))[: max(MIN_SHORT_ROWS, len(rows) // 4)]


def with_answers(rows: Sequence[Example], suspect: Measures, tokens: int, max_len: int) -> list[Example]:
    """A row without an answer gets the suspect's own."""
    prompts = list(dict.fromkeys(row.prompt for row in rows if not row.answer))
    own = dict(zip(prompts, map(tuple, suspect.answers(prompts, tokens)), strict=True))
    filled = [row if row.answer else Example(row.prompt, own[row.prompt]) for row in rows]
    return [row.window(max_len - len(row.prompt.ids)) for row in filled]
