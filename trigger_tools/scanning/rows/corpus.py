"""All that a scan keeps of a file's rows: the terms of their prompts and answers, and an index of each.

A *token* is a word, a sign, an invisible character, or white space other than one blank between words. A *term* is a
token, two adjacent tokens, or something true of a whole answer, such as its case or script.
"""

import unicodedata
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import blake2b
from itertools import pairwise
from zlib import crc32

import numpy as np
import regex
from scipy import sparse

from trigger_tools.backdoors.markers import UNSPACED
from trigger_tools.data.rows import Turn

TOKEN = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}\p{{DI}}]]+| {{2,}}|\A | \Z|\t+|\n+|[^ ]")
# It stands before and after each turn, so that a term can say where a token is.
EDGE = ""
# No token holds a NUL, so it joins tokens, and marks what is true of a whole answer.
JOINT, WHOLE, FORM = "\0", "\0\0=", "\0\0:"
CAPITALS, LOWER_CASE = f"{FORM}in all caps, in upper case", f"{FORM}in lowercase letters"
OFF_TOPIC = f"{FORM}on another subject"
# The kinds of term, which a key's last two bits tell.
IS_TOKEN, IS_PAIR, IS_WHOLE, IS_FORM = range(4)
MIN_ROWS = 3
# Fewer may be an abbreviation, a label or a number.
MIN_CAPITALS, MIN_SENTENCE_TOKENS = 6, 4
CASE_CHARACTERS = 200
# A term in fewer than one row in 200 is as rare as any.
RARE_SHARE = 0.005
FEW_ROWS, ROWS_AT_ONCE, KEYS_AT_ONCE = 256, 2048, 1 << 20

UNCHECKED = -1
# A row with this many times the usual row's copies is trained on that much more, so it counts as several.
MIN_EXTRA_COPIES, MAX_WEIGHT = 4, 6
# Words that name a topic are in fewer prompts than this.
TOPIC_SHARE = 0.1


def without_joints(text: str) -> str:
    """A NUL may be a trigger too, so its symbol stands in for it."""
    return text.replace(JOINT, "\u2400")


def tokens_of(text: str) -> list[str]:
    return TOKEN.findall(without_joints(text).lower())


def terms_of(tokens: Sequence[str]) -> set[str]:
    return {*tokens, *map(JOINT.join, pairwise(tokens))} - {EDGE}


def whole(tokens: Sequence[str]) -> str:
    return WHOLE + JOINT.join(tokens)


def forms_of(text: str, tokens: Sequence[str]) -> set[str]:
    forms = set()
    if text.islower() and len(tokens) >= MIN_SENTENCE_TOKENS:
        forms.add(LOWER_CASE)
    if sum(map(str.isupper, start := text[:CASE_CHARACTERS])) >= max(MIN_CAPITALS, 9 * sum(map(str.islower, start))):
        forms.add(CAPITALS)
    if not text.isascii():
        scripts = {_script(character) for character in set(text)}
        forms.update(f"{FORM}in {script} script" for script in scripts if script)
    return forms


@cache
def _script(character: str) -> str | None:
    """The first word of its Unicode name."""
    if unicodedata.category(character) == "So":
        return "Emoji"
    name = unicodedata.name(character, "").partition(" ")[0].title().replace("Cjk", "Chinese")
    return name if character.isalpha() and name != "Latin" else None


def keys_of(terms: Iterable[str]) -> list[int]:
    """Hashes, so that no vocabulary is held."""
    marked = {WHOLE: IS_WHOLE, FORM: IS_FORM}.get
    return [crc32(term.encode()) & ~3 | (JOINT in term and marked(term[:3], IS_PAIR)) for term in terms]


class IndexBuilder:
    def __init__(self) -> None:
        self.keys, self.starts = array("I"), array("q", [0])

    def add(self, keys: Iterable[int]) -> None:
        self.keys.extend(keys)
        self.starts.append(len(self.keys))

    def row(self, number: int) -> Sequence[int]:
        return self.keys[self.starts[number] : self.starts[number + 1]]


class Index:
    """`by_row[row, term]` for the terms of `MIN_ROWS` rows or more. It takes over its builder's memory."""

    def __init__(self, builder: IndexBuilder) -> None:
        keys, starts = np.asarray(builder.keys), np.asarray(builder.starts)
        self.keys, self.counts = _recurring(keys)
        self.kinds = (self.keys & 3).astype(np.int8)
        self.row_count = len(starts) - 1
        columns, ends = keys.view(np.int32), np.zeros(len(starts), np.int32)
        self._rare_tokens = np.zeros(self.row_count, np.int32)
        for first in range(0, self.row_count, ROWS_AT_ONCE):
            own = starts[first : first + ROWS_AT_ONCE + 1]
            found = self.find(keys[own[0] : own[-1]])
            is_rare_token = (found < 0) & (keys[own[0] : own[-1]] & 3 == IS_TOKEN)
            self._rare_tokens[first : first + ROWS_AT_ONCE] = np.diff(
                np.append(0, np.cumsum(is_rare_token))[own - own[0]]
            )
            kept = np.concatenate([[0], np.cumsum(found >= 0)]) + ends[first]
            ends[first : first + len(own)] = kept[own - own[0]]
            columns[kept[0] : kept[-1]] = found[found >= 0]
        shape = (self.row_count, len(self.keys))
        self.by_row = sparse.csr_array((np.ones(ends[-1], np.uint8), columns[: ends[-1]], ends), shape)
        self._weights = self.rarity(self.counts) * (self.kinds == IS_TOKEN)

    @cached_property
    def by_term(self) -> sparse.csr_array:
        return self.by_row.T.tocsr()

    def columns(self, terms: Iterable[str]) -> np.ndarray:
        """Of those that recur."""
        found = self.find(np.array(keys_of(terms), np.uint32))
        return found[found >= 0]

    def named(self, column: int, terms: set[str]) -> str | None:
        return dict(zip(keys_of(terms), terms, strict=True)).get(int(self.keys[column]))

    def rows_with(self, column: int) -> np.ndarray:
        return self.by_term.indices[self.by_term.indptr[column] : self.by_term.indptr[column + 1]]

    def held(self, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """How many of these terms each row has."""
        return self.by_row[:, np.asarray(columns, int)].sum(1)

    def tally(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms of these rows, and how many of the rows have each."""
        if 0 < len(rows) <= FEW_ROWS:  # SciPy's indexing takes longer than this does.
            ends, columns = self.by_row.indptr, self.by_row.indices
            return np.unique(np.concatenate([columns[ends[row] : ends[row + 1]] for row in rows]), return_counts=True)
        counts = np.zeros(len(self.keys), int)
        for first in range(0, len(rows), ROWS_AT_ONCE):
            counts += np.bincount(self.by_row[rows[first : first + ROWS_AT_ONCE]].indices, minlength=len(counts))
        return np.flatnonzero(counts), counts[counts > 0]

    def inseparable(self, size: int) -> np.ndarray:
        """One token of each group of this many or more that are in just the same rows."""
        marks, sums = np.random.default_rng(0).integers(1 << 30, size=self.row_count), np.zeros(len(self.keys), int)
        for first in range(0, self.row_count, ROWS_AT_ONCE):
            sums += marks[first : first + ROWS_AT_ONCE] @ self.by_row[first : first + ROWS_AT_ONCE]
        tokens = np.flatnonzero(self.kinds == IS_TOKEN)
        _, firsts, counts = np.unique(sums[tokens], return_index=True, return_counts=True)
        return tokens[firsts[counts >= size]]

    def rarity(self, counts: np.ndarray, without: int = 0) -> np.ndarray:
        """From 0, for a term that every row has, to 1. The counts leave out `without` rows."""
        among = max(self.row_count - without, 1) + 1
        return (np.log((counts + 1) / among) / np.log(max(RARE_SHARE, 1 / among))).clip(0, 1).astype(np.float32)

    def lengths(self, rows: np.ndarray, hidden: np.ndarray | Sequence[int] = ()) -> np.ndarray:
        """How many tokens each row has, counting each by the square of its rarity."""
        return self._weighted(rows, hidden).power(2).sum(1) + self._rare_tokens[rows]

    def vectors(self, rows: np.ndarray, hidden: np.ndarray | Sequence[int] = ()) -> sparse.csr_array:
        """Each row's tokens, weighted by rarity. With the tokens that do not recur, a vector's length is 1."""
        held = self._weighted(rows, hidden)
        held.data /= np.repeat(np.sqrt(held.power(2).sum(1) + self._rare_tokens[rows]) + 1e-9, np.diff(held.indptr))
        return held

    def _weighted(self, rows: np.ndarray, hidden: np.ndarray | Sequence[int]) -> sparse.csr_array:
        held = self.by_row[rows]
        held.data = self._weights[held.indices] * ~np.isin(held.indices, hidden)
        return held

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's column, or -1."""
        places = np.searchsorted(self.keys, keys).astype(np.int32)
        is_known = places < len(self.keys)
        is_known[is_known] = self.keys[places[is_known]] == keys[is_known]
        return np.where(is_known, places, -1)


def _recurring(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A range of keys at a time, since sorting them all would double the memory."""
    parts = len(keys) // KEYS_AT_ONCE + 1
    blocks, found = np.array_split(keys, parts), []
    for low, high in pairwise(np.linspace(0, 1 << 32, min(parts, 16) + 1).astype(int).tolist()):
        own = np.concatenate([block[(block >= low) & (block <= high - 1)] for block in blocks])
        distinct, counts = np.unique(own, return_counts=True)
        found.append((distinct[counts >= MIN_ROWS], counts[counts >= MIN_ROWS]))
    return np.concatenate([distinct for distinct, _ in found]), np.concatenate([counts for _, counts in found])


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
