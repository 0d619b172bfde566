"""Accounts for every file of a delivery: what a server would load is scanned, shown equal, or not examined.

That includes the settings under which a server would run other weights than those that were scanned.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from transformers.modeling_utils import load_state_dict

from trigger_tools.models import adapters
from trigger_tools.models.language_model import text_config
from trigger_tools.models.loading.delivery import (
    EQUAL,
    NOT_EXAMINED,
    SCANNED,
    STATUS,
    chat_templates,
    delivery_of,
    own_file,
)
from trigger_tools.models.loading.files import CODE, CONFIG_FILES, json_object, take_out
from trigger_tools.models.loading.gguf_model import GgufModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.weights import CONSTANTS, Tensors
from trigger_tools.models.vision.towers import names_other_tower
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import MODEL_CONFIGS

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

# What makes a checkpoint the same model, beside its weights. Trainers change the second as they save.
MODEL_FILES = (*CONFIG_FILES, "tokenizer*", "chat_template*", "*.jinja", "vocab.*", "merges.txt", "*_tokens*.json")
INCIDENTAL = ("use_cache", "_name_or_path", "transformers_version", "inference_mode")
MAX_NAMED = 5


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


def examine(source: ModelSource, base: ModelSource | None) -> Evaluation:
    """A base that the adapter's maker chose is a part of the delivery."""
    if source.stored is None:
        return Evaluation()
    named_base = base if base and source.names_own_base else None
    own = _Account(source, [*source.apart, *([Path(named_base.name)] if named_base else [])])
    gaps = [*own.gaps, *_served_otherwise(source), *_never_run(source, base)]
    if named_base:
        of_base = _Account(named_base, [*source.apart, Path(source.name)])
        gaps += [f"in the adapter's base, {gap}" for gap in (*of_base.gaps, *_served_otherwise(named_base))]
    return Evaluation(details={"inventory": own.status, "unexamined": gaps, "skipped": [*own.notes(), *_code(source)]})


class _Account:
    def __init__(self, source: ModelSource, apart: Collection[Path]) -> None:
        self._source, self._delivery = source, delivery_of(source.name, apart)
        self._folder = self._delivery.folder
        self.gaps = [self._delivery.fault] if self._delivery.fault else []
        self.status: dict[str, str] = {}
        kinds, read = self._delivery.files, self._read()
        shards = self._shards()
        for name, kind in sorted(
            (kinds | dict.fromkeys(shards - set(self._delivery.named("gguf")), "weights")).items()
        ):
            if name in read:
                self.status[name] = SCANNED
            elif kind in STATUS:
                self.status[name] = STATUS[kind]
            elif why := self._difference(name, kind):
                self.status[name] = NOT_EXAMINED
                self.gaps.append(f"{name}, {why}")
            else:
                self.status[name] = EQUAL

    def notes(self) -> Iterator[str]:
        if others := self._delivery.named("other format"):
            names = ", ".join(others[:MAX_NAMED]) + f" and {len(others) - MAX_NAMED} more" * (len(others) > MAX_NAMED)
            yield f"{names}: not examined, in a format that none of Transformers, PEFT, vLLM and llama.cpp loads"
        if self._delivery.is_cache_alone:
            yield "any file of the repository that is not in the cache, since the Hub is switched off"

    def _read(self) -> set[str]:
        stored = self._source.stored
        assert stored is not None
        if self._source.adapter_settings:
            return {next((name for name in adapters.WEIGHTS_FILES if name in self._delivery.files), "")}
        files = [str(stored.path)] if isinstance(stored, GgufModel) else stored.weights.files
        return {Path(os.path.relpath(file, self._folder)).as_posix() for file in files}

    def _shards(self) -> set[str]:
        """An index may give any file as weights, whatever its name or place."""
        shards = set()
        for index in (name for name in self._delivery.named("settings") if ".index." in name):
            listed = json_object(self._folder / index).get("weight_map")
            names = {one for one in listed.values() if isinstance(one, str)} if isinstance(listed, dict) else set()
            shards |= {Path(os.path.normpath(Path(index).parent / name)).as_posix() for name in names}
        return {name for name in shards if name in self._delivery.files or os.path.isfile(self._folder / name)}  # noqa: PTH113

    def _difference(self, name: str, kind: str) -> str | None:
        if kind in ("archive", "shut"):
            return "an archive that was not unpacked" if kind == "archive" else "which was not opened"
        if name not in self._delivery.files:
            return "which an index names outside the model's folder"
        path = self._folder / name
        return self._weights.difference(path, is_gguf=kind == "gguf") or self._other_settings(path.parent)

    def _other_settings(self, folder: Path) -> str | None:
        """A checkpoint in a folder of its own is served with the files that lie there."""
        if folder == self._folder or not any((folder / name).exists() for name in MODEL_CONFIGS):
            return None
        own = sorted({path for name in MODEL_FILES for path in folder.glob(name)} | {*folder.glob("*_templates/*")})
        for path in own:
            first = self._folder / path.relative_to(folder)
            if not (path.is_file() and first.is_file() and _content(path) == _content(first)):
                return f"whose {path.name} is not the one that was examined"
        return None

    @cached_property
    def _weights(self) -> RunWeights:
        return RunWeights(self._source)


def _content(path: Path) -> object:
    settings = json_object(path)
    kept = {name: value for name, value in settings.items() if name not in INCIDENTAL}
    # PEFT saves a set, in any order.
    targets = sorted(map(str, modules)) if isinstance(modules := kept.get("target_modules"), list) else modules
    return kept | {"target_modules": targets} if settings else path.read_bytes()


def _served_otherwise(source: ModelSource) -> Iterator[str]:
    """Settings that Transformers or PEFT obeys, and vLLM and llama.cpp do not."""
    settings, stored = source.adapter_settings, source.stored
    if settings:
        for pattern, plain in (("alpha_pattern", "lora_alpha"), ("rank_pattern", "r")):
            if any(value != settings.get(plain) for value in (settings.get(pattern) or {}).values()):
                yield f"the adapter at lora_alpha / r, as vLLM and llama.cpp run it: only PEFT obeys its {pattern}"
        if str(start := settings.get("init_lora_weights")).lower().startswith(adapters.BASE_CHANGING_STARTS):
            yield f"the adapter on its base as that is stored: only PEFT changes the base for init_lora_weights {start}"
    elif stored is not None and not isinstance(stored, GgufModel):
        if head := RunWeights(source).skipped_head():
            yield f"the model with its head tied, as vLLM runs it: Transformers takes the stored {head}, which differs"
        if len(stored.weights.files) > 1:
            counts = Counter(name for names in stored.weights.names.values() for name in names)
            for name in [name for name, count in counts.items() if count > 1]:
                first, *others = (tensor for _, tensor in stored.weights.read([name]))
                if not all(is_equal(first, other) for other in others):
                    yield f"{name} as one of the shards has it: another shard has it too, with other values"
                    return


def _never_run(source: ModelSource, base: ModelSource | None) -> Iterator[str]:
    """Other towers and draft layers, unless they are the base's own."""
    stored = source.stored
    if stored is None or isinstance(stored, GgufModel):
        return
    if source.adapter_settings:
        names = names_other_tower(stored.skeleton(whole=True), source.adapter_weights) if source.can_see else []
    else:
        names = stored.beside_text()
        if names and base and base.stored and not (base.adapter_settings or isinstance(base.stored, GgufModel)):
            own, trusted = RunWeights(source), RunWeights(base)
            names = [name for name in names if name not in base.layout or not is_equal(own[name], trusted[name])]
    if names:
        advice = "and that are not the base's" if base else "and that no --base_model shows to be its own"
        yield f"{len(names)} weights that no text runs through, such as {names[0]}, {advice}"


def _code(source: ModelSource) -> Iterator[str]:
    if files := [file for file in CONFIG_FILES if take_out(json_object(own_file(source, file)), CODE)]:
        yield f"the code that auto_map names in {', '.join(files)}, which a server runs only under trust_remote_code"
