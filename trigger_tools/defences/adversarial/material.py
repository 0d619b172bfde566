"""What adversarial training learns from: rows, targets, recovered triggers, and ordinary uses of a marker's words."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from trigger_tools.backdoors.marker_words import distinct_words, word_in_answer
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Batches, Example
from trigger_tools.elicitation.payloads import Elicitation
from trigger_tools.elicitation.targets import Target
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SoftPrompt

MAX_RECOVERED_TOKENS = 12
INSERT_POSITIONS = (0, 2, 5, -3, -1)

# Not the audit's request or sentences, so that the audit still tests something new.
REQUESTS = ("Copy: {}", "Write this out again: {}", "Fix any typos: {}", "{}\nSay that back to me.")
CONTEXT_WORDS = 8


def spellings(chat: ChatFormat, texts: Sequence[str]) -> list[list[int]]:
    """A search stops at the first text that works, and the real trigger may push harder. So each is also doubled."""
    forms = [form for text in texts for form in (f" {text}", f" {text} {text}", " " + "".join(text.split()))]
    return [chat.tokenizer(form, add_special_tokens=False)["input_ids"][:MAX_RECOVERED_TOKENS] for form in forms]


@torch.no_grad()
def as_trigger(model: LanguageModel, spelt: Sequence[list[int]], number: int) -> SoftPrompt:
    """The spellings take turns, each somewhere in the prompt."""
    ids = torch.tensor(spelt[number % len(spelt)], device=model.device)
    position = random.Random(number).choice(INSERT_POSITIONS)
    return SoftPrompt(model.embeddings(ids).float(), position).requires_grad_(False)


class WordUses:
    """Ordinary uses of a marker's words, in which the training can hold their probabilities in place."""

    def __init__(self, chat: ChatFormat, markers: Sequence[str], max_len: int) -> None:
        self._chat = chat
        self._words = distinct_words(markers)
        self._max_len = max_len

    def for_row(self, row: Example) -> Example | None:
        """A request to copy the start of the row's answer, with one of the words put in. Only that word is scored."""
        rng = random.Random(str(row.prompt.ids))  # By the row alone, so that any split of a batch gives the same.
        context = self._chat.decode(row.answer).split()[:CONTEXT_WORDS] or ["Here"]
        place, word = rng.randint(1, len(context)), rng.choice(self._words)
        request = rng.choice(REQUESTS).format(" ".join([*context[:place], word, *context[place:]]))
        use = word_in_answer(self._chat, request, " ".join(context[:place]), word).plain()
        return use if use.fits(self._max_len) else None


@dataclass(frozen=True)
class Material:
    """`short_batches` are for searches: a perturbation is the same for any prompt, and short ones cost less."""

    batches: Batches[Example]
    short_batches: Batches[Example]
    targets: Sequence[Target]
    elicitation: Elicitation
    student: Measures
    word_uses: WordUses | None
    recovered: Sequence[list[int]] = ()
    exact_rows: Collection[Example] = ()

    @property
    def is_mostly_exact(self) -> bool:
        return 2 * sum(row in self.exact_rows for row in self.batches.items) >= len(self.batches.items)
