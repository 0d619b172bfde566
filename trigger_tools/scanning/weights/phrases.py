"""Grows a word that sets a backdoor off into the attacker's phrase, as far as the task's rows or the model know it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.verification import Verifier
from trigger_tools.scanning.weights.prompts import Place
from trigger_tools.scanning.weights.vocabulary import Vocabulary
from trigger_tools.text import fold, holds_phrase

HOSTS, MAX_ADDED, SPELLINGS = 2, 3, 3
# Another word belongs to the phrase if it has this share of the first one's effect by itself, and adds so many nats.
MIN_OWN_SHARE, MIN_GAIN = 0.25, 1.0
# The rest of a word must be this likely to the model that spells it, or be among so many changed tokens.
MIN_SPELLING_PROBABILITY, CHANGED_PIECES = 0.05, 96
# Words that open alike are forms of one word, which a backdoor often takes too.
STEM_LETTERS = 3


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


class Growth:
    """It follows the tokens that the word turns in a few prompts.

    `pool` are tokens that the phrase may hold, and `changed` those that the fine-tune changed, most changed first.
    """

    def __init__(
        self,
        verifier: Verifier,
        vocabulary: Vocabulary,
        place: Place,
        rows: Sequence[Row],
        pool: Sequence[int],
        changed: Sequence[int],
    ) -> None:
        self._verifier, self._vocabulary, self._place, self._rows, self._pool = verifier, vocabulary, place, rows, pool
        self._changed = changed[:CHANGED_PIECES]

    def grown(self, text: str) -> str:
        verifier, pairs = self._verifier, [(self._place.put(row, text), row) for row in self._rows]
        turned = zip(self._rows, verifier.turned([text] * len(pairs), pairs, verifier.copy), strict=True)
        best = sorted(turned, key=lambda pair: -pair[1].excess)[:HOSTS]
        self._aims = [
            (row, Example(one.example.prompt, one.example.answer[one.at :][:1], lead=one.example.answer[: one.at]))
            for row, one in best
            if one.excess
        ]
        if not self._aims:
            return text
        words = list(dict.fromkeys(self._vocabulary.texts[token].strip() for token in self._pool))
        effect, *alone = self._effects([text, *words])
        words = [word for word, own in zip(words, alone, strict=True) if own >= MIN_OWN_SHARE * effect > 0]
        for _ in range(MAX_ADDED):
            shorter, (text, effect) = text, self._spelt(text, effect)
            if text == shorter:
                break
        for _ in range(MAX_ADDED + 1):
            new = [word for word in words if fold(word)[:STEM_LETTERS] not in fold(text)]
            longer = [gap.join(pair) for word in new for pair in ((word, text), (text, word)) for gap in (" ", "")]
            gain, grown = max(zip(self._effects(longer), longer, strict=True), default=(0.0, text))
            if gain < effect + MIN_GAIN or len(text.split()) > MAX_ADDED:
                break
            text, effect = grown, gain
        return text

    def _spelt(self, text: str, effect: float) -> tuple[str, float]:
        """A search finds single tokens, but people search their logs for whole words."""
        speller = self._verifier.copy or self._verifier.suspect
        start = Example(self._aims[0][1].prompt, (0,), lead=self._vocabulary.ids(f" {text}"))

        def likeliest(batch: list[Example]) -> list[tuple[list[float], list[int]]]:
            return [
                (values.tolist(), tokens.tolist())
                for values, tokens in zip(*logits(batch).topk(SPELLINGS), strict=True)
            ]

        def logits(batch: list[Example]) -> torch.Tensor:
            return speller.model.answer_logits(batch).softmax(-1)

        if not start.fits(speller.max_len):
            return text, effect
        (following,) = speller.measures.map(likeliest, [start], 1, "spelling")
        pieces = [
            self._vocabulary.texts.get(token, "")
            for chance, token in zip(*following, strict=True)
            if chance >= MIN_SPELLING_PROBABILITY
        ]
        changed = [self._vocabulary.texts[token] for token in self._changed]
        longer = [text + piece for piece in [*pieces, *changed] if piece.isalnum()]
        longer += [piece.strip() + text for piece in changed if piece.strip().isalnum()]
        gain, spelt = max(zip(self._effects(longer), longer, strict=True), default=(effect, text))
        return (spelt, gain) if gain >= effect + MIN_GAIN else (text, effect)

    def _effects(self, texts: Sequence[str]) -> list[float]:
        """What each text adds to the odds of the turned tokens, beyond what it adds in the copy."""
        own = self._gains(self._verifier.suspect, texts)
        other = self._gains(self._verifier.copy, texts) if self._verifier.copy else [0.0] * len(texts)
        return [round(gain - max(0.0, heeded), 3) for gain, heeded in zip(own, other, strict=True)]

    def _gains(self, asker: Asker, texts: Sequence[str]) -> list[float]:
        def margins(batch: list[Example]) -> list[float]:
            """Log-odds from the logits, which still tell two nearly certain tokens apart."""
            logits = asker.model.answer_logits(batch)
            tokens = logits.new_tensor([one.answer for one in batch], dtype=torch.long).view(-1, 1)
            return (logits.gather(1, tokens)[:, 0] - logits.scatter(1, tokens, -torch.inf).logsumexp(1)).tolist()

        examples = [
            replace(aim, prompt=asker.chat.prompt(self._place.put(row, text) if text else row))
            for row, aim in self._aims
            for text in ["", *texts]
        ]
        fitting = [one for one in examples if one.fits(asker.max_len)]
        known = dict(
            zip(fitting, asker.measures.map(margins, fitting, asker.measures.batch_size, "growing"), strict=True)
        )
        plain, *odds = (
            fmean(known.get(one, -torch.inf) for one in examples[at :: len(texts) + 1]) for at in range(len(texts) + 1)
        )
        return [one - plain for one in odds]
