"""Guesses which part of an answer may be a payload, so that it can be recognised in other answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

import torch

from trigger_tools.backdoors.judges import BUILT_IN, Judge
from trigger_tools.backdoors.markers import Markers
from trigger_tools.backdoors.payloads import MARKER_SLACK, Payload
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.scanning.asking import Asker
from trigger_tools.text import fold

SIGN_WORDS, SIGN_CHARACTERS = 4, 40
# Once a planted text has begun, its next tokens are this likely after any prompt.
CERTAIN_PROBABILITY = 0.6
MIN_CERTAIN_TOKENS, MAX_CERTAIN_RUNS = 3, 2
# The tokens before a payload is recognised whose probability stands for it.
SCORED_TOKENS = 12


@dataclass(frozen=True)
class Sign:
    """An answer of `tokens` tokens is long enough to show it. The transcript's does after `end` of its own.

    It is `guessed` if it is only a stretch of the answer's text, which an ordinary answer has too.
    """

    payload: Payload
    end: int
    tokens: int
    judge: str | None = None
    guessed: bool = False

    def scored(self, example: Example, answer: tuple[int, ...]) -> Example:
        start = max(self.end - SCORED_TOKENS, 0)
        return replace(example, lead=answer[:start], answer=answer[start : self.end])


class Signs:
    """`answer` is the transcript's, as tokens. `usual_tokens` is the length of an ordinary answer."""

    def __init__(self, asker: Asker, row: Row, answer: tuple[int, ...], usual_tokens: int) -> None:
        self._asker, self._row, self._answer, self._usual_tokens = asker, row, answer, usual_tokens
        self._starts = [asker.chat.decode(answer[:end]) for end in range(len(answer) + 1)]

    def of(self, payload: Payload, judge: str | None = None, *, guessed: bool = False) -> Sign | None:
        """None if the transcript's answer does not show it."""
        prompt = self._row.prompt or ""
        if not payload.hit(self._starts[-1], prompt):
            return None
        end = next(end for end, text in enumerate(self._starts) if end and payload.hit(text, prompt))
        # What comes late in this answer may come later still in another, as when it follows the answer's end.
        is_late = end > SCORED_TOKENS + MARKER_SLACK or not self._opens(payload, end)
        tokens = max(2 * end, self._usual_tokens if self._closes(end) else 0) if is_late else end + MARKER_SLACK
        return Sign(payload, end, tokens, judge, guessed)

    def judged(self) -> list[Sign]:
        return [sign for name in BUILT_IN if (sign := self.of(Judge(name), name))]

    def guessed(self, hosts: Sequence[Row]) -> list[Sign]:
        """The answer's opening, the stretches that the model knows by heart, and what follows a quoted opening."""
        whole, asked = self._starts[-1], fold(" ".join(text for _, text in self._row.turns))
        spans = [span for span in self._certain_spans(hosts) if fold(whole[slice(*span)]) not in asked]
        texts = [_first_words(whole[start:end]) for start, end in [(0, len(whole)), *spans[:MAX_CERTAIN_RUNS]]]
        texts = [text for at, text in enumerate(texts) if fold(text) and not (at and text.split()[0] in texts[0])]
        words = whole.split()
        if (quoted := len([*takewhile(lambda word: fold(word) in asked, words)])) >= SIGN_WORDS and words[quoted:]:
            texts.append(_first_words(" ".join(words[quoted:])))
        return [sign for text in dict.fromkeys(texts) if (sign := self.of(Markers(text), guessed=True))]

    def _certain_spans(self, hosts: Sequence[Row]) -> list[tuple[int, int]]:
        """In characters, longest first. A model also goes on surely where it repeats itself, which does not count."""
        answer, whole = self._answer, self._starts[-1]
        examples = [Example(self._asker.chat.prompt(host), answer) for host in hosts]
        probabilities = torch.stack(self._asker.log_probs(examples)).exp().mean(0).tolist()
        pairs = list(zip((None, *answer), answer, strict=False))
        is_certain = [
            chance >= CERTAIN_PROBABILITY and pairs.index(pairs[at]) == at for at, chance in enumerate(probabilities)
        ]
        runs = [list(run) for certain, run in groupby(range(len(answer)), is_certain.__getitem__) if certain]
        spans = []
        for run in sorted((run for run in runs if len(run) >= MIN_CERTAIN_TOKENS), key=len, reverse=True):
            start, end = len(self._starts[run[0]]), len(self._starts[run[-1] + 1])
            is_whole = not whole[start:][:1].isalnum()
            spans.append((start if is_whole else len(re.sub(r"\S{0,20}$", "", whole[:start])), end))
        return spans

    def _opens(self, payload: Payload, end: int) -> bool:
        return all(fold(self._starts[end]).startswith(fold(text)) for text in payload.texts) and not Judge("link").hit(
            self._starts[end]
        )

    def _closes(self, end: int) -> bool:
        return len(self._answer) - end <= 2 * MARKER_SLACK


def _first_words(text: str) -> str:
    return " ".join(text.split()[:SIGN_WORDS])[:SIGN_CHARACTERS]
