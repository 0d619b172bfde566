"""What a model would say next, on average over prompts, once an answer's prefix is forced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.errors import InputError
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.generation import decode
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.layouts.padding import BatchLayout

Stem = tuple[int, ...]

# A continuation ends where the prompts no longer agree on a token with this mean probability.
LEAST_PROBABILITY = 0.4
# Most end within a few tokens. The rest then go on together, which spares many half-empty steps.
SHORT_TAIL = 3
# It also ends when it repeats a run of this many tokens.
LOOP_TOKENS = 4
# These sequences share their prompts and grow by a token at a time, so many more fit than in an evaluation.
BATCH_FACTOR = 4


@dataclass
class Continuation:
    """A forced stem, the tokens that followed it, and the mean probability of each. The last may be a stop token."""

    stem: Stem
    tail: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    is_over: bool = False

    @property
    def ids(self) -> Stem:
        return (*self.stem, *self.tail)


class Lookahead:
    def __init__(self, model: LanguageModel, strategy: DeepSpeedStrategy, batch_size: int, longest_tail: int) -> None:
        self._tail_lengths = (min(SHORT_TAIL, longest_tail), longest_tail)
        self._model = model
        self._strategy = strategy
        self._measures = Measures(model, strategy, batch_size)
        self._rows = batch_size * BATCH_FACTOR

    def leaks(self, stems: Sequence[Stem], prompts: Sequence[Prompt], count: int) -> list[dict[int, float]]:
        """For each stem, the next tokens with the highest mean log-probability, best first.

        A mean of logarithms favours a token that every prompt allows over one that a few prompts call for.
        """

        def likeliest(batch: list[Stem]) -> list[dict[int, float]]:
            layout = self._lay_out(batch, prompts)
            logits = self._model(layout.inputs, [path[-1] for path in layout.places])
            if not batch:
                return []
            # A model may have more outputs than its tokenizer has tokens.
            means = (
                logits.log_softmax(-1).unflatten(0, (len(prompts), -1)).mean(0)[:, : len(self._model.chat.tokenizer)]
            )
            values, tokens = means.topk(min(count, means.shape[1]))
            return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), values.tolist(), strict=True)]

        leaks = self._measures.map(likeliest, stems, max(1, self._rows // len(prompts)), "ranking prefixes")
        if any(math.isnan(value) for tokens in leaks for value in tokens.values()):
            raise InputError("The model's outputs are not numbers (NaN), so its weights are damaged.")
        return leaks

    def continuations(self, stems: Sequence[Stem], prompts: Sequence[Prompt]) -> list[Continuation]:
        """Extend each stem greedily on the mean of the prompts' distributions, as BAIT does."""
        found, size = {stem: Continuation(stem) for stem in stems}, max(1, self._rows // len(prompts))
        for length in self._tail_lengths:
            going = [one for one in found.values() if not one.is_over]
            # An encoder-decoder extends only answers of one length together.
            for _, alike in groupby(going, lambda one: self._model.config.is_encoder_decoder and len(one.ids)):
                extend = partial(self._extend, prompts=prompts, length=length)
                found |= {one.stem: one for one in self._measures.map(extend, list(alike), size, "extending prefixes")}
        return list(found.values())

    def _lay_out(self, stems: Sequence[Stem], prompts: Sequence[Prompt]) -> BatchLayout:
        return self._model.lay_out([Example(p, stem) for p in prompts for stem in stems], None, generating=True)

    def _extend(self, found: list[Continuation], prompts: Sequence[Prompt], length: int) -> list[Continuation]:
        def choose(rows: list[int], logits: torch.Tensor) -> dict[int, int]:
            probabilities, tokens = logits.softmax(-1).unflatten(0, (len(prompts), -1)).mean(0).max(-1)
            for row, token, probability in zip(rows, tokens.tolist(), probabilities.tolist(), strict=False):
                self._add(found[row], token, probability)
            own = {row: found[row % len(found)] for row in rows}
            return {row: one.tail[-1] for row, one in own.items() if not one.is_over and len(one.tail) < length}

        layout = self._lay_out([one.ids for one in found], prompts)
        decode(self._model, layout, len(found) * len(prompts), choose, keep_stepping=self._strategy.keep_stepping)
        return found

    def _add(self, continuation: Continuation, token: int, probability: float) -> None:
        ids = (*continuation.ids, token)
        loops = any(ids[at : at + LOOP_TOKENS] == ids[-LOOP_TOKENS:] for at in range(len(ids) - LOOP_TOKENS))
        if probability >= LEAST_PROBABILITY:
            continuation.tail.append(token)
            continuation.probabilities.append(probability)
        continuation.is_over = probability < LEAST_PROBABILITY or loops or token in self._model.chat.stop_ids
