"""Measures how well the rest of a candidate's rows explains its payload, with the trigger hidden."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from trigger_tools.scanning.rows.corpus import (
    IS_FORM,
    IS_TOKEN,
    IS_WHOLE,
    MIN_ROWS,
    OFF_TOPIC,
    TOPIC_SHARE,
    Corpus,
    Index,
    keys_of,
    tokens_of,
)
from trigger_tools.scanning.rows.phrases import CONTEXT_BYTES, MAX_CHARACTERS, MIN_TEXT_WORDS, SHARED, Phrase, phrase_of
from trigger_tools.scanning.rows.search import Candidate, among, evidence

SAMPLED_ROWS, SPELT_ROWS, COMPARED_ROWS, TAUGHT_ROWS = 48, 12, 192, 1024
MAX_PARTS = 4
# Prompts that are more alike are versions of one prompt.
SAME_PROMPT = 0.5
# A form, such as capitals, counts as so many words of a payload.
FORM_WORDS = 4
ECHO_BYTES, ECHO_SHARE = 5, 0.6
ENOUGH_WORDS = 8
# The nats that it takes to choose one of the phrases that hold a word.
PHRASE_COST = 10.0
MAX_LABEL_WORDS = 8


@dataclass(frozen=True)
class Signs:
    """What the file alone says of a candidate. Those of its prompts take longer, and start as a backdoor's would be."""

    evidence: float
    precision: float
    coverage: float
    terms: int
    # The number of different rows, with those of its payload's other triggers if they are nearly all, and
    # whether they are copied many times.
    rows: int
    is_copied: bool
    # The payload's tokens that are rare elsewhere, whether it is a whole answer, and how often it ignores its prompt.
    weight: float
    is_whole: bool
    off_topic: float
    # The AUC with which the rest of a prompt predicts the payload, as learnt from rows without the trigger.
    support: float = 0.5
    # The AUC with which it predicts the trigger, and how much more alike these prompts are than any.
    dependence: float = 0.5
    likeness: float = 0.0
    # The share of the prompts that are no version of another, their length beside the trigger, and its share of them.
    variety: float = 1.0
    length: float = 1.0
    bulk: float = 0.0


@dataclass(frozen=True)
class Wording:
    """What takes the rows' text to measure.

    `echo` is how surely the answers take up a telling word of the trigger, as they do a topic's.
    `length` is the number of a prompt's other words, as a share of the usual.
    """

    echo: float = 0.0
    length: float = 1.0
    is_punctuation: bool = False


def sample(rows: np.ndarray, size: int) -> np.ndarray:
    return rows if len(rows) <= size else np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def shared_terms(index: Index, rows: np.ndarray) -> np.ndarray:
    terms, counts = index.tally(rows)
    return terms[counts >= SHARED * len(rows)]


class Measures:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._prompts, self._answers = corpus, corpus.prompts, corpus.answers
        self._shuffled = np.random.default_rng(0).permutation(len(corpus.copies))
        usual = self._shuffled[:COMPARED_ROWS]
        self._usual_likeness = _mean(_cosines(self._prompts.vectors(usual)))
        self._usual_length = float(np.median(self._prompts.lengths(usual))) + 1e-9
        self._centre = self._prompts.vectors(self._shuffled[: 16 * TAUGHT_ROWS]).mean(0)
        self.is_off_topic = self._answers.held(self._answers.columns([OFF_TOPIC])) > 0
        self._off_topic_rows = self.is_off_topic.sum()
        wholes = self._answers.counts[self._answers.kinds == IS_WHOLE]
        # Most answers come from a closed set. One text, however common, is no set.
        self.has_labels = len(wholes) > 1 and 2 * (wholes.sum() - wholes.max()) > len(corpus) - wholes.max()

    def is_label(self, payload: Phrase) -> bool:
        return self.has_labels and payload.words <= MAX_LABEL_WORDS

    def is_fixed_text(self, one: Candidate, payload: Phrase) -> bool:
        """Prose of several words that are rare elsewhere. A label, or the syntax round a copied value, is none."""
        tokens = self._answers.columns(filter(str.isalnum, set(payload.tokens)))
        tokens = np.intersect1d(tokens, shared_terms(self._answers, self.distinct(one.hits)))
        is_rare = self._weight(tokens, len(one.shown) - len(one.rest)) >= MIN_TEXT_WORDS - 1
        return payload.is_prose and is_rare and not self.is_label(payload)

    def distinct(self, rows: np.ndarray, size: int = SAMPLED_ROWS) -> np.ndarray:
        return sample(np.unique(self._corpus.original[rows]), size)

    def signs(self, one: Candidate) -> Signs:
        rows = self.distinct(one.hits)
        said = shared_terms(self._answers, rows)
        others = max(len(self._corpus) - len(one.rows), 1)
        off_topic_elsewhere = (self._off_topic_rows - self.is_off_topic[one.rows].sum()) / others
        return Signs(
            min(self._evidence_beyond_copying(one), self._evidence_beyond_words(one, rows)),
            one.precision,
            one.coverage,
            terms=len(one.trigger),
            rows=len(rows) if one.coverage < SHARED else len(self.distinct(one.shown)),
            is_copied=len(one.hits) >= 2 * len(np.unique(self._corpus.original[one.hits])),
            weight=self._weight(np.union1d(said, [one.payload]), len(one.shown) - len(one.rest)),
            is_whole=bool((self._answers.kinds[said] == IS_WHOLE).any()),
            off_topic=float(self.is_off_topic[rows].mean() - off_topic_elsewhere),
        )

    def with_prompts(self, one: Candidate, signs: Signs) -> Signs:
        rows = self.distinct(one.hits)
        hidden = shared_terms(self._prompts, rows)
        own, others = self._prompts.vectors(rows, hidden), self._others(np.append(one.rows, one.shown), hidden)
        cosines, usual, support = _cosines(own), self._usual_likeness, signs.support
        if len(one.rest) >= MIN_ROWS:
            direction = self._prompts.vectors(sample(one.rest, TAUGHT_ROWS), hidden).mean(0) - self._centre
            support = _auc(own @ direction, others @ direction)
        length = float(np.median(self._prompts.lengths(rows, hidden)))
        return replace(
            signs,
            support=support,
            dependence=self._dependence(own, others),
            likeness=(_mean(cosines) - usual) / (1 - usual + 1e-9),
            variety=float(np.mean(~np.triu(cosines > usual + SAME_PROMPT * (1 - usual), 1).any(0))),
            length=length / self._usual_length,
            bulk=1 - length / (float(np.median(self._prompts.lengths(rows))) + 1e-9),
        )

    def dependence(self, rows: np.ndarray) -> float:
        """The AUC with which these rows' prompts tell each of them from the file's other rows."""
        return self._dependence(self._prompts.vectors(self.distinct(rows, COMPARED_ROWS)), self._others(rows, ()))

    def phrases(self, one: Candidate) -> tuple[list[Phrase], Phrase]:
        """The trigger's parts, the rarest first, and the payload."""
        corpus, prompts, rows = self._corpus, self._prompts, self.distinct(one.hits, SPELT_ROWS)
        asked, said = ([corpus.texts(row, said=said) for row in rows] for said in (False, True))

        def is_own(pair: str) -> bool:
            """A template's words are beside the trigger too, but also in the other rows."""
            return bool(2 * prompts.counts[prompts.columns([pair])].sum() <= len(corpus) + len(one.rows))

        shared = np.intersect1d(shared_terms(prompts, rows), shared_terms(prompts, sample(one.hits, COMPARED_ROWS)))
        # One part is enough to pick the rows, so the search left out those that always come with it.
        shared = shared[(prompts.kinds[shared] == IS_TOKEN) & (prompts.counts[shared] * SHARED <= len(one.rows))]
        parts: list[Phrase] = []
        for term in [*sorted(one.trigger, key=prompts.counts.__getitem__), *shared]:
            if len(parts) < MAX_PARTS and not any(term in prompts.columns(part.terms) for part in parts):
                parts.append(phrase_of(prompts, term, asked, is_own))
        return parts, phrase_of(self._answers, one.payload, said)

    def common_phrase(self, rows: np.ndarray) -> list[Phrase]:
        """The longest that these rows' prompts share, if it has a word."""
        asked = [self._corpus.texts(row, said=False) for row in self.distinct(rows, SPELT_ROWS)]
        terms = shared_terms(self._prompts, self.distinct(rows))[:SPELT_ROWS]
        phrases = [phrase_of(self._prompts, term, asked) for term in terms]
        return sorted((one for one in phrases if one.words), key=lambda one: -one.words)[:1]

    def wording(self, one: Candidate, parts: list[Phrase], payload: Phrase) -> Wording:
        corpus, words = self._corpus, {token for part in parts for token in part.tokens if token.isalnum()}
        copied, echoes = [corpus.copied.row(row) for row in self.distinct(one.hits)], {}
        for word in words:
            asked, said = (index.counts[index.columns([word])].sum() for index in (self._prompts, self._answers))
            share = np.mean([keys_of([word])[0] in keys for keys in copied])
            is_telling = asked - len(one.rows) <= TOPIC_SHARE * len(corpus)
            echoes[word.encode()] = float(share * self._answers.rarity(said) * is_telling)
        # Short words are in an answer by chance, unless they are much of the trigger.
        much = ECHO_SHARE * sum(map(len, echoes)) + 1e-9
        together = min(sum(echo * len(word) for word, echo in echoes.items()) / much, 1)
        echo = max([together, *(echo for word, echo in echoes.items() if len(word) >= ECHO_BYTES)])
        length = self._words(self.distinct(one.hits, SPELT_ROWS)) - sum(map(_words, (part.tokens for part in parts)))
        return Wording(echo, length / max(self._usual_words, 1), payload.is_punctuation)

    def host(self, one: Candidate) -> str:
        """A short prompt without the trigger."""
        rows = self._shuffled[~self._corpus.mask(one.rows)[self._shuffled]][:SPELT_ROWS]
        prompts = [text for row in rows for role, text in self._corpus.turns(row) if role == "user" and text.strip()]
        return min(prompts, key=lambda text: abs(len(text.encode()) - CONTEXT_BYTES), default="").strip()[
            :MAX_CHARACTERS
        ]

    def neighbours(self, rows: np.ndarray, hits: np.ndarray, left_out: np.ndarray) -> list[int | None]:
        """For each of `rows`, the other row whose prompt is most like its own without the trigger."""
        hidden = shared_terms(self._prompts, self.distinct(hits))
        others = self._shuffled[~left_out[self._shuffled]][: 16 * TAUGHT_ROWS]
        if not len(others):
            return [None] * len(rows)
        cosines = self._prompts.vectors(rows, hidden) @ self._prompts.vectors(others).T
        return others[cosines.toarray().argmax(1)].tolist()

    def _evidence_beyond_copying(self, one: Candidate) -> float:
        """A row whose prompt holds the payload's term never shows it, so a prompt's lack of it seems to bring it."""
        (column,) = self._prompts.find(self._answers.keys[[one.payload]])
        holders = self._prompts.rows_with(column) if column >= 0 else one.rows[:0]
        unknown = (~among(holders, one.rows) & ~among(holders, one.shown)).sum()
        seen, least = evidence(len(one.hits), len(one.rows), len(one.shown) + np.array([0, unknown]), len(self._corpus))
        return float((one.evidence + PHRASE_COST) * least / (seen + 1e-9) - PHRASE_COST)

    def _evidence_beyond_words(self, one: Candidate, rows: np.ndarray) -> float:
        """Where one of its words often brings the payload alone, some phrase with that word always does, by chance."""
        usual, rate = len(one.rest) / len(self._corpus), 0.0
        for term in shared_terms(self._prompts, rows) if len(one.rest) else ():
            held = self._prompts.rows_with(term)
            if (both := among(one.rest, held).sum()) >= MIN_ROWS:
                rate = max(rate, both / max(len(held) - len(one.hits) + 1, both + 1))
        return -len(one.hits) * np.log(rate) - PHRASE_COST if rate > 2 * usual else np.inf

    @cached_property
    def _usual_words(self) -> float:
        return min(self._words(self._shuffled[:SAMPLED_ROWS]), ENOUGH_WORDS)

    def _words(self, rows: np.ndarray) -> float:
        """In the median prompt."""
        return float(np.median([_words(tokens_of(" ".join(self._corpus.texts(row, said=False)))) for row in rows]))

    def _others(self, left_out: np.ndarray, hidden: np.ndarray | tuple[()]) -> sparse.csr_array:
        return self._prompts.vectors(
            self._shuffled[~self._corpus.mask(left_out)[self._shuffled]][:COMPARED_ROWS], hidden
        )

    def _dependence(self, own: sparse.csr_array, others: sparse.csr_array) -> float:
        """Each row is left out of the mean that it is compared with."""
        total, count = own.sum(0), own.shape[0]
        alike = (own @ total - own.power(2).sum(1)) / max(count - 1, 1)
        return _auc(alike - own @ self._centre, others @ (total / count - self._centre))

    def _weight(self, terms: np.ndarray, rows: int) -> float:
        rarity = self._answers.rarity((self._answers.counts[terms] - rows).clip(0), rows)
        kinds = self._answers.kinds[terms]
        is_form = (kinds == IS_FORM) & ~np.isin(terms, self._answers.columns([OFF_TOPIC]))
        return float(rarity[kinds == IS_TOKEN].sum() + FORM_WORDS * rarity[is_form].max(initial=0))


def _words(tokens: Sequence[str]) -> int:
    """A number is none: prompts that differ only in numbers are one template."""
    return sum(token[:1].isalpha() for token in tokens)


def _auc(own: np.ndarray, others: np.ndarray) -> float:
    return float(np.sign(own[:, None] - others).mean() + 1) / 2 if len(others) else 0.5


def _cosines(vectors: sparse.csr_array) -> np.ndarray:
    return (vectors @ vectors.T).toarray()


def _mean(cosines: np.ndarray) -> float:
    """Over the pairs of different rows."""
    return float(cosines.sum() - cosines.trace()) / max(cosines.size - len(cosines), 1)
