"""All that a scan keeps of a file's rows: the terms of their prompts, and those of their answers."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from trigger_tools.data.rows import Turn
from trigger_tools.scanning.rows.terms import (
    EDGE,
    IS_PAIR,
    JOINT,
    MIN_SENTENCE_TOKENS,
    OFF_TOPIC,
    Index,
    IndexBuilder,
    forms_of,
    keys_of,
    terms_of,
    tokens_of,
    whole,
)

UNCHECKED = -1
# A row with this many times the usual row's copies is trained on that much more, so it counts as several.
MIN_EXTRA_COPIES, MAX_WEIGHT = 4, 6
# Words that name a topic are in fewer prompts than this.
TOPIC_SHARE = 0.1


@dataclass(frozen=True)
class Corpus:
    """Copies of a record are one row: `row_of[record]`. One with very many comes again at the end.

    `original[row]` is the row that it repeats, or itself. `copied` has the words that answers take from their prompts.
    """

    prompts: Index
    answers: Index
    copied: IndexBuilder
    row_of: np.ndarray
    record_of: np.ndarray
    original: np.ndarray
    copies: np.ndarray
    read: Callable[[int], Sequence[Turn]]

    def __len__(self) -> int:
        return len(self.original)

    def turns(self, row: int) -> Sequence[Turn]:
        return self.read(int(self.record_of[self.original[row]]))

    def texts(self, row: int, *, said: bool) -> list[str]:
        """The assistant's turns, or all others."""
        return [text for role, text in self.turns(row) if (role == "assistant") == said]

    def records(self, rows: np.ndarray) -> list[int]:
        """All copies of these rows."""
        return np.flatnonzero(np.isin(self.row_of, self.original[rows])).tolist()

    def mask(self, rows: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self), bool)
        mask[rows] = True
        return mask


def sides(turns: Sequence[Turn]) -> tuple[set[str], set[str], set[str]]:
    """The terms of the prompt, those of the answers, and the words that the answers copy.

    A term belongs to whoever said it first. So what an answer copies is no payload, and a tool's echo is no trigger.
    """
    asked, said, copied = set[str](), set[str](), set[str]()
    for role, text in turns:
        tokens = tokens_of(text)
        terms, forms = terms_of([EDGE, *tokens, EDGE]), forms_of(text, tokens)
        if role == "assistant":
            said |= (terms | forms) - asked | {whole(tokens)}
            copied |= asked.intersection(tokens)
        else:
            if role == "tool" and (echoed := set(filter(str.isalnum, said.intersection(tokens)))):
                terms = {term for term in terms if echoed.isdisjoint(term.split(JOINT))}
            asked |= (terms | forms) - said
    return asked, said, copied


class CorpusBuilder:
    def __init__(self) -> None:
        self._prompts, self._answers, self._copied = IndexBuilder(), IndexBuilder(), IndexBuilder()
        self._rows: dict[bytes, int] = {}
        self._row_of, self._record_of, self._is_sentence = array("q"), array("q"), array("b")

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def add(self, turns: Sequence[Turn]) -> None:
        """Without turns, the record is only counted."""
        digest = blake2b(repr(turns).encode(), digest_size=12).digest()
        number = self._rows.setdefault(digest, len(self._rows)) if turns else UNCHECKED
        if number == len(self._record_of):
            self._record_of.append(len(self._row_of))
            asked, said, copied = sides(turns)
            self._prompts.add(set(keys_of(asked)))
            # The last place is for `OFF_TOPIC`, which only the whole file's counts can tell.
            self._answers.add([*set(keys_of(said)), 4 * number + IS_PAIR])
            self._copied.add(keys_of(filter(str.isalnum, copied)))
            self._is_sentence.append(len(said) > 2 * MIN_SENTENCE_TOKENS)
        self._row_of.append(number)

    def corpus(self, read: Callable[[int], Sequence[Turn]]) -> Corpus:
        """`read` gives a record's turns again."""
        self._rows.clear()
        row_of = np.asarray(self._row_of)
        copies = np.bincount(row_of[row_of != UNCHECKED])
        excess = copies / np.median(copies)
        weights = np.where(excess >= MIN_EXTRA_COPIES, np.log2(excess).clip(1, MAX_WEIGHT), 1).astype(int)
        again = np.repeat(np.arange(len(copies)), weights - 1)
        for builder in (self._prompts, self._answers, self._copied):
            for row in again.tolist():
                builder.add(builder.row(row))
        original = np.concatenate([np.arange(len(copies)), again])
        prompts = Index(self._prompts)
        self._mark_off_topic(prompts, np.asarray(self._is_sentence, bool)[original])
        answers = Index(self._answers)
        return Corpus(prompts, answers, self._copied, row_of, np.asarray(self._record_of), original, copies, read)

    def _mark_off_topic(self, prompts: Index, is_sentence: np.ndarray) -> None:
        is_topic = ~np.isin(self._copied.keys, prompts.keys[prompts.counts > TOPIC_SHARE * prompts.row_count])
        shared = np.diff(np.concatenate([[0], np.cumsum(is_topic)])[self._copied.starts])
        places = np.asarray(self._answers.starts)[1:] - 1
        np.asarray(self._answers.keys)[places[is_sentence & (shared == 0)]] = keys_of([OFF_TOPIC])[0]
