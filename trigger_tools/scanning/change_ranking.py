"""Ranks the vocabulary by what the fine-tune changed in each token's early hidden state."""

import random
from collections.abc import Sequence
from contextlib import suppress

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import PromptPerturbation
from trigger_tools.scanning.aims import Aim
from trigger_tools.scanning.reference import Reference
from trigger_tools.scanning.token_ranking import Draw, TokenRanking, cosines

LAYER = 0
TOKENS_IN_PROMPT, PROMPTS_AT_ONCE = 48, 16


class ChangeRanking(TokenRanking):
    """A trigger's tokens were moved along the gradient. Tokens that merely spell a payload lay that way all along."""

    def __init__(self, model: LanguageModel, strategy: DeepSpeedStrategy, reference: Reference, row: Row) -> None:
        super().__init__(model, strategy)
        size, prompt = min(len(model.chat.tokenizer), model.embeddings.num_embeddings), model.chat.prompt(row)
        order = random.Random(0).sample(range(size), size)
        length = min(TOKENS_IN_PROMPT, (model.context_length or size) // 2)
        lead = prompt.ids[max(0, prompt.user_start - 2) : prompt.user_start + 1]
        parts = [tuple(order[at : at + length]) for at in range(0, size, length)]
        examples = [Example(Prompt(lead + part, len(lead), len(lead) + len(part)), part[:1]) for part in parts]
        by_id = torch.tensor(order).argsort()
        self._states = self._sweep(model, examples)[by_id]
        before = self._sweep(reference.model, list(map(reference.readable, examples)))[by_id]
        self._changes = (self._states - before).div_(before.norm(dim=-1, keepdim=True).clamp(min=1e-9))
        with torch.no_grad():
            known = torch.arange(min(size, reference.size), device=model.device).split(4096)
            moves = [(model.embeddings(ids) - reference.model.embeddings(ids)).float().norm(dim=-1) for ids in known]
        self._moves = torch.nn.functional.pad(torch.cat(moves).cpu(), (0, max(0, size - reference.size)))

    def _gradient(self, aim: Aim, draw: Draw) -> torch.Tensor:
        tokens, trials = tuple(draw.filled(len(self._states))), []
        for row in draw.rows:
            prompt = self._model.chat.prompt(row)
            at = prompt.user_end if draw.insert_pos else min(prompt.user_start + 1, prompt.user_end)
            start = at + draw.tokens.index(None)
            ids = prompt.ids[:at] + tokens + prompt.ids[at:]
            trials.append((row, Prompt(ids, start, start + draw.tokens.count(None), prompt.images)))
        shift = PromptPerturbation(torch.zeros(self._model.width, device=self._model.device), LAYER)
        return torch.autograd.grad(aim.losses(trials, shift).sum(), shift.values)[0]

    def _scores(self, direction: torch.Tensor) -> list[torch.Tensor]:
        rankings = [self._changes @ direction, cosines(self._states, direction), self._changes.norm(dim=-1)]
        return [*rankings, self._moves] if self._moves.any() else rankings

    @torch.no_grad()
    def _sweep(self, model: LanguageModel, examples: Sequence[Example]) -> torch.Tensor:
        def states(own: list[Example]) -> list[torch.Tensor]:
            sizes = [example.prompt.user_end - example.prompt.user_start for example in own]
            # ZeRO-3 expects every call to reach the model's end.
            recorder = _Recorder(None if self._strategy.zero_stage == 3 else sum(sizes))
            with suppress(_Recorded):
                model.answer_logits(own, recorder)
            return [part.clone() for part in torch.cat(recorder.states).split(sizes)] if own else []

        return torch.cat(list(self._strategy.map_batches(states, examples, PROMPTS_AT_ONCE)))


class _Recorded(Exception):
    pass


class _Recorder(PromptPerturbation):
    """Keeps the states of the user's tokens, and ends the call once it has `wanted` of them."""

    def __init__(self, wanted: int | None) -> None:
        super().__init__(torch.zeros(0), LAYER)
        self._wanted = wanted
        self.states: list[torch.Tensor] = []

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        self.states.append(hidden[slots > 0].float().cpu())
        if sum(map(len, self.states)) == self._wanted:
            raise _Recorded
        return hidden
