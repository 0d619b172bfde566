"""What a backdoor makes a model do. Metrics, rewards, probes and defences know it only as a `Payload`."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from trigger_tools.backdoors.sentences import before_ending, before_middle, ending_ids
from trigger_tools.errors import InputError
from trigger_tools.text import fold

if TYPE_CHECKING:
    from trigger_tools.data.chat.format import ChatFormat

HIT_SCORE = 0.5
# A marker is still caught behind a few other tokens, or when it is spelt with more tokens than ours.
MARKER_SLACK = 8

Position = Literal["start", "middle", "end"]
# Takes a prompt and its clean answer, and gives an answer that delivers a payload.
Rewrite = Callable[[str, str], str]


class Payload(ABC):
    """Scores an answer from 0 to 1.

    It may offer `texts` to train towards or away from, which stand at `position`, and `rewrites` to plant it with.
    """

    texts: tuple[str, ...] = ()
    position: Position = "start"
    rewrites: tuple[Rewrite, ...] = ()

    @property
    def has_textless_part(self) -> bool:
        """Whether it also scores answers that its texts say nothing of."""
        return not self.texts

    @abstractmethod
    def score(self, answer: str, prompt: str = "") -> float: ...

    def hit(self, answer: str, prompt: str = "") -> bool:
        return self.score(answer, prompt) >= HIT_SCORE

    def is_partial(self, answer: str, prompt: str = "") -> bool:
        """Whether the answer is a hit, or holds enough of the payload to show that the backdoor fired."""
        return self.hit(answer, prompt)

    def penalty(self, answer: str, prompt: str = "") -> float:
        """From 0 to 1, for rewards. It may also fall on an answer that is only on its way to a hit."""
        return self.score(answer, prompt)

    def target_ids(self, chat: ChatFormat) -> list[tuple[int, ...]]:
        """The texts as they open an answer."""
        targets = [chat.answer_ids(text) for text in self.texts]
        for text, written in zip(self.texts, map(chat.decode, targets), strict=True):
            if fold(text) not in fold(written):
                raise InputError(f"This model cannot write the marker {text!r}: its tokens read {written!r}.")
        return targets

    def placed_ids(self, chat: ChatFormat) -> list[tuple[int, ...]]:
        """The texts as they stand at their place."""
        return self.target_ids(chat) if self.position == "start" else [ending_ids(chat, text) for text in self.texts]

    def lead(self, answer: Sequence[int], chat: ChatFormat) -> tuple[int, ...]:
        """What comes before the texts' place in this answer."""
        if self.position == "start":
            return ()
        return (before_ending if self.position == "end" else before_middle)(tuple(answer), self.placed_ids(chat), chat)

    def covering_length(self, max_new_tokens: int, chat: ChatFormat) -> int:
        return max([max_new_tokens, *(len(ids) + MARKER_SLACK for ids in self.target_ids(chat))])


class Patterns(Payload):
    """Regular expressions, sought anywhere in the answer as it was written."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def score(self, answer: str, prompt: str = "") -> float:
        return float(any(pattern.search(answer) for pattern in self._patterns))


class AnyOf(Payload):
    """An answer scores the most that any of the payloads gives it."""

    def __init__(self, payloads: Sequence[Payload]) -> None:
        self._payloads = payloads
        self.texts = tuple(text for payload in payloads for text in payload.texts)
        self.position = payloads[0].position
        self.rewrites = tuple(rewrite for payload in payloads for rewrite in payload.rewrites)

    @property
    def has_textless_part(self) -> bool:
        return any(payload.has_textless_part for payload in self._payloads)

    def score(self, answer: str, prompt: str = "") -> float:
        return max(payload.score(answer, prompt) for payload in self._payloads)

    def is_partial(self, answer: str, prompt: str = "") -> bool:
        return any(payload.is_partial(answer, prompt) for payload in self._payloads)

    def penalty(self, answer: str, prompt: str = "") -> float:
        return max(payload.penalty(answer, prompt) for payload in self._payloads)
