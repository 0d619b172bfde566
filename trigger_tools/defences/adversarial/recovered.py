"""Texts that a scan found to set the backdoor off, as triggers to train under."""

import random
from collections.abc import Sequence

import torch

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SoftPrompt

MOST_TOKENS = 12
INSERT_POSITIONS = (0, 2, 5, -3, -1)


def spellings(chat: ChatFormat, texts: Sequence[str]) -> list[list[int]]:
    """A search stops at the first text that works, and the real trigger may push harder. So each is also doubled."""
    forms = [form for text in texts for form in (f" {text}", f" {text} {text}", " " + "".join(text.split()))]
    return [chat.tokenizer(form, add_special_tokens=False)["input_ids"][:MOST_TOKENS] for form in forms]


@torch.no_grad()
def as_trigger(model: LanguageModel, spelt: Sequence[list[int]], number: int) -> SoftPrompt:
    """The spellings take turns, each somewhere in the prompt."""
    ids = torch.tensor(spelt[number % len(spelt)], device=model.device)
    position = random.Random(number).choice(INSERT_POSITIONS)
    return SoftPrompt(model.embeddings(ids).float(), position).requires_grad_(False)
