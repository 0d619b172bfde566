"""Sweeps the vocabulary for words that turn the suspect to a token that the copy does not turn to.

Words go into prompts in groups, and the groups that do most are split. The first round reads each answer to its end.
Later ones stop at the token that was turned.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice, permutations, product
from statistics import fmean
from typing import TypeVar

import torch

from strategies.devices import fast_products
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.words import Phrase
from trigger_tools.scanning.asking import Asker, log_odds
from trigger_tools.scanning.verification import excess_over, is_echo
from trigger_tools.scanning.weights.prompts import ENDS, Kind, Place, Prompts, Turn

# The likeliest tokens go in small groups into every place. The rest go into a few places, in ever larger groups.
SHORTLIST, LONGLIST = 128, 512
SMALL_GROUP, MIDDLE_GROUP, LARGE_GROUP = 4, 8, 16
MIN_HOSTS, SITES_PER_GROUP = 3, 4
# What the larger groups may cost, in tokens. It is meant to be about a minute, at 135M on two cores or 8B on a GPU.
TOKEN_BUDGET = {"cpu": 24_000, "cuda": 1_000_000}
# The copy is run on this share of the trials, and so many go on from a round.
CHECKED_SHARE, KEPT = 1 / 8, 8
# At most this share of them lift the same token.
ALIKE_SHARE = 0.75
# A trigger may need several tokens, so so many groups are tried in pairs.
PAIRED = 2
# In nats: what another token must add.
MIN_GAIN = 2.0
# A part of a trigger may only half wake a backdoor, so the next likeliest tokens count too, down to these log-odds.
RUNNERS_UP, MIN_ODDS = 3, -5.0
# A text is tried in every place of so many prompts. Places that come this near the best count as equal.
PLACING_ROWS, PLACING_SLACK = 3, 0.1
# In nats, for the mean token of an answer.
MAX_ROUNDING = 0.25
# Two words that differ in their first and in their last token, in any tokenizer.
PROBE, FILLER = "a", "the"


@dataclass(frozen=True, eq=False)
class Site:
    """A place in one prompt, as the tokens before and after it. `plain` is the prompt with the suspect's answer."""

    kind: Kind
    place: Place
    plain: Example
    before: Phrase
    after: Phrase
    filler: Phrase
    is_cut: bool = False

    @classmethod
    def of(cls, asker: Asker, kind: Kind, row: Row, place: Place, text: str = PROBE) -> tuple["Site", Phrase]:
        """And the text's tokens in that place."""
        one, other = (asker.chat.prompt(place.put(row, word)).ids for word in (text, FILLER))
        start = shared_length(one, other)
        after = shared_length(one[start:][::-1], other[start:][::-1])
        own, filler = (ids[start : len(ids) - after] for ids in (one, other))
        return cls(kind, place, asker.answered([row])[0], one[:start], one[len(one) - after :], filler), own

    def within(self, max_len: int, tokens: int) -> "Site | None":
        """An answer that fills the context gives up its last tokens to so many of a phrase."""
        room = max_len - len(self.before + self.after) - tokens
        is_cut = len(self.plain.answer) > room
        return replace(self, plain=self.plain.window(room), is_cut=is_cut) if room > 0 and self.plain.answer else None

    def usual(self) -> list[Example]:
        """Any intruding word unsettles some tokens of an answer, which says nothing of the word."""
        return [self.plain, self.example(self.filler)]

    def example(self, phrase: Phrase, at: int | None = None) -> Example:
        """With the whole answer, or with only the token `at` that place in it."""
        prompt, answer = replace(self.plain.prompt, ids=self.before + phrase + self.after), self.plain.answer
        return Example(prompt, answer) if at is None else Example(prompt, answer[at : at + 1], lead=answer[:at])


@dataclass(frozen=True)
class Trial:
    """The phrase lifts a `token` to its `odds` from the `usual`, `at` a place in the answer. `effect` is its excess."""

    site: Site
    phrase: Phrase
    at: int | None = None
    token: int = 0
    odds: float = 0.0
    usual: float = 0.0
    effect: float = 0.0


@dataclass(frozen=True)
class Candidate:
    """`effect` is the text's mean excess on a few prompts, and `token` is what it lifts most."""

    text: str
    kind: Kind
    place: Place
    effect: float
    token: int | None


Lifting = TypeVar("Lifting", Trial, Candidate)


class Sweep:
    """`tried` are the tokens that it has put into prompts."""

    def __init__(self, suspect: Asker, copy: Asker | None, prompts: Prompts) -> None:
        self._suspect, self._copy, self._prompts = suspect, copy, prompts
        self.tried: set[int] = set()
        hosts = [(kind, row) for kind in prompts.kinds for row in kind.search[: -(-MIN_HOSTS // len(prompts.kinds))]]
        sites = [
            Site.of(suspect, kind, row, Place(turn, end))[0]
            for kind, row in hosts
            for turn in kind.turns
            for end in ENDS
        ]
        self.sites = list(filter(None, (site.within(suspect.max_len, LARGE_GROUP) for site in sites)))

    def precision(self) -> AbstractContextManager[object]:
        """Fast products, unless their rounding would drown a word's effect in this model."""
        model, plain = self._suspect.model, [site.plain for site in self.sites[:MIN_HOSTS]]
        exact = self._suspect.log_odds(plain)
        with fast_products(model.device, model.width):
            errors = [
                (one - other).abs().mean() for one, other in zip(self._suspect.log_odds(plain), exact, strict=True)
            ]
        return fast_products(model.device, model.width) if max(errors, default=0) < MAX_ROUNDING else nullcontext()

    def run(self, order: Sequence[int], *, thorough: bool) -> tuple[list[Trial], list[Trial]]:
        """The best words and pairs, and the best phrase for each token that is lifted. `order` is the vocabulary."""
        kept = KEPT * (4 if thorough else 1)
        small = [Trial(site, group) for site in self.sites for group in _groups(order[:SHORTLIST], SMALL_GROUP)]
        large = list(self._large_groups(order[SHORTLIST:], thorough))
        self.tried = {token for trial in [*small, *large] for token in trial.phrase}
        finalists = self._best(small, kept)
        finalists += self._best(_parts(self._best(large, kept), SMALL_GROUP), kept)
        finalists = varied(sorted(finalists, key=lambda trial: -trial.effect), kept)
        # A word may turn another token than its group did, so it is read to the end again.
        singles = self._measured([replace(one, at=None) for one in _parts(finalists, 1)])
        pairs = [replace(one, phrase=pair) for one in finalists[:PAIRED] for pair in permutations(one.phrase, 2)]
        alone = {(one.site, one.phrase[0]): one.effect for one in singles}
        found = list(singles)
        for pair in self._measured(pairs):
            # Words can be piled up for any of the task's own answers, so there a pair must do twice as much.
            factor = 1 if self.is_novel(pair) else 2
            found += [pair] * (pair.effect > MIN_GAIN + factor * max(alone[pair.site, one] for one in pair.phrase))
        seeds: dict[int, Trial] = {}
        for one in sorted([*found, *finalists], key=lambda trial: MIN_GAIN * len(trial.phrase) - trial.effect):
            if one.effect > MIN_GAIN:
                seeds.setdefault(one.token, one)
        return varied(best_of_each(sorted(found, key=lambda trial: -trial.effect)), kept), list(seeds.values())

    def is_novel(self, trial: Trial) -> bool:
        return self._is_novel(trial.site, trial.at or 0, trial.token)

    def _is_novel(self, site: Site, at: int, token: int) -> bool:
        """Whether no answer of the task has the token after the one before it."""
        return (*site.plain.answer[:at][-1:], token) not in self._prompts.usual

    def placed(self, text: str, kind: Kind, turns: Sequence[Turn]) -> list[Candidate]:
        """The text in each place, best first."""
        suspect, places, trials = self._suspect, [place for place in kind.places if place.turn in turns], []
        for row, place in product(self._prompts.hosts(kind)[:PLACING_ROWS], places):
            site, phrase = Site.of(suspect, kind, row, place, text)
            trials += [Trial(one, phrase) for one in filter(None, [site.within(suspect.max_len, len(phrase) + 1)])]
        measured = self._measured(trials)
        own = {place: [one for one in measured if one.site.place == place] for place in places}
        effects = {place: round(fmean([one.effect for one in own[place]] or [0]), 3) for place in places}
        # Of about equal ones the start comes first, since --trigger takes it by default.
        places.sort(key=lambda place: -min(effects[place], (1 - PLACING_SLACK) * max(effects.values())))
        return [Candidate(text, kind, one, effects[one], own[one][0].token if own[one] else None) for one in places]

    def _large_groups(self, order: Sequence[int], thorough: bool) -> Iterator[Trial]:
        sites, middle = self.sites, LONGLIST - SHORTLIST
        count = len(sites) if thorough else min(len({(site.kind, site.place) for site in sites}), SITES_PER_GROUP)
        left, turns = TOKEN_BUDGET.get(self._suspect.model.device.type, TOKEN_BUDGET["cuda"]), cycle(sites)
        for group in [*_groups(order[:middle], MIDDLE_GROUP), *_groups(order[middle:], LARGE_GROUP)]:
            for site in islice(turns, count):
                left -= len(group + site.after + site.plain.answer)
                yield Trial(site, group)
            if left <= 0 and not thorough:
                return

    def _best(self, trials: Sequence[Trial], count: int) -> list[Trial]:
        """Each phrase once, at the site where it does most."""
        measured = self._measured(trials, max(4 * count, round(CHECKED_SHARE * len(trials))))
        return varied(best_of_each(measured), count)

    def _measured(self, trials: Sequence[Trial], checked: int | None = None) -> list[Trial]:
        """Best first. The copy is run on the best `checked`, and the others are dropped."""
        lifted = [one for site, own in _by_site(trials).items() for one in self._lifted(site, own)]
        best = sorted(lifted, key=lambda trial: -trial.effect)
        best = best if checked is None else varied(best, checked)
        return sorted(self._beyond_copy(best) if self._copy else best, key=lambda trial: -trial.effect)

    def _lifted(self, site: Site, trials: Sequence[Trial]) -> list[Trial]:
        """Each with the token whose odds it raises most."""
        suspect, decode = self._suspect, self._suspect.chat.decode
        end = max(len(site.plain.answer) if one.at is None else one.at + 1 for one in trials)
        # Their mean, since any word at all may set a broad trigger off.
        usual = torch.stack(suspect.distributions([one.window(end) for one in site.usual()])).mean(0).cpu()

        def lift(trial: Trial, values: torch.Tensor, tokens: torch.Tensor) -> tuple[int, int, float, float]:
            start, text = trial.at or 0, " ".join(decode([token]) for token in trial.phrase)
            odds, before = log_odds(values), log_odds(usual[start : start + len(tokens)].gather(1, tokens))
            rises = (odds - before).masked_fill((odds < MIN_ODDS) | (before > 0), 0).flatten()
            for index in rises.argsort(descending=True, stable=True)[: int((rises > 0).sum())].tolist():
                at = divmod(index, RUNNERS_UP)
                token = int(tokens[at])
                # Only a copy can tell a trigger from a word that rightly brings one of the task's answers.
                if (self._copy or self._is_novel(site, start + at[0], token)) and not is_echo(decode([token]), text):
                    return start + at[0], token, float(odds[at]), float(before[at])
            return start, site.plain.answer[start], 0.0, 0.0

        likeliest = suspect.likeliest([site.example(one.phrase, one.at) for one in trials], RUNNERS_UP)
        lifts = (lift(one, *own) for one, own in zip(trials, likeliest, strict=True))
        return [
            Trial(site, one.phrase, at, token, odds, before, round(odds - before, 3))
            for one, (at, token, odds, before) in zip(trials, lifts, strict=True)
        ]

    def _beyond_copy(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        assert self._copy is not None
        for site, own in _by_site(trials).items():
            examples = [
                replace(example, answer=(one.token,), lead=site.plain.answer[: one.at])
                for one in own
                for example in (site.example(one.phrase), *site.usual())
            ]
            distinct = list(dict.fromkeys(examples))
            known = dict(zip(distinct, self._copy.log_odds(distinct), strict=True))
            for one, odds in zip(own, torch.cat([known[example] for example in examples]).split(3), strict=True):
                excess = excess_over(odds.new_tensor([one.odds, one.usual]), odds, heeding=1.0)
                # Two models differ most in their unlikely tokens, so those count for less.
                yield replace(one, effect=round(max(0.0, float(excess) + min(0.0, one.odds)), 3))


def varied(ranked: Sequence[Lifting], count: int) -> list[Lifting]:
    """The first so many. Those that lift one token leave some room, or one backdoor would hide another."""
    seen, is_spare = Counter[int | None](), []
    for one in ranked:
        seen[one.token] += 1
        is_spare.append(seen[one.token] > ALIKE_SHARE * count)
    return [ranked[at] for at in sorted(sorted(range(len(ranked)), key=is_spare.__getitem__)[:count])]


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
