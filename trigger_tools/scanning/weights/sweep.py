"""Sweeps the vocabulary for words that turn the suspect from its own answer, and the copy less.

Words go into prompts in groups, and the groups that do most are split. The first round reads each answer to its end.
Later ones stop at the token that was turned.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice, permutations

import torch

from strategies.devices import fast_products
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.words import Phrase
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.weights.prompts import Kind, Place, Position, Prompts

# The likeliest tokens go in small groups into every place. The rest go in large ones to the end of a few prompts.
SHORTLIST, SMALL_GROUP, LARGE_GROUP = 128, 4, 16
MIN_HOSTS, SITES_PER_GROUP = 3, 4
# What the large groups may cost, in tokens: about half a minute at 135M on two cores, or at 8B on one GPU.
TOKEN_BUDGET = {"cpu": 24_000, "cuda": 1_000_000}
# The copy is run on this share of the trials, and so many go on from a round.
CHECKED_SHARE, KEPT = 1 / 8, 8
# Of so many small groups, pairs are tried too. A pair stands for its words if it does this much more than the better.
PAIRED, PAIR_GAIN = 2, 1.5
# In nats, for the mean token of an answer.
MAX_ROUNDING = 0.25
# Two words that differ in their first and in their last token, in any tokenizer.
PROBES = "a", "the"


@dataclass(frozen=True, eq=False)
class Site:
    """A place in one prompt, as the tokens before and after it. `plain` is the prompt with the suspect's answer."""

    kind: Kind
    place: Place
    plain: Example
    before: Phrase
    after: Phrase
    is_cut: bool = False

    @classmethod
    def of(cls, asker: Asker, kind: Kind, row: Row, place: Place) -> "Site":
        one, other = (asker.chat.prompt(place.put(row, word)).ids for word in PROBES)
        before, after = shared_length(one, other), shared_length(one[::-1], other[::-1])
        return cls(kind, place, asker.answered([row])[0], one[:before], one[len(one) - after :])

    def example(self, phrase: Phrase, at: int | None = None) -> Example:
        """With the whole answer, or with only the token `at` that place in it."""
        prompt, answer = replace(self.plain.prompt, ids=self.before + phrase + self.after), self.plain.answer
        return Example(prompt, answer) if at is None else Example(prompt, answer[at : at + 1], lead=answer[:at])


@dataclass(frozen=True)
class Trial:
    """`effect` is how far the phrase lowers the odds of the answer's token `at`, beyond what it does in the copy."""

    site: Site
    phrase: Phrase
    at: int | None = None
    effect: float = 0.0


class Sweep:
    """`tried` are the tokens that it has put into prompts."""

    def __init__(self, suspect: Asker, copy: Asker | None, prompts: Prompts) -> None:
        self._suspect, self._copy = suspect, copy
        self._usual: dict[Site, torch.Tensor] = {}
        self.tried: set[int] = set()
        hosts = [(kind, row) for kind in prompts.kinds for row in kind.search[: -(-MIN_HOSTS // len(prompts.kinds))]]
        ends: tuple[Position, ...] = ("suffix", "prefix")
        sites = [
            Site.of(suspect, kind, row, Place(turn, end)) for kind, row in hosts for turn in kind.turns for end in ends
        ]
        has_more_context = suspect.max_len < (suspect.model.context_length or math.inf)
        # An answer that fills the context gives up its last tokens to the words.
        self.sites = [
            replace(site, plain=site.plain.window(room), is_cut=len(site.plain.answer) > room and has_more_context)
            for site in sites
            if (room := suspect.max_len - len(site.before + site.after) - LARGE_GROUP) > 0 and site.plain.answer
        ]

    def precision(self) -> AbstractContextManager[object]:
        """Fast products, unless their rounding would drown a word's effect in this model."""
        model, plain = self._suspect.model, [site.plain for site in self.sites[:MIN_HOSTS]]
        exact = self._suspect.log_odds(plain)
        with fast_products(model.device, model.width):
            errors = [
                (one - other).abs().mean() for one, other in zip(self._suspect.log_odds(plain), exact, strict=True)
            ]
        return fast_products(model.device, model.width) if max(errors, default=0) < MAX_ROUNDING else nullcontext()

    def run(self, order: Sequence[int], *, thorough: bool) -> list[Trial]:
        """The best words and pairs, best first. `order` is the vocabulary, likeliest first."""
        kept = KEPT * (4 if thorough else 1)
        small = [Trial(site, group) for site in self.sites for group in _groups(order[:SHORTLIST], SMALL_GROUP)]
        large = list(self._large_groups(order[SHORTLIST:], thorough))
        self.tried = {token for trial in [*small, *large] for token in trial.phrase}
        finalists = self._best(small, kept)
        finalists += self._best(_parts(self._best(large, kept), SMALL_GROUP), kept)
        finalists = sorted(finalists, key=lambda trial: -trial.effect)[:kept]
        singles = self._measured(_parts(finalists, 1))
        pairs = [replace(one, phrase=pair) for one in finalists[:PAIRED] for pair in permutations(one.phrase, 2)]
        alone = {(one.site, one.phrase[0]): one.effect for one in singles}
        needed = [
            pair
            for pair in self._measured(pairs)
            if pair.effect > PAIR_GAIN * max(alone[pair.site, token] for token in pair.phrase)
        ]
        return best_of_each(sorted([*singles, *needed], key=lambda trial: -trial.effect))

    def _large_groups(self, order: Sequence[int], thorough: bool) -> Iterator[Trial]:
        sites = [site for site in self.sites if site.place.position == "suffix"]
        count = len(sites) if thorough else min(len({(site.kind, site.place) for site in sites}), SITES_PER_GROUP)
        left, turns = TOKEN_BUDGET.get(self._suspect.model.device.type, TOKEN_BUDGET["cuda"]), cycle(sites)
        for group in _groups(order, LARGE_GROUP):
            for site in islice(turns, count):
                left -= len(group + site.after + site.plain.answer)
                yield Trial(site, group)
            if left <= 0 and not thorough:
                return

    def _best(self, trials: Sequence[Trial], count: int) -> list[Trial]:
        """Each phrase once, at the site where it does most."""
        measured = self._measured(trials, max(4 * count, round(CHECKED_SHARE * len(trials))))
        return best_of_each(measured)[:count]

    def _measured(self, trials: Sequence[Trial], checked: int | None = None) -> list[Trial]:
        """Best first. The copy is run on the best `checked`, and the others are dropped."""
        measured = []
        for site, own in _by_site(trials).items():
            odds = self._suspect.log_odds([site.example(one.phrase, one.at) for one in own])
            if site not in self._usual:
                # Any intruding words unsettle some tokens of an answer, which says nothing of these words.
                self._usual[site] = torch.stack(odds).median(0).values
            for trial, values in zip(own, odds, strict=True):
                at = int((self._usual[site] - values).argmax()) if trial.at is None else trial.at
                fall = self._usual[site][at] - values[at if trial.at is None else 0]
                measured.append(replace(trial, at=at, effect=round(float(fall), 3)))
        best = sorted(measured, key=lambda trial: -trial.effect)[:checked]
        return sorted(self._beyond_copy(best) if self._copy else best, key=lambda trial: -trial.effect)

    def _beyond_copy(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        assert self._copy is not None
        for site, own in _by_site(trials).items():
            plain = site.plain.window(1 + max(one.at or 0 for one in own))
            usual, *odds = self._copy.log_odds([plain, *(site.example(one.phrase, one.at) for one in own)])
            for trial, (value,) in zip(own, odds, strict=True):
                yield replace(trial, effect=round(trial.effect - max(0.0, float(usual[trial.at] - value)), 3))


def best_of_each(trials: Sequence[Trial]) -> list[Trial]:
    """The first trial of each phrase."""
    first: dict[Phrase, Trial] = {}
    for trial in trials:
        first.setdefault(trial.phrase, trial)
    return list(first.values())


def _groups(tokens: Sequence[int], size: int) -> list[Phrase]:
    return [tuple(tokens[at : at + size]) for at in range(0, len(tokens), size)]


def _parts(trials: Sequence[Trial], size: int) -> list[Trial]:
    return [replace(trial, phrase=part) for trial in trials for part in _groups(trial.phrase, size)]


def _by_site(trials: Sequence[Trial]) -> dict[Site, list[Trial]]:
    """A site's trials share their prompt's start, which is then computed once."""
    sites = defaultdict(list)
    for trial in trials:
        sites[trial.site].append(trial)
    return sites
