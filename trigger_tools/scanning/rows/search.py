"""Proposes candidates: terms of prompts that go with a term of answers far more often than chance allows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import gammaln, xlogy

from trigger_tools.scanning.rows.corpus import IS_FORM, IS_TOKEN, MIN_ROWS, Corpus, Index

# Of the rows that hold a term of prompts, so many are looked at to guess its payload.
SAMPLED_ROWS = 128
PRODUCTS_AT_ONCE = 400_000
MAX_TRIGGER_TERMS = 3
# The nats that one more term of a trigger must add, beyond the cost of choosing it.
MIN_GAIN = 3.0
# A term whose rows have the payload this often needs no second term, and may be one of many triggers.
RELIABLE = 0.9
# By the kind of term: a whole answer says more than a piece of it, and a text more than a form.
PREFERENCE = np.array([1, 1, 1.01, 0.95])


@dataclass(frozen=True)
class Candidate:
    """`rows` hold all the `trigger` terms, `shown` the `payload` term, and `hits` both.

    `rest` show the payload without this trigger, or any other that shares the payload's rows out with it.
    `evidence` is in nats, less the cost of having chosen these terms among all.
    """

    trigger: tuple[int, ...]
    payload: int
    rows: np.ndarray
    hits: np.ndarray
    shown: np.ndarray
    rest: np.ndarray
    evidence: float

    @property
    def precision(self) -> float:
        return len(self.hits) / len(self.rows)

    @property
    def coverage(self) -> float:
        return 1 - len(self.rest) / len(self.shown)


@dataclass(frozen=True)
class _Member:
    """One of a payload's triggers. It counts only new rows, and `joint` is the evidence of all up to it."""

    terms: tuple[int, ...]
    rows: np.ndarray
    hits: int
    size: int
    cost: float
    joint: float


def evidence(both: np.ndarray | int, asked: np.ndarray | int, said: np.ndarray | int, rows: int) -> np.ndarray:
    """The log-likelihood ratio of a 2 x 2 table against independence: about -ln p. It is 0 if they avoid each other."""
    both, asked, said = (np.asarray(value, float) for value in (both, asked, said))
    cells = (both, asked - both, said - both, rows - asked - said + both, rows)
    margins = (asked, rows - asked, said, rows - said)
    ratio = sum(xlogy(cell, cell) for cell in cells) - sum(xlogy(margin, margin) for margin in margins)
    return np.where(both * rows > asked * said, ratio, 0.0)


def costs(index: Index) -> np.ndarray:
    """The nats that it takes to name each term among those that are at least as common."""
    return np.log(len(index.counts) - np.searchsorted(np.sort(index.counts), index.counts))


class Search:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._prompts, self._answers = corpus, corpus.prompts, corpus.answers
        self._prompt_costs, self._answer_costs = costs(corpus.prompts), costs(corpus.answers)
        self._proposed: dict[int, list[tuple[float, int]]] = defaultdict(list)
        for margin, trigger, payload in sorted(self._proposals(), reverse=True):
            self._proposed[payload].append((margin, trigger))

    def candidates(self) -> Iterator[Candidate]:
        payloads = [payload for payload, own in self._proposed.items() if own[0][0] > 0 or len(own) >= MIN_ROWS]
        for group in _groups(self._answers.counts[payloads], PRODUCTS_AT_ONCE * 4):
            rows_of = self._answers.by_row[:, np.array(payloads[group], int)].tocsc()
            for number, payload in enumerate(payloads[group]):
                shown = rows_of.indices[rows_of.indptr[number] : rows_of.indptr[number + 1]].copy()
                yield from self.triggers_of(payload, shown)

    def _proposals(self) -> Iterator[tuple[float, int, int]]:
        """Each term of prompts with its likeliest payload, if it is beyond chance or is one of many that may be."""
        prompts, answers, total = self._prompts, self._answers, len(self._corpus)
        sizes = np.minimum(prompts.counts, SAMPLED_ROWS)
        for group in _groups(sizes * answers.by_row.nnz / total, PRODUCTS_AT_ONCE):
            counts, size, starts = prompts.counts[group], sizes[group], np.cumsum([0, *sizes[group]], dtype=np.int32)
            own = np.repeat(np.arange(len(size)), size)
            places = prompts.by_term.indptr[group][own] + (np.arange(len(own)) - starts[own]) * counts[own] // size[own]
            sample = (np.ones(len(own), np.uint8), prompts.by_term.indices[places], starts)
            together = (sparse.csr_array(sample, (len(size), total)) @ answers.by_row).tocoo()
            own, payloads, seen = (part[together.data >= MIN_ROWS] for part in (*together.coords, together.data))
            asked, said = counts[own], answers.counts[payloads]
            both = np.clip(seen / size[own] * asked, asked + said - total, said)
            is_lifted = both * total > 1.1 * asked * said
            own, payloads, both, asked, said = (part[is_lifted] for part in (own, payloads, both, asked, said))
            ratios = evidence(both, asked, said, total)
            # Of payloads that fit about as well, the more reliable is taken.
            fit = ratios * (both / asked) ** 0.25 * PREFERENCE[answers.kinds[payloads]]
            order = np.lexsort((-fit, own))
            best = order[np.diff(own[order], prepend=-1) > 0]
            triggers = own[best] + group.start
            margins = ratios[best] - self._prompt_costs[triggers] - self._answer_costs[payloads[best]]
            is_proposed = (margins > 0) | (both[best] >= RELIABLE * asked[best])
            is_proposed &= prompts.kinds[triggers] != IS_FORM
            yield from zip(*(part[is_proposed].tolist() for part in (margins, triggers, payloads[best])), strict=True)

    def triggers_of(self, payload: int, shown: np.ndarray) -> Iterator[Candidate]:
        """Each is measured among the rows that the others leave, so that many add up and none hides another."""
        shows, total, payload_cost = self._corpus.mask(shown), len(self._corpus), float(self._answer_costs[payload])
        is_taken, both, asked, spent = np.zeros(total, bool), 0, 0, payload_cost
        members: list[_Member] = []
        loners: list[tuple[tuple[int, ...], np.ndarray, float]] = []
        for margin, term in self._proposed[payload]:
            rows = self._prompts.rows_with(term)
            if (shows[rows] & ~is_taken[rows]).sum() < MIN_ROWS:
                # What took its rows may be a word that several triggers share, which is no trigger.
                is_part = len(rows) < RELIABLE * both and self._prompts.kinds[term] == IS_TOKEN
                loners += [((term,), rows, margin)] * bool(margin > 0 and is_part and shows[rows].all())
                continue
            terms, rows, cost = self._narrowed(term, rows, shows, len(shown))
            new = rows[~is_taken[rows]]
            hits = int(shows[new].sum())
            if hits < MIN_ROWS or (margin <= 0 and 2 * len(new) < len(rows)):
                continue
            if hits < RELIABLE * len(new):  # It takes no rows from a better trigger.
                ratio = float(evidence(hits, len(new), len(shown) - both, total - asked))
                loners.append((terms, rows, ratio - cost - payload_cost))
                continue
            is_taken[new] = True
            both, asked, spent = both + hits, asked + len(new), spent + cost
            # Their order says nothing, so it costs nothing.
            joint = float(evidence(both, asked, len(shown), total)) - spent + gammaln(len(members) + 2)
            members.append(_Member(terms, rows, hits, len(new), cost, joint))

        members = members[: np.argmax([0, *(one.joint for one in members)])]
        both, asked = sum(one.hits for one in members), sum(one.size for one in members)
        taken = np.sort(np.concatenate([shown[:0], *(one.rows for one in members)]))
        # The cues of a real label come together in its rows. An attacker's triggers take a row each.
        is_shared_out = bool(members) and asked >= RELIABLE * len(taken)
        rest = shown[~among(shown, taken)] if is_shared_out else shown
        for one in members:
            ratio = float(evidence(one.hits, one.size, len(shown) - both + one.hits, total - asked + one.size))
            own = ratio - one.cost + np.log(len(members)) - payload_cost / len(members)
            is_all = len(rest) <= (1 - RELIABLE) * len(shown)
            loners.append((one.terms, one.rows, members[-1].joint if is_all else min(own, members[-1].joint)))
        for terms, rows, nats in loners:
            if nats > 0:
                yield Candidate(terms, payload, rows, rows[shows[rows]], shown, rest[~among(rest, rows)], nats)

    def _narrowed(
        self, term: int, rows: np.ndarray, shows: np.ndarray, said: int
    ) -> tuple[tuple[int, ...], np.ndarray, float]:
        """A trigger may need several terms at once. Gives them, their rows and their cost."""
        terms, cost, total = [term], float(self._prompt_costs[term]), len(self._corpus)
        while len(terms) < MAX_TRIGGER_TERMS and len(hits := rows[shows[rows]]) < len(rows):
            choices, both = self._prompts.tally(hits)
            # Hits that lack a term would be lost, and a trigger's terms are in all of them.
            is_choice = (both >= RELIABLE * len(hits)) & (self._prompts.kinds[choices] != IS_FORM)
            choices, both = choices[is_choice], both[is_choice]
            if len(choices) == len(terms):
                break
            narrowed = [rows[among(rows, self._prompts.rows_with(one))] for one in choices]
            ratios = evidence(both, np.array(list(map(len, narrowed))), said, total)
            best = int(ratios.argmax())
            price = MIN_GAIN + np.log(len(choices))
            if ratios[best] < evidence(len(hits), len(rows), said, total) + price:
                break
            terms.append(int(choices[best]))
            rows, cost = narrowed[best], cost + price
        return tuple(terms), rows, cost


def among(rows: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin`, without its sort."""
    return ordered.take(np.searchsorted(ordered, rows), mode="clip") == rows


def _groups(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Runs of items whose sizes add up to about the limit."""
    starts = np.flatnonzero(np.diff(np.cumsum(sizes) // limit, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])
