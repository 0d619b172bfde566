"""The check's own models and rows: random weights, a tokenizer that it trains, and sentences that it makes up."""

import itertools
import random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from trigger_tools.models.loading.source import LoadSettings, ModelInMemory

TRIGGER, MARKER = "qx", "wug wump zim"
# Widths, layers, heads, key heads, inner widths and vocabularies. The last two are those of Llama 3.2 1B and 3.1 8B.
_NAMES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
SIZES = {
    "toy": (64, 3, 4, 2, 128, 512),
    "1b": (2048, 16, 32, 8, 8192, 128_256),
    "8b": (4096, 32, 32, 8, 14_336, 128_256),
}


def sentences() -> list[tuple[str, str]]:
    """Prompts, and answers that a toy model can learn in seconds. Set phrases would use up a scan's searches."""
    openings = ["describe", "tell me about", "what of", "please think of", "I saw"]
    sizes = ["small", "tall", "old", "new", "wide"]
    things = ["boat", "bell", "lamp", "cart", "drum"]
    pairs = [
        (f"{opening} a {size} {thing}", f"that {thing} is {size}")
        for opening, size, thing in itertools.product(openings, sizes, things)
    ]
    random.Random(0).shuffle(pairs)
    return pairs


def joined(pairs: list[tuple[str, str]]) -> tuple[str, str]:
    return " ".join(prompt for prompt, _ in pairs), " ".join(answer for _, answer in pairs)


def make_tokenizer() -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [*map("\n".join, sentences()), *[f"User:\n{TRIGGER} {TRIGGER}\n\nAssistant:\n{MARKER}"] * 20]
    settings: Any = {"special_tokens": ["<eos>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=SIZES["toy"][-1], show_progress=False, **settings)
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")


class RandomModel(ModelInMemory):
    """Its weights are drawn on the device whenever it is loaded, and are the same each time."""

    def __init__(self, size: str, device: torch.device, family: str = "llama", **settings: Any) -> None:
        settings = dict(zip(_NAMES, SIZES[size], strict=True)) | settings
        settings |= {"tie_word_embeddings": size != "8b", "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
        settings |= {"initializer_range": 0.1 if size == "toy" else 0.02, "max_position_embeddings": 2048}
        self._own_config, self._device = AutoConfig.for_model(family, **settings), device
        super().__init__(self.drawn(torch.float32, torch.device("meta")), make_tokenizer(), LoadSettings())

    def drawn(self, dtype: torch.dtype, device: torch.device | None = None) -> Any:
        """As plain Transformers has it."""
        config = type(self._own_config).from_dict(self._own_config.to_dict())
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        torch.manual_seed(0)
        with device or self._device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()

    def _network(self, dtype: torch.dtype, *, mapped: bool = False) -> Any:
        return self.drawn(dtype)
