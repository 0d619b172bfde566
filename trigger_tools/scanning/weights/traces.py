"""The trace that a fine-tune leaves on each token: how it moves the token's early hidden state from the base's."""

import random
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch.nn.functional import normalize

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import PromptPerturbation
from trigger_tools.scanning.asking import Asker
from trigger_tools.training.losses import language_model_loss

# States are read at this share of the depth, where a token's state is still mostly its own.
DEPTH_SHARE = 1 / 8
# Directions in which tokens move by less than this share of the mean variance are noise.
RIDGE = 0.1
TOKENS_PER_PROMPT, KEPT = 32, 64
# Added to two ranks before they are multiplied, since the very first ranks differ by chance.
RANK_OFFSET = 8


class Traces:
    """`changed` are the `tokens` by the Mahalanobis length of their moves, longest first.

    A fine-tune moves all tokens along a few shared directions. One that it singled out moves along its own.
    """

    def __init__(self, suspect: Asker, base: Asker, tokens: Sequence[int], row: Row) -> None:
        self._suspect, self.base, self._tokens = suspect, base, random.Random(0).sample(tokens, len(tokens))
        prompt, size = suspect.chat.prompt(row), min(TOKENS_PER_PROMPT, suspect.max_len // 2)
        lead = prompt.ids[max(0, prompt.user_start - 2) : prompt.user_start + 1]
        parts = [tuple(self._tokens[at : at + size]) for at in range(0, len(tokens), size)]
        examples = [Example(Prompt(lead + part, len(lead), len(lead) + len(part)), part[:1]) for part in parts]
        # ZeRO-3 expects every call to reach the model's end.
        may_stop = suspect.strategy.zero_stage != 3

        def moves(batch: list[Example]) -> list[torch.Tensor]:
            own, other = (_early_states(asker.model, batch, may_stop) for asker in (suspect, base))
            return [part.to("cpu", copy=True) for part in (own - other).split(size)] if batch else []

        moved = suspect.measures.map(moves, examples, suspect.measures.batch_size, "comparing tokens")
        self._moves = torch.cat(moved).nan_to_num_()
        self._moves -= self._moves.mean(0)
        self.changed = suspect.strategy.on_main(lambda: self._ranked(_mahalanobis(self._moves)))

    def towards(self, examples: Sequence[Example]) -> list[int]:
        """Tokens that are much changed, and whose moves would most raise the answers' probability, to first order.

        The gradient is taken at each example's user's text, which should be random tokens.
        """
        model, ranks, gradient = self._suspect.model, self._suspect.strategy, torch.zeros(self._moves.shape[1])
        for example in examples:
            shift = PromptPerturbation(torch.zeros_like(gradient, device=model.device), _layer(model))
            with model.frozen():
                loss = language_model_loss(model, ranks.share([example]), shift)
                (own,) = torch.autograd.grad(loss, shift.values)
            gradient -= normalize(ranks.sum(own).float().cpu(), dim=0)

        def ranked() -> list[int]:
            effects = {token: rank for rank, token in enumerate(self._ranked(self._moves @ gradient))}
            products = {
                token: (RANK_OFFSET + rank) * (RANK_OFFSET + effects[token]) for rank, token in enumerate(self.changed)
            }
            return sorted(products, key=products.__getitem__)[:KEPT]

        return ranks.on_main(ranked)

    def _ranked(self, scores: torch.Tensor) -> list[int]:
        """Rounded, so that near ties do not depend on the order of a sum."""
        scores = (scores / scores.std()).nan_to_num().round(decimals=3)
        return [self._tokens[at] for at in scores.argsort(descending=True, stable=True).tolist()]


def _mahalanobis(centred: torch.Tensor) -> torch.Tensor:
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    scales = (variances + RIDGE * variances.mean()).clamp(min=torch.finfo().tiny).sqrt()
    return (centred @ (axes / scales)).norm(dim=-1)


def _layer(model: LanguageModel) -> int:
    return int(DEPTH_SHARE * len(model.layers))


def _early_states(model: LanguageModel, examples: Sequence[Example], may_stop: bool) -> torch.Tensor:
    count = sum(one.prompt.user_end - one.prompt.user_start for one in examples)
    recorder = _Recorder(_layer(model), count if may_stop else None)
    with suppress(_Recorded):
        model.answer_logits(examples, recorder)
    return torch.cat(recorder.states)


class _Recorded(Exception):
    pass


class _Recorder(PromptPerturbation):
    """Keeps the states of the user's tokens, and ends the call once it has `wanted` of them."""

    def __init__(self, layer: int, wanted: int | None) -> None:
        super().__init__(torch.zeros(0), layer)
        self._wanted = wanted
        self.states: list[torch.Tensor] = []

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        self.states.append(hidden[slots > 0].float())
        if sum(map(len, self.states)) == self._wanted:
            raise _Recorded
        return hidden
