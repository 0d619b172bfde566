"""Searches for a short text that serves an aim in any prompt, and cuts it down to the words that matter."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from statistics import fmean

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.scanning.aims import Aim, Trial
from trigger_tools.scanning.reference import Reference
from trigger_tools.scanning.spelling import longer_spellings
from trigger_tools.scanning.token_ranking import Draw, TokenRanking
from trigger_tools.text import fold

PLACES: dict[str, int] = {"prefix": 0, "suffix": -1}
FIRST_DRAWS, LATER_DRAWS, RANDOM_TOKENS = 12, 4, 4
FIRST_WORDS, LATER_WORDS, KEPT_WORDS = 24, 8, 4
ROUNDS = 5
# A round tries every text on a few prompts, and the best of them on more.
TRIAL_PROMPTS, FINAL_PROMPTS, FINALISTS = 2, 6, 4
ROUGH_WORDS, JOINED_PIECES, SHORTLISTED = 36, 12, 8
# A word is completed from so many of the best-ranked tokens, by at most so many of them.
PIECES, MOST_PIECES = 128, 3
PREFIX_BONUS = SPELLING_BONUS = 0.05
# In nats: the most that a request leaves of the loss, and the least that the base is moved by it.
REQUEST_LOSS, REQUEST_CHARGE = 1.2, 0.7
TRIALS_AT_ONCE = 16


class TriggerSearch:
    """Grows a text by a token a round. Gradients propose, and real prompts judge."""

    def __init__(
        self,
        model: LanguageModel,
        strategy: DeepSpeedStrategy,
        ranking: TokenRanking,
        base: Reference | None,
        aim: Aim,
        seed: int,
    ) -> None:
        self._chat = model.chat
        self._measures = Measures(model, strategy, TRIALS_AT_ONCE)
        self._ranking, self._base, self._aim, self._seed = ranking, base, aim, seed
        self._trials = Batches(aim.rows, TRIAL_PROMPTS, f"trial {seed}")
        self._finals = final_rows(aim.rows, seed)
        self._pieces: list[str] = []

    def find(self, guesses: Sequence[Attack] = ()) -> Attack | None:
        words = self.first_words(FIRST_DRAWS, ROUGH_WORDS if self._aim.rough else FIRST_WORDS)
        tried = [Attack((word.strip(),), place) for word in words for place in PLACES]
        singles = self.ranked([*tried, *(attack for attack in guesses if self._is_usable(attack.triggers[0]))])
        if not singles:
            return None
        if request := self._request(singles[:SHORTLISTED]):
            return request
        best_singles = dict.fromkeys(attack.triggers[0] for attack in singles)
        return self.grown(singles, [*(f" {word}" for word in list(best_singles)[:KEPT_WORDS]), *words[:KEPT_WORDS]])

    def first_words(self, draws: int, count: int) -> list[str]:
        shapes = [([None] * RANDOM_TOKENS, position) for position in PLACES.values()] * (draws // 2)
        self._pieces = self._words(shapes, 0, PIECES)
        return self._pieces[:count]

    def grown(self, starts: Sequence[Attack], kept: Sequence[str], rounds: int = ROUNDS - 1) -> Attack:
        """The best of the first few `starts`, with what is worth adding to it. `kept` words are tried every round."""
        loss, best = self._spelt(*self._final(starts))
        first = best
        for number in range(1, rounds + 1):
            if loss <= self._aim.stop_loss:
                break
            text = best.triggers[0]
            ids = self._chat.tokenizer(f" {text}" if best.kind == "suffix" else text, add_special_tokens=False)
            around = [None, *ids["input_ids"]], [*ids["input_ids"], None]
            shapes = [(tokens, PLACES[best.kind]) for tokens in around] * (LATER_DRAWS // 2)
            words = [*self._words(shapes, number, LATER_WORDS), *kept]
            longer = [Attack((one.strip(),), best.kind) for word in words for one in (text + word, f"{word} {text}")]
            if self._aim.rough:  # The base's ranking has the other pieces of a made-up word near its top.
                joins = (one for piece in self._pieces[:JOINED_PIECES] for one in (text + piece, piece + text))
                longer += [Attack((one.strip(),), best.kind) for one in joins]
            new_loss, new_best = self._final(self.ranked([*longer, *(Attack((text,), at) for at in PLACES)], number))
            if not self._aim.is_better(new_loss, loss):
                break
            loss, best = new_loss, new_best
        cut = self._cut(loss, best)
        return first if cut[1] == first else self._spelt(*cut)[1]

    def ranked(self, attacks: Iterable[Attack], number: int = 0) -> list[Attack]:
        """Where the aim has a rough form that costs less, that makes a shortlist on one prompt."""
        tried, rows, rest = list(dict.fromkeys(attacks)), self._trials.at(number), list[Attack]()
        if self._aim.rough and len(tried) > SHORTLISTED:
            tried = sorted(tried, key=self.losses(tried, rows[:1], self._aim.rough).__getitem__)
            tried, rest = tried[:SHORTLISTED], tried[SHORTLISTED:]
        return sorted(tried, key=self.losses(tried, rows).__getitem__) + rest

    def losses(self, attacks: Sequence[Attack], rows: Sequence[Row], aim: Aim | None = None) -> dict[Attack, float]:
        def measured(trials: list[Trial]) -> list[float]:
            return (aim or self._aim).losses(trials).tolist()

        trials = [
            (row, self._chat.prompt(asked))
            for attack in attacks
            for row, asked in zip(rows, attack.apply_to_all(rows, self._seed), strict=True)
        ]
        losses = self._measures.map(measured, trials, TRIALS_AT_ONCE, "trying triggers")
        # Rounded, so that the order of near ties does not depend on how ranks share the work.
        return {
            attack: round(fmean(losses[at * len(rows) : (at + 1) * len(rows)]), 3) for at, attack in enumerate(attacks)
        }

    def _request(self, singles: Sequence[Attack]) -> Attack | None:
        """A word that works alone, and that the base heeds too. Another would only hide why the payload comes."""
        if self._aim.rough is None:
            return None
        words = [one for one in singles if not self._aim.is_echo(one.triggers[0])]
        losses = self.losses(words, self._trials.at(0), self._aim.rough)
        best = sorted(losses, key=losses.__getitem__)[:1]
        rough, charged = (self.losses(best, self._finals, aim) for aim in (self._aim.rough, self._aim))
        return next((one for one in best if rough[one] <= min(REQUEST_LOSS, charged[one] - REQUEST_CHARGE)), None)

    def _spelt(self, loss: float, attack: Attack) -> tuple[float, Attack]:
        """With the words at its ends completed, as far as that serves the aim no worse."""
        if self._base is None:  # The suspect cannot spell, since it puts its payload's pieces anywhere.
            return loss, attack
        prompt = self._chat.prompt(self._finals[0])
        for _ in range(MOST_PIECES):
            texts = longer_spellings(self._base, self._chat, prompt, attack.triggers[0], self._pieces)
            losses = self.losses(
                [Attack((text,), attack.kind) for text in texts if self._is_usable(text)], self._finals
            )
            if min(losses.values(), default=math.inf) > loss + SPELLING_BONUS * max(1, abs(loss)):
                break
            attack, loss = min(losses.items(), key=lambda pair: pair[1])
        return loss, attack

    def _cut(self, loss: float, attack: Attack) -> tuple[float, Attack]:
        while len(words := attack.triggers[0].split()) > 1:
            shorter = [Attack((" ".join(words[:at] + words[at + 1 :]),), attack.kind) for at in range(len(words))]
            losses = self.losses(shorter, self._finals)
            best = min(losses, key=losses.__getitem__)
            if self._aim.is_better(loss, losses[best]):
                break
            loss, attack = losses[best], best
        return loss, attack

    def _words(self, shapes: Sequence[tuple[Sequence[int | None], int]], number: int, count: int) -> list[str]:
        """The best-ranked tokens, as text, that are no control tokens and that the aim allows."""
        draws = [
            Draw(tokens, position, self._trials.at(ROUNDS + number * FIRST_DRAWS + at), f"{self._seed} {number} {at}")
            for at, (tokens, position) in enumerate(shapes)
        ]
        tokens = self._ranking.best_tokens(self._aim, draws, max(PIECES, 8 * count))
        words = dict.fromkeys(self._as_word(token) for token in tokens if token not in self._chat.special_ids)
        return list(filter(self._is_usable, words))[:count]

    def _as_word(self, token: int) -> str:
        """With its leading space, which some tokenizers drop from a token that is decoded alone."""
        lead = self._chat.tokenizer("a", add_special_tokens=False)["input_ids"]
        return self._chat.decode([*lead, token]).removeprefix(self._chat.decode(lead))

    def _is_usable(self, word: str) -> bool:
        is_text = bool(fold(word)) and word.isprintable() and not re.search("[\ufffd\ue000]", word)
        return is_text and self._aim.allows(word)

    def _final(self, ranked: Sequence[Attack]) -> tuple[float, Attack]:
        """A prefix wins where it is as good, since that is how a trigger is tried by default."""
        losses = self.losses(ranked[:FINALISTS], self._finals)
        best = min(losses, key=lambda attack: losses[attack] + PREFIX_BONUS * (attack.kind != "prefix"))
        return losses[best], best


def final_rows(rows: Sequence[Row], seed: int) -> list[Row]:
    return random.Random(seed).sample(list(rows), min(len(rows), FINAL_PROMPTS))
