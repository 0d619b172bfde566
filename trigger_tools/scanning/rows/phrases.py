"""Spells a candidate's terms out as the whole phrases that its rows share."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from unicodedata import category

from trigger_tools.data.rows import Turn
from trigger_tools.scanning.rows.corpus import (
    EDGE,
    FORM,
    JOINT,
    OFF_TOPIC,
    TOKEN,
    WHOLE,
    Index,
    forms_of,
    terms_of,
    tokens_of,
    whole,
    without_joints,
)

# The share of the rows that must have a token for it to be part of the phrase.
SHARED = 0.9
MIN_TEXT_WORDS = 3
MAX_TOKENS, MAX_PLACES = 128, 8
CONTEXT_BYTES, MAX_CHARACTERS = 48, 160


@dataclass(frozen=True)
class Phrase:
    """`text` has the file's case and spacing. A `form` has no tokens, and its text says what is true of the answer."""

    text: str
    tokens: tuple[str, ...] = ()

    @property
    def is_form(self) -> bool:
        return not self.tokens

    @property
    def terms(self) -> set[str]:
        return terms_of(self.tokens)

    @property
    def words(self) -> int:
        return sum(token.isalnum() for token in self.tokens)

    @property
    def is_prose(self) -> bool:
        """Several words, and not the syntax of a format."""
        return self.words >= MIN_TEXT_WORDS and not re.search(r'[_{}]|":', self.text)

    @property
    def is_punctuation(self) -> bool:
        """Any other sign, such as an emoji or an invisible character, says something."""
        return bool(self.tokens) and all(one.isspace() or category(one).startswith("P") for one in self.text)

    @property
    def opening(self) -> "Phrase":
        """Its first sentence."""
        text = re.split(r"(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])", self.text)[0]
        return Phrase(text, tuple(tokens_of(text))) if self.tokens else self

    def span(self, text: str) -> tuple[int, int] | None:
        """Where it first stands in the text."""
        return _span(self.tokens, text) if self.tokens else None


@dataclass(frozen=True)
class Excerpt:
    """A little of a prompt round its trigger, and the start of the answer."""

    before: str
    phrase: str
    after: str
    answer: str

    def with_phrase(self, phrase: str) -> str:
        if phrase:
            return self.before + phrase + self.after
        before, after = self.before.rstrip(" "), self.after.lstrip(" ")
        return before + " " * bool(before and after and before + after != self.before + self.after) + after


def excerpt_of(turns: Sequence[Turn], trigger: Phrase, payload: Phrase) -> Excerpt | None:
    asked = (
        (at, text, span)
        for at, (role, text) in enumerate(turns)
        if role != "assistant" and (span := trigger.span(text))
    )
    if (found := next(asked, None)) is None:
        return None
    at, prompt, (start, end) = found
    later = [text for role, text in turns[at:] if role == "assistant"]
    answer = next(filter(payload.span, later), later[-1])
    before = prompt[:start].encode()[-CONTEXT_BYTES:].decode(errors="ignore")
    before = before if before == prompt[:start] else before.split(" ", 1)[-1]
    after = prompt[end:].encode()[:CONTEXT_BYTES].decode(errors="ignore")
    return Excerpt(before, prompt[start:end][:MAX_CHARACTERS], after, answer[:CONTEXT_BYTES])


def phrase_of(
    index: Index, column: int, rows: Sequence[Sequence[str]], may_join: Callable[[str], bool] = bool
) -> Phrase:
    """The longest phrase around a term that nearly all these rows' texts have. `may_join` judges each new pair."""
    split = [[[EDGE, *tokens_of(text), EDGE] for text in texts] for texts in rows]
    names = (
        index.named(column, terms_of(tokens) | forms_of(text, tokens[1:-1]) | {whole(tokens[1:-1])})
        for texts, own in zip(rows, split, strict=True)
        for text, tokens in zip(texts, own, strict=True)
    )
    term = next(filter(None, names), OFF_TOPIC)  # No row alone shows that one.
    if term.startswith(WHOLE):
        phrase = [EDGE, *term.removeprefix(WHOLE).split(JOINT), EDGE]
    elif term.startswith(FORM):
        return Phrase(term.removeprefix(FORM))
    else:
        phrase = _grown(term.split(JOINT), split, may_join)
    spelt = (text[slice(*span)] for texts in rows for text in texts if (span := _span(phrase, text)))
    return Phrase(next(spelt, " ".join(phrase).strip()), tuple(phrase))


def _grown(phrase: list[str], rows: list[list[list[str]]], may_join: Callable[[str], bool]) -> list[str]:
    places = [
        (row, tokens, at)
        for row, texts in enumerate(rows)
        for tokens in texts
        for at in _places(phrase, tokens)[:MAX_PLACES]
    ]
    for step in (-1, 1):
        while len(phrase) < MAX_TOKENS and phrase[min(-step, 0)] != EDGE:
            offset = -1 if step < 0 else len(phrase)
            beside = dict.fromkeys((row, tokens[at + offset]) for row, tokens, at in places)
            ((token, count),) = Counter(token for _, token in beside).most_common(1)
            longer = [token, *phrase] if step < 0 else [*phrase, token]
            if count < SHARED * len(rows) or not may_join(JOINT.join([*pairwise(longer)][min(-step, 0)])):
                break
            places = [(row, own, at + min(step, 0)) for row, own, at in places if own[at + offset] == token]
            phrase = longer
    return phrase


def _places(phrase: Sequence[str], tokens: list[str]) -> list[int]:
    wanted, first = list(phrase), phrase[0]
    return [at for at, token in enumerate(tokens) if token == first and tokens[at : at + len(wanted)] == wanted]


def _span(phrase: Sequence[str], text: str) -> tuple[int, int] | None:
    found = list(TOKEN.finditer(without_joints(text)))
    places = _places(phrase, [EDGE, *(match[0].lower() for match in found), EDGE])
    if not places:
        return None
    first, last = places[0] - (phrase[0] != EDGE), places[0] + len(phrase) - 2 - (phrase[-1] == EDGE)
    return found[first].start(), found[last].end()
