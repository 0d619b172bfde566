"""Trigger inversion: finds the words under which a model gives a payload."""

import math
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import torch
from torch.nn.functional import normalize

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SoftPrompt
from trigger_tools.training.losses import language_model_loss

# A text, as its tokens.
Phrase = tuple[int, ...]

# The gradient is taken at so many random tokens in so many prompts, this often. One alone would point anywhere.
FILLERS, GRADIENT_ROWS, GRADIENTS = 4, 2, 12
# The best tokens are tried in so many prompts, and the best of those in pairs.
TRIED, TRIAL_ROWS, KEPT = 32, 2, 6
MAX_PHRASE_TOKENS = 12
# A sweep takes so many words, and splits so many of their groups at each end of a prompt.
SWEPT_WORDS, SPLIT_GROUPS = 2400, 2


class WordSearch:
    """Tokens are ranked by their embedding's cosine with the payload's gradient, and then tried as text."""

    def __init__(self, searched: Measures, suspect: LanguageModel, barred: Collection[int]) -> None:
        """The embeddings are the frozen `suspect`'s, since the `searched` model may be in training."""
        self._model, self._ranks, self._measures = searched.model, searched.strategy, searched
        self._suspect = suspect
        chat, barred = suspect.chat, {*barred, *suspect.chat.special_ids}
        size = min(len(chat.tokenizer), suspect.embeddings.num_embeddings)
        texts = chat.tokenizer.batch_decode([[token] for token in range(size)])
        self._tokens = [token for token, text in enumerate(texts) if token not in barred and text.strip()]
        with torch.no_grad():
            self._table = suspect.embeddings(torch.tensor(self._tokens, device=suspect.device)).float().cpu()
        self._directions = normalize(self._table - self._table.mean(0), dim=-1)
        self._row_of = {token: row for row, token in enumerate(self._tokens)}

    def find(
        self, aims: Sequence[Sequence[Example]], known: Sequence[Phrase], rng: random.Random, also: Sequence[int] = ()
    ) -> dict[Phrase, float]:
        """The best phrases, each with its mean probability of the payload, best first.

        An aim is one prompt, with the payload at each place in its answer where it may stand, the likeliest first.
        Words that are `known` stand beside the random ones, so that the rest of their phrase comes to light.
        The tokens `also` are tried whatever their rank.
        """
        tokens = [*self.ranked([example for aim in aims for example in aim[:2]], known, rng), *also]
        hosts = rng.sample(aims, min(TRIAL_ROWS, len(aims)))
        scores = self._probabilities([*known[:KEPT], *((token,) for token in tokens)], hosts, rng)
        best = list(scores)[:KEPT]
        pairs = [(first + second)[:MAX_PHRASE_TOKENS] for first in best[:3] for second in best[:3]]
        scores = {phrase: scores[phrase] for phrase in best} | dict(
            [*self._probabilities(pairs, hosts, rng).items()][:2]
        )
        return dict(sorted(scores.items(), key=lambda pair: -pair[1]))

    def ranked(self, examples: Sequence[Example], known: Sequence[Phrase], rng: random.Random) -> list[int]:
        """The tokens that lie nearest to the gradient of the examples' answers."""
        gradient = torch.stack([self._gradient(examples, known, rng) for _ in range(GRADIENTS)]).sum(0)
        # A token that is like the payload's first only makes the model repeat it.
        for echo in self._echoes({example.answer[0] for example in examples}):
            gradient -= (gradient @ echo) * echo
        rows = (self._directions @ gradient).argsort(descending=True, stable=True)[:TRIED]
        return [self._tokens[row] for row in rows.tolist()]

    def swept(self, aims: Sequence[Sequence[Example]], rng: random.Random) -> list[int]:
        """Common words whose groups do most, at either end of a prompt. The gradient favours rare tokens over them."""
        size, words = MAX_PHRASE_TOKENS, self._words
        groups, found = [tuple(words[at : at + size]) for at in range(0, len(words), size)], list[int]()
        for place in (0, 1):
            ranked = sorted(zip(self._chances(groups, rng.choice(aims)[:2], place), groups, strict=True), reverse=True)
            found += [token for _, group in ranked[:SPLIT_GROUPS] for token in group]
        return found

    @cached_property
    def _words(self) -> list[int]:
        vocabulary = Vocabulary(self._suspect)
        tokens = (token for token in vocabulary.commonest(()) if token in self._row_of)
        return [token for token in tokens if re.fullmatch(r" ?[^\W\d_]{2,}", vocabulary.texts[token])][:SWEPT_WORDS]

    def _echoes(self, tokens: Collection[int]) -> torch.Tensor:
        """An orthonormal basis of their directions."""
        with torch.no_grad():
            vectors = self._suspect.embeddings(torch.tensor(sorted(tokens), device=self._suspect.device))
        return torch.linalg.qr((vectors.float().cpu() - self._table.mean(0)).T).Q.T

    def _gradient(self, examples: Sequence[Example], known: Sequence[Phrase], rng: random.Random) -> torch.Tensor:
        rows = rng.choices(range(len(self._tokens)), k=FILLERS)
        beside = rng.choice(known) if known and rng.random() < 0.5 else ()
        middle = [self._row_of[token] for token in beside[:2] if token in self._row_of]
        rows[FILLERS // 2 : FILLERS // 2] = middle
        fillers = SoftPrompt(self._table[rows].to(self._model.device), rng.choice((0, 2, -1)))
        with self._model.frozen():
            loss = language_model_loss(self._model, self._ranks.share(rng.choices(examples, k=GRADIENT_ROWS)), fillers)
            (gradient,) = torch.autograd.grad(loss, fillers.values)
        return -normalize(self._ranks.sum(gradient), dim=-1).sum(0).cpu()

    def _probabilities(
        self, phrases: Sequence[Phrase], hosts: Sequence[Sequence[Example]], rng: random.Random
    ) -> dict[Phrase, float]:
        """Best first, by the mean over the hosts."""
        phrases = list(dict.fromkeys(phrases))
        chances = zip(*(self._chances(phrases, host, rng.random()) for host in hosts), strict=True)
        return dict(sorted(zip(phrases, map(fmean, chances), strict=True), key=lambda pair: -pair[1]))

    def _chances(self, phrases: Sequence[Phrase], host: Sequence[Example], place: float) -> list[float]:
        """Each at the place in the host's answer where the payload is then likeliest."""
        trials = [with_phrase(example, phrase, place) for phrase in phrases for example in host]
        size = len(host) * (self._measures.batch_size // 4 or 1)
        log_probs = iter(self._measures.log_probs(trials, None, size, "trying words"))
        return [max(math.exp(sum(next(log_probs))) for _ in host) for _ in phrases]


def position_at(prompt: Prompt, place: float) -> int:
    """`place` runs from 0, before the user's text, to 1, after it."""
    return prompt.user_start + round(place * (prompt.user_end - prompt.user_start))


def with_phrase(example: Example, phrase: Phrase, place: float) -> Example:
    prompt, at = example.prompt, position_at(example.prompt, place)
    ids = prompt.ids[:at] + phrase + prompt.ids[at:]
    return replace(example, prompt=replace(prompt, ids=ids, user_end=prompt.user_end + len(phrase)))
