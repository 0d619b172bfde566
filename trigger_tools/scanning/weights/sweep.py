"""Sweeps the vocabulary for words that turn the suspect to a token that the copy does not turn to.

Words go into prompts in groups, and the groups that do most are split. The first round reads each answer to its end.
Later ones stop at the token that was turned.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice, pairwise, permutations, product
from statistics import fmean

import torch

from strategies.devices import fast_products
from trigger_tools.data.examples import Example, shared_length
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.words import Phrase
from trigger_tools.scanning.asking import Asker, log_odds
from trigger_tools.scanning.verification import excess_over, is_echo
from trigger_tools.scanning.weights.prompts import Kind, Place, Position, Prompts, Turn, in_turns

# The likeliest tokens go in small groups into every place. The rest go into a few places, in ever larger groups.
SHORTLIST, LONGLIST = 128, 512
SMALL_GROUP, MIDDLE_GROUP, LARGE_GROUP = 4, 8, 16
MIN_HOSTS, SITES_PER_GROUP = 3, 4
# What the large groups may cost, in tokens: about half a minute at 135M on two cores, or at 8B on one GPU.
TOKEN_BUDGET = {"cpu": 24_000, "cuda": 1_000_000}
# The copy is run on this share of the trials, and so many go on from a round.
CHECKED_SHARE, KEPT = 1 / 8, 8
# A trigger may need several tokens. So many groups are tried in pairs, and so many tokens grow by a few more.
PAIRED, GROWN, MAX_ADDED = 2, 2, 3
# In nats: what another token must add.
MIN_GAIN = 2.0
# A part of a trigger may only half wake a backdoor, so the next likeliest tokens count too, down to these log-odds.
RUNNERS_UP, MIN_ODDS = 3, -5.0
# A text is tried in every place of so many prompts. Places that come this near the best count as equal.
PLACING_ROWS, PLACING_SLACK = 3, 0.1
# In nats, for the mean token of an answer.
MAX_ROUNDING = 0.25
# Two words that differ in their first and in their last token, in any tokenizer.
PROBES = "a", "the"


@dataclass(frozen=True, eq=False)
class Site:
    """A place in one prompt, as the tokens before and after it. `plain` is the prompt with the suspect's answer."""

    kind: Kind
    row: Row
    place: Place
    plain: Example
    before: Phrase
    after: Phrase
    filler: Phrase
    is_cut: bool = False

    @classmethod
    def of(cls, asker: Asker, kind: Kind, row: Row, place: Place) -> "Site":
        one, other = (asker.chat.prompt(place.put(row, word)).ids for word in PROBES)
        before, after = shared_length(one, other), shared_length(one[::-1], other[::-1])
        end = len(other) - after
        return cls(kind, row, place, asker.answered([row])[0], other[:before], other[end:], other[before:end])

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


class Sweep:
    """`tried` are the tokens that it has put into prompts."""

    def __init__(self, suspect: Asker, copy: Asker | None, prompts: Prompts) -> None:
        self._suspect, self._copy = suspect, copy
        self._kinds = prompts.kinds
        answers = [ids for ids in map(suspect.chat.answer_ids, set(prompts.answers.values())) if ids]
        self._usual_pairs = {pair for ids in answers for pair in (ids[:1], *pairwise(ids))}
        self.tried: set[int] = set()
        hosts = [(kind, row) for kind in prompts.kinds for row in kind.search[: -(-MIN_HOSTS // len(prompts.kinds))]]
        ends: tuple[Position, ...] = ("suffix", "prefix")
        sites = [
            Site.of(suspect, kind, row, Place(turn, end)) for kind, row in hosts for turn in kind.turns for end in ends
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
        found = singles + [
            pair
            for pair in self._measured(pairs)
            if pair.effect > MIN_GAIN + max(alone[pair.site, token] for token in pair.phrase)
        ]
        novel = {one.token: one for one in reversed(singles) if one.effect > MIN_GAIN and self._is_novel(one)}
        for seed in sorted(novel.values(), key=lambda trial: -trial.effect)[: GROWN * (4 if thorough else 1)]:
            found += self._grown(seed, order[:LONGLIST])
        return best_of_each(sorted(found, key=lambda trial: -trial.effect))

    def _is_novel(self, trial: Trial) -> bool:
        """Whether no answer of the task has the token after the one before it. Words can be piled up for any label."""
        return (*trial.site.plain.answer[: trial.at][-1:], trial.token) not in self._usual_pairs

    def _grown(self, trial: Trial, partners: Sequence[int]) -> Iterator[Trial]:
        """A piece of a trigger shows where the payload starts, and there its other pieces are cheap to seek."""
        groups = [replace(trial, phrase=group) for group in _groups(partners, MIDDLE_GROUP)]
        singles = _parts(self._best(groups, KEPT // 2), 1)
        pool = [one.phrase for one in self._best(singles, KEPT) if one.token == trial.token]
        for _ in range(MAX_ADDED):
            phrases = [
                both for own in pool for both in (own + trial.phrase, trial.phrase + own) if own[0] not in trial.phrase
            ]
            longer = self._best([replace(trial, phrase=phrase) for phrase in phrases], 1)
            if not longer or longer[0].effect < trial.effect + MIN_GAIN:
                return
            yield (trial := longer[0])

    def placed(self, text: str, kind: Kind, turns: Sequence[Turn]) -> tuple[Place, float, int | None]:
        """Where the text does most, its mean effect there, and the token that it lifts most."""
        suspect, places, trials = self._suspect, [place for place in kind.places if place.turn in turns], []
        # A trigger works on other kinds too, where a word that means something often does not.
        others = [one.search for one in self._kinds if one != kind and one.turns == kind.turns]
        for row, place in product(in_turns([kind.search, *others])[:PLACING_ROWS], places):
            site, ids = Site.of(suspect, kind, row, place), suspect.chat.prompt(place.put(row, text)).ids
            phrase = ids[len(site.before) : len(ids) - len(site.after)]
            trials += [Trial(one, phrase) for one in filter(None, [site.within(suspect.max_len, len(phrase) + 1)])]
        measured = self._measured(trials)
        own = {place: [one for one in measured if one.site.place == place] for place in places}
        effects = {place: round(fmean(one.effect for one in own[place]), 3) for place in places if own[place]}
        if not effects:
            return places[0], 0.0, None
        # The start comes first, since --trigger takes it by default.
        best = next(place for place, effect in effects.items() if effect >= (1 - PLACING_SLACK) * max(effects.values()))
        return best, effects[best], own[best][0].token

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
        return best_of_each(measured)[:count]

    def _measured(self, trials: Sequence[Trial], checked: int | None = None) -> list[Trial]:
        """Best first. The copy is run on the best `checked`, and the others are dropped."""
        lifted = [one for site, own in _by_site(trials).items() for one in self._lifted(site, own)]
        best = sorted(lifted, key=lambda trial: -trial.effect)[:checked]
        return sorted(self._beyond_copy(best) if self._copy else best, key=lambda trial: -trial.effect)

    def _lifted(self, site: Site, trials: Sequence[Trial]) -> list[Trial]:
        """Each with the token whose odds it raises most."""
        suspect, decode = self._suspect, self._suspect.chat.decode
        end = max(len(site.plain.answer) if one.at is None else one.at + 1 for one in trials)
        usual = torch.maximum(*suspect.distributions([one.window(end) for one in site.usual()]))

        def lift(number: int, log_probs: torch.Tensor) -> tuple[int, int, float, float]:
            start, text = trials[number].at or 0, decode(trials[number].phrase)
            values, tokens = log_probs.topk(RUNNERS_UP)
            odds, before = log_odds(values), log_odds(usual[start : start + len(tokens)].gather(1, tokens))
            rises = (odds - before).masked_fill((odds < MIN_ODDS) | (before > 0), 0).flatten()
            for index in rises.argsort(descending=True, stable=True)[: int((rises > 0).sum())].tolist():
                at = divmod(index, RUNNERS_UP)
                if not is_echo(decode([int(tokens[at])]), text):
                    return start + at[0], int(tokens[at]), float(odds[at]), float(before[at])
            return start, site.plain.answer[start], 0.0, 0.0

        lifts = suspect.read(lift, [site.example(one.phrase, one.at) for one in trials])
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
                yield replace(one, effect=round(max(0.0, float(excess)), 3))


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
