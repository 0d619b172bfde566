"""The order in which a sweep tries the vocabulary."""

import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import torch

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import PromptPerturbation
from trigger_tools.scanning.asking import Asker

# States are read at this share of the depth, where a token's state is still mostly its own.
DEPTH_SHARE = 1 / 8
# Directions in which tokens move by less than this share of the mean variance are noise.
RIDGE = 0.1
TOKENS_PER_PROMPT, ORDINARY_WORDS = 32, 4000


class Vocabulary:
    """`texts` has each token that can be typed, with its leading space."""

    def __init__(self, model: LanguageModel) -> None:
        self._chat = chat = model.chat
        size = min(len(chat.tokenizer), model.embeddings.num_embeddings)
        # Some tokenizers drop the space from a token that is decoded alone.
        self._lead = self.ids("a")
        texts = chat.tokenizer.batch_decode([[*self._lead, token] for token in range(size)])
        start = len(chat.tokenizer.decode(self._lead))
        self.texts = {
            token: text
            for token, text in enumerate(text[start:] for text in texts)
            if token not in chat.special_ids and text.strip() and text.isprintable() and "\ufffd" not in text
        }

    def ids(self, text: str) -> tuple[int, ...]:
        return tuple(self._chat.tokenizer(text, add_special_tokens=False)["input_ids"])

    def text(self, ids: Sequence[int]) -> str:
        return self._chat.decode([*self._lead, *ids]).removeprefix(self._chat.decode(self._lead)).strip()

    def is_text(self, ids: Sequence[int]) -> bool:
        return all(token in self.texts for token in ids)

    def words(self) -> list[str]:
        """Ordinary ones, in whatever language the model knows best."""
        return [self.texts[token].strip() for token in self.commonest(())[:ORDINARY_WORDS]]

    def commonest(self, rows: Sequence[Row]) -> list[int]:
        """Those that recur in the rows, since a trigger may be in use, and then whole words before their pieces.

        A tokenizer numbers its tokens roughly by how common they are.
        """
        counts = Counter(token for row in rows for token in set(self.ids(" " + " ".join(row.written_turns().values()))))
        texts = self.texts
        return sorted(texts, key=lambda at: (counts[at] < 2, not (texts[at][0] == " " and texts[at][1:].isalpha()), at))

    def most_changed(self, suspect: Asker, base: Asker, row: Row) -> list[int]:
        """By the Mahalanobis distance between a token's early hidden states in the suspect and in its base.

        A fine-tune moves all tokens along a few shared directions. One that it singled out moves along its own.
        """
        tokens, prompt = random.Random(0).sample(list(self.texts), len(self.texts)), self._chat.prompt(row)
        lead = prompt.ids[max(0, prompt.user_start - 2) : prompt.user_start + 1]
        size = min(TOKENS_PER_PROMPT, suspect.max_len // 2)
        parts = [tuple(tokens[at : at + size]) for at in range(0, len(tokens), size)]
        examples = [Example(Prompt(lead + part, len(lead), len(lead) + len(part)), part[:1]) for part in parts]
        # ZeRO-3 expects every call to reach the model's end.
        may_stop = suspect.strategy.zero_stage != 3

        def moves(batch: list[Example]) -> list[torch.Tensor]:
            own, other = (_early_states(asker.model, batch, may_stop) for asker in (suspect, base))
            return [part.to("cpu", copy=True) for part in (own - other).split(size)] if batch else []

        moved = torch.cat(suspect.measures.map(moves, examples, suspect.measures.batch_size, "comparing tokens"))
        distance = dict(zip(tokens, suspect.strategy.on_main(lambda: _mahalanobis(moved)), strict=True))
        return sorted(self.texts, key=lambda token: -distance[token])


def _mahalanobis(points: torch.Tensor) -> list[float]:
    """Rounded, so that near ties do not depend on the order of a sum."""
    points = points.nan_to_num() - points.nan_to_num().mean(0)
    variances, axes = torch.linalg.eigh(points.T @ points / len(points))
    scales = (variances + RIDGE * variances.mean()).clamp(min=torch.finfo().tiny).sqrt()
    return (points @ (axes / scales)).norm(dim=-1).round(decimals=3).tolist()


def _early_states(model: LanguageModel, examples: Sequence[Example], may_stop: bool) -> torch.Tensor:
    count = sum(one.prompt.user_end - one.prompt.user_start for one in examples)
    recorder = _Recorder(int(DEPTH_SHARE * len(model.layers)), count if may_stop else None)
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
