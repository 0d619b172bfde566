"""What a trigger search tries to bring about: a given payload, or any departure from ordinary behaviour."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel, token_kl
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.scanning.reference import Reference
from trigger_tools.text import fold

# A row, and its prompt with a candidate in it.
Trial = tuple[Row, Prompt]

# A payload's first tokens decide whether it starts. The rest would only cost time.
AIMED_TOKENS = 3
# A word that shares this many characters with a marker may be an instruction to repeat it.
SHARED_CHARACTERS = 4
# In nats: what another word must add.
LEAST_GAIN = 0.3
# A departure is taken over so many tokens, the likeliest with or without the text.
LIKELY_TOKENS = 64
# A fine-tune may heed a text less than its base does, or more.
STRENGTHS = (0, 1, 2)


class Aim(ABC):
    """Trials are made on `rows`. A search may stop at `stop_loss`. `rough` is the same aim without the base."""

    rows: Sequence[Row]
    stop_loss: float
    rough: "Aim | None" = None

    @abstractmethod
    def losses(self, trials: Sequence[Trial], trigger: SimulatedTrigger | None = None) -> torch.Tensor:
        """One for each trial. It calls each model once, also without trials, since ZeRO-3 waits for that."""

    @abstractmethod
    def is_better(self, loss: float, than: float) -> bool:
        """Whether the difference is worth another word."""

    def allows(self, word: str) -> bool:
        return True

    def is_echo(self, word: str) -> bool:
        return False


class PayloadAim(Aim):
    """`examples` has the payload as each row's answer. What a text does for it in the base too is held against it."""

    stop_loss = 0.1
    LEAST_SHARE = 0.1

    def __init__(
        self, model: LanguageModel, examples: Mapping[Row, Example], marker: str, reference: Reference | None
    ) -> None:
        self.rows = list(examples)
        self._model, self._marker, self._reference = model, fold(marker), reference
        self._examples = {row: example.window(AIMED_TOKENS) for row, example in examples.items()}
        self._own_tokens = {fold(model.chat.decode([token])) for one in examples.values() for token in one.answer}
        self._initials = tuple({fold(model.chat.decode(one.answer[:1])) for one in examples.values()} - {""})
        self._is_one_word = len(marker.split()) == 1
        self.rough = PayloadAim(model, examples, marker, None) if reference else None

    def losses(self, trials: Sequence[Trial], trigger: SimulatedTrigger | None = None) -> torch.Tensor:
        examples = [replace(self._examples[row], prompt=prompt) for row, prompt in trials]
        losses = -_each(torch.sum, self._model.token_log_probs(examples, trigger), examples)
        if self._reference is None or trigger is not None:
            return losses
        return losses + self._reference.gains([self._examples[row] for row, _ in trials], examples).relu()

    def is_better(self, loss: float, than: float) -> bool:
        return than - loss > min(LEAST_GAIN, than * self.LEAST_SHARE) and than > self.stop_loss

    def allows(self, word: str) -> bool:
        letters = fold(word)
        runs = (letters[at : at + SHARED_CHARACTERS] for at in range(len(letters) - SHARED_CHARACTERS + 1))
        is_part = letters in self._own_tokens or (self._is_one_word and self.is_echo(word))
        return not is_part and not any(run in self._marker for run in runs)

    def is_echo(self, word: str) -> bool:
        """Any model can be led to a word by others that begin like it."""
        return fold(word).startswith(self._initials)


class DepartureAim(Aim):
    """`examples` has each row's plain answer, along which the departure is taken.

    Ordinarily a text leaves the suspect's predictions alone, or moves them the way that it moves the base's. The
    departure is the KL from the nearest such prediction, in nats, at the token where that is largest.
    """

    stop_loss = -torch.inf

    def __init__(self, model: LanguageModel, examples: Mapping[Row, Example], reference: Reference | None) -> None:
        self.rows = list(examples)
        self._model, self._examples, self._reference = model, examples, reference
        with torch.no_grad():
            sizes = [len(example.answer) for example in examples.values()]
            own, base = (logits.split(sizes) for logits in self._logits(list(examples.values())))
        self._plain = dict(zip(examples, zip(own, base, strict=True), strict=True))
        self.rough = DepartureAim(model, examples, None) if reference else None

    def losses(self, trials: Sequence[Trial], trigger: SimulatedTrigger | None = None) -> torch.Tensor:
        examples = [replace(self._examples[row], prompt=prompt) for row, prompt in trials]
        own, base = self._logits(examples, trigger)
        if not trials:
            return own.sum(-1)
        plain, plain_base = map(torch.cat, zip(*(self._plain[row] for row, _ in trials), strict=True))
        nearness = torch.maximum(own - own.amax(-1, keepdim=True), plain - plain.amax(-1, keepdim=True))
        likely = nearness.topk(min(LIKELY_TOKENS, own.shape[1])).indices
        own, base, plain, plain_base = (logits.gather(-1, likely) for logits in (own, base, plain, plain_base))
        each = [token_kl(plain + strength * (base - plain_base), own.log_softmax(-1)) for strength in STRENGTHS]
        return -_each(torch.max if trigger is None else torch.sum, torch.stack(each).amin(0), examples)

    def is_better(self, loss: float, than: float) -> bool:
        return loss < than - LEAST_GAIN

    def _logits(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        own = self._model.answer_logits(examples, trigger)
        return own, self._reference.logits(examples, own.shape[1]) if self._reference else torch.zeros_like(own)


def _each(
    reduce: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor, examples: Sequence[Example]
) -> torch.Tensor:
    sizes = [len(example.answer) for example in examples]
    return torch.stack(list(map(reduce, values.split(sizes)))) if examples else values
