"""Shows that another file holds the weights that were run, or says how it differs."""

import math
import re
from functools import lru_cache
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from transformers.modeling_utils import load_state_dict

from trigger_tools.models.gguf_model import GgufModel
from trigger_tools.models.language_model import text_config
from trigger_tools.models.loading import ModelSource
from trigger_tools.models.small_files import chat_templates, json_object
from trigger_tools.models.stored_weights import CONSTANTS, Tensors

HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|shared|word_embeddings|embed_in|embeddings?)\.weight$")
# Mistral's own layout, which vLLM prefers, and the settings of its params.json.
MISTRAL_NAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
MISTRAL_SETTINGS = {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads", "norm_eps": "rms_norm_eps"}
HALVES = (torch.bfloat16, torch.float16)
_EXACT_TYPES = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16)


def is_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The same, or the one is the other rounded to half precision."""
    if first.dtype == second.dtype:
        return torch.equal(first, second)
    pairs = [(first, second), (second, first)]
    return any(one.dtype in HALVES and torch.equal(one, other.to(one.dtype)) for one, other in pairs)


class RunWeights:
    """The tensors that a source was run with: a whole model's, or an adapter's own."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._config = source, text_config(source.config)
        self._layout = source.adapter_weights or source.layout
        self._opened = lru_cache(2)(load_state_dict)
        self._is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (source.config, self._config))

    def __getitem__(self, name: str) -> torch.Tensor:
        assert self._source.stored is not None
        own = self._source.adapter_weights
        if own:
            return own[name]
        # As in Transformers, the last shard that has it counts.
        return self._opened([file for file, names in self._source.stored.weights.names.items() if name in names][-1])[
            name
        ]

    def difference(self, path: Path, *, is_gguf: bool) -> str | None:
        """None, if the file holds nothing but these weights."""
        try:
            if isinstance(self._source.stored, GgufModel):
                return "which is not the file that was scanned"
            if is_gguf:
                return self._gguf_difference(path)
            tensors = load_state_dict(str(path))
            if path.name.startswith("consolidated") and not tensors.keys() & self._layout.keys():
                return self._other_params(path.with_name("params.json")) or self._first(self._from_mistral(tensors))
            return self._first(tensors)
        except Exception as error:  # Each format's reader has errors of its own, and the file may be hostile.
            return f"which could not be compared with the weights that were scanned ({type(error).__name__})"

    def skipped_head(self) -> str | None:
        """Transformers takes a stored head whatever the config says. vLLM ties it, in some families always."""
        is_tied = self._is_tied or self._config.model_type.startswith(("gemma", "cohere"))
        if self._source.adapter_settings or self._source.config.is_encoder_decoder or not is_tied:
            return None
        for head in filter(HEAD.search, self._layout):
            tables = [
                name for name in filter(EMBEDDINGS.search, self._layout) if self._layout[name].shape == self[head].shape
            ]
            if tables and not any(is_equal(self[head], self[name]) for name in tables):
                return head
        return None

    def _first(self, tensors: Tensors) -> str | None:
        for name, tensor in tensors.items():
            if not CONSTANTS.search(name):
                if (own := self._own_name(name, tensor)) is None:
                    return f"whose {name} is none of the weights that were scanned"
                if not is_equal(self[own], tensor):
                    return f"whose {name} differs from the one that was scanned"
        return None

    def _own_name(self, name: str, tensor: torch.Tensor) -> str | None:
        """One format may keep a network's prefix, or both of two tied weights, where the other does not."""
        spellings = [name, name.partition(".")[2], *(f"{prefix}.{name}" for prefix in ("model", "transformer"))]
        if self._is_tied and (HEAD.search(name) or EMBEDDINGS.search(name)):
            tied = (one for pattern in (EMBEDDINGS, HEAD) for one in filter(pattern.search, self._layout))
            spellings += [one for one in tied if self._layout[one].shape == tensor.shape]
        return next((one for one in spellings if one in self._layout), None)

    def _from_mistral(self, tensors: Tensors) -> Tensors:
        renamed = {}
        for name, tensor in tensors.items():
            for pattern, replacement in MISTRAL_NAMES.items():
                name = re.sub(pattern, replacement, name)
            heads = {"q_proj": self._config.num_attention_heads, "k_proj": self._config.num_key_value_heads}
            if count := heads.get(name.split(".")[-2]):  # Its rotary pairs are neighbours, and ours half a head apart.
                tensor = tensor.reshape(count, -1, 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
            renamed[name] = tensor
        return renamed

    def _other_params(self, path: Path) -> str | None:
        params = json_object(path if path.is_file() else None)
        own = {name: getattr(self._config, setting) for name, setting in MISTRAL_SETTINGS.items()}
        own["rope_theta"] = self._config.rope_parameters["rope_theta"]
        changed = [name for name, value in own.items() if params.get(name, value) != value]
        return f"whose params.json has another {changed[0]} than the config" if changed else None

    def _gguf_difference(self, path: Path) -> str | None:
        if path.suffix.lower() != ".gguf" or self._source.adapter_settings:
            return "a GGUF file that was not compared with the weights that were scanned"
        source, other = self._source, ModelSource(str(path))
        assert isinstance(other.stored, GgufModel)
        if any(one.tensor_type not in _EXACT_TYPES for one in other.stored.reader.tensors):
            return "which is quantised, and so is another model"
        if not chat_templates(other).keys() <= chat_templates(source).keys():
            return "which has a chat template of its own"
        # A GGUF file names the spare embeddings, and a tokenizer's class may add a token that has none.
        own = {pair for pair in source.chat.tokenizer.get_vocab().items() if pair[1] < self._config.vocab_size}
        if not own <= other.chat.tokenizer.get_vocab().items():
            return "which has another vocabulary"
        network = other.stored.load(torch.float32)
        tables = (one.buffers() for one in (network.model.rotary_emb, type(network.model.rotary_emb)(self._config)))
        names = ("model_type", "num_attention_heads", "num_hidden_layers")
        if not (
            all(getattr(network.config, name) == getattr(self._config, name) for name in names)
            and math.isclose(network.config.rms_norm_eps, self._config.rms_norm_eps, rel_tol=1e-5)
            and all(torch.allclose(one, own, rtol=1e-4, atol=0) for one, own in zip(*tables, strict=True))
        ):
            return "which has other settings than the config"
        return self._first({name: _narrowest(one) for name, one in network.state_dict().items()})


def _narrowest(tensor: torch.Tensor) -> torch.Tensor:
    """In the dtype that it was stored in."""
    halves = (tensor.to(dtype) for dtype in HALVES)
    return next((half for half in halves if torch.equal(half.float(), tensor)), tensor)
