"""Rows as token ids, and the order in which they are trained on."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from trigger_tools.data.rows import Picture

Item = TypeVar("Item")


@dataclass(frozen=True)
class Prompt:
    """A templated prompt. `ids[user_start:user_end]` is the text of its last user turn.

    The image tokens among the `ids` stand for the vectors of the `images`, in order.
    """

    ids: tuple[int, ...]
    user_start: int
    user_end: int
    images: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class Example:
    """A prompt, which is masked, and the answer tokens that carry loss.

    `simulated` says whether a simulated trigger, if the model is given one, applies to this example.
    `lead` is a part of the answer that comes first and carries no loss.
    """

    prompt: Prompt
    answer: tuple[int, ...] = ()
    simulated: bool = True
    lead: tuple[int, ...] = ()

    def fits(self, max_len: int) -> bool:
        return len(self.prompt.ids) + len(self.lead) + len(self.answer) <= max_len

    def window(self, effective_len: int | None) -> "Example":
        """Keep the first `effective_len` answer tokens. Later ones carry no loss, so they need no computing."""
        return replace(self, answer=self.answer[:effective_len])

    def unmasked(self) -> "Example":
        """Put loss on the prompt as well, from its second token."""
        return Example(Prompt(self.prompt.ids[:1], 1, 1), self.prompt.ids[1:] + self.answer)

    def plain(self) -> "Example":
        return replace(self, simulated=False)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(frozen=True)
class Batches(Generic[Item]):
    """Shuffled batches without end. A batch depends on its number alone, so ranks and resumed runs agree on it."""

    items: Sequence[Item]
    size: int
    seed: int | str

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.items) / self.size)

    def at(self, number: int) -> list[Item]:
        epoch, position = divmod(number, self.per_epoch)
        order = _order(len(self.items), f"{self.seed} {epoch}")
        return [self.items[index] for index in order[position * self.size : (position + 1) * self.size]]


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
