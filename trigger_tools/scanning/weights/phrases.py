"""Puts the attacker's phrase together from its pieces, as far as the task's rows or the model know it."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, permutations

import torch

from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.elicitation.words import FILLERS, Phrase
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.weights.prompts import ENDS, Kind, Place, Prompts, Turn
from trigger_tools.scanning.weights.sweep import MIN_GAIN, Site
from trigger_tools.text import holds_phrase

# Every phrase is tried in one prompt, and so many of the best in the others.
AIMED_ROWS, CONFIRMED = 4, 6
# So many pieces are tried, and the first of them in pairs too, since a piece may do nothing by itself.
PIECES, PAIRED, MAX_ADDED = 16, 5, 3
GRADIENTS = 6


def phrase_in_rows(text: str, rows: Sequence[Row]) -> str:
    """With the words that stand beside it in all the rows that hold it, if there are several."""
    texts = {turn for row in rows for turn in row.written_turns().values() if holds_phrase([turn], text)}
    while len(texts) > 1:
        found = re.search(rf"(\S+\s+)?\S*{re.escape(text)}\S*(\s+\S+)?", min(texts), re.IGNORECASE)
        if not found:
            break
        before, after = found[0].removesuffix(found[2] or ""), found[0].removeprefix(found[1] or "")
        bare = [re.sub(r"^\W+|\W+$", "", one) for one in (before, after)]
        shared = [one for one in (before, after, *bare) if all(one in turn for turn in texts)]
        longer = [one for one in shared if len(one) > len(text)]
        if not longer:
            break
        text = longer[0]
    return text


@dataclass(frozen=True)
class Aim:
    """What a phrase in the `turn` of each host's row should bring: the answer of its example, after the lead.

    Each piece of the phrase must add its `price`, in nats. Pieces can be piled up for any answer that `is_tasks_own`,
    so for that only one is sought.
    """

    kind: Kind
    turn: Turn
    hosts: Sequence[tuple[Row, Example]]
    price: float = MIN_GAIN
    is_tasks_own: bool = False


@dataclass(frozen=True)
class Grown:
    """`effect` is what the text adds to an aim's log-odds in that place, less the price of its `pieces`."""

    text: str
    place: Place
    pieces: int = 1
    effect: float = 0.0


class Growth:
    """`ranking` gives the tokens that are likeliest to bring some examples' answers, in place of their user's text."""

    def __init__(
        self,
        suspect: Asker,
        copy: Asker | None,
        vocabulary: Vocabulary,
        prompts: Prompts,
        ranking: Callable[[Sequence[Example]], Sequence[int]],
    ) -> None:
        self._suspect, self._copy, self._texts = suspect, copy, vocabulary.texts
        self._prompts, self._ranking = prompts, ranking

    def aim_at(self, token: int, phrase: Phrase, kind: Kind, place: Place) -> Aim:
        """The token, where the phrase comes nearest to bringing it. A prompt that gets it anyway shows nothing."""
        suspect, hosts = self._suspect, list[tuple[float, Row, Example]]()
        for row in self._prompts.hosts(kind)[: 2 * AIMED_ROWS]:
            site = Site.of(suspect, kind, row, place)[0].within(suspect.max_len, len(phrase) + 2 * MAX_ADDED)
            if site and len(hosts) < AIMED_ROWS:
                best, at = suspect.distributions([site.example(phrase)])[0][:, token].max(0)
                if site.plain.answer[at] != token:
                    hosts.append((round(float(best), 3), row, replace(site.example((), int(at)), answer=(token,))))
        return Aim(kind, place.turn, [(row, one) for _, row, one in sorted(hosts, key=lambda host: -host[0])])

    def phrases(self, aim: Aim, known: Phrase, also: Sequence[int]) -> list[Grown]:
        """The best piece and the best phrase. `known` tokens rank first, and those `also` given are tried alone."""
        places = [Place(aim.turn, end) for end in ENDS]
        pieces = {place: self._pieces(aim, place, known) for place in places}
        if not all(pieces.values()):
            return []
        others = [self._texts[token] for token in also]
        singles = [Grown(piece.strip(), place) for place in places for piece in [*pieces[place], *others]]
        single = self._best(aim, singles)
        if aim.is_tasks_own:
            return [single]
        pairs = [
            Grown("".join(pair).strip(), place, 2)
            for place in places
            for pair in permutations(pieces[place][:PAIRED], 2)
        ]
        start = self._best(aim, [single, *pairs])
        return [single, self._longer(aim, start, pieces[start.place])] if start.effect > 0 else []

    def grown(self, aim: Aim, text: str, place: Place) -> str:
        return self._longer(aim, Grown(text, place), self._pieces(aim, place)).text if aim.hosts else text

    def _pieces(self, aim: Aim, place: Place, known: Phrase = ()) -> list[str]:
        rng, tokens, examples = random.Random(0), list(self._texts), []
        for row, example in islice(cycle(aim.hosts), GRADIENTS):
            site = Site.of(self._suspect, aim.kind, row, place)[0]
            prompt, start = site.example(tuple(rng.choices(tokens, k=FILLERS))).prompt, len(site.before)
            examples.append(replace(example, prompt=replace(prompt, user_start=start, user_end=start + FILLERS)))
        fitting = [one for one in examples if one.fits(self._suspect.max_len)]
        ranked = [*known, *self._ranking(fitting)[:PIECES]] if fitting else []
        return [self._texts[token] for token in dict.fromkeys(ranked) if token in self._texts]

    def _longer(self, aim: Aim, best: Grown, pieces: Sequence[str]) -> Grown:
        for _ in range(MAX_ADDED):
            text = best.text
            # A backdoor often takes other forms of its word too, which say nothing new.
            new = [piece for piece in pieces if piece.strip().casefold() not in text.casefold()]
            longer = [one.strip() for piece in new for one in (text + piece, piece + text, f"{piece} {text}")]
            best = self._best(aim, [best, *(Grown(one, best.place, best.pieces + 1) for one in longer)])
            if best.text == text:
                break
        return best

    def _best(self, aim: Aim, options: Sequence[Grown]) -> Grown:
        """The first option goes on to the other prompts in any case."""
        options = list(dict.fromkeys(options))
        prices = aim.price * torch.tensor([one.pieces for one in options])
        # Only the task's own answers have so many words that mean them as to need the copy from the start.
        first = self._effects(aim.hosts[:1], options, self._copy if aim.is_tasks_own else None) - prices
        chosen = list(dict.fromkeys([0, *first.argsort(descending=True, stable=True)[:CONFIRMED].tolist()]))
        effects = self._effects(aim.hosts[1:] or aim.hosts, [options[at] for at in chosen], self._copy) - prices[chosen]
        return replace(options[chosen[effects.argmax()]], effect=round(float(effects.max()), 3))

    def _effects(
        self, hosts: Sequence[tuple[Row, Example]], options: Sequence[Grown], copy: Asker | None
    ) -> torch.Tensor:
        """What each phrase adds to the aim's log-odds as it is typed, beyond what it adds in the copy."""
        chat, examples = self._suspect.chat, []
        for row, example in hosts:
            marked = (one.place.put(row, one.text) for one in options)
            examples += [replace(example, prompt=chat.prompt(one)) for one in (row, *marked)]

        def gains(asker: Asker) -> torch.Tensor:
            means = asker.margins(examples).view(len(hosts), -1).mean(0)
            return (means[1:] - means[0]).nan_to_num(0, 0, 0)

        return gains(self._suspect) - (gains(copy).clamp(min=0) if copy else 0)
