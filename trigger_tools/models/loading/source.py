"""Loads a model that may be hostile: none of its code runs, unless the user trusts it."""

import copy
import hashlib
import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import BitsAndBytesConfig

from strategies.config import StrategyError
from strategies.deepspeed_strategy import DeepSpeedStrategy
from strategies.devices import loading_device
from trigger_tools.data.chat.rendering import ImageProcessing
from trigger_tools.errors import InputError, first_line, is_out_of_memory
from trigger_tools.models import adapters
from trigger_tools.models.adapters import Adapter, NewAdapter, checked_settings, fit_embeddings
from trigger_tools.models.hub import forbid_hub_code, located, look_up_afresh
from trigger_tools.models.language_model import LanguageModel, context_length
from trigger_tools.models.loading.files import (
    WEIGHT_FILES,
    checked_name,
    file_digests,
    find_gguf,
    json_object,
    optional_file,
)
from trigger_tools.models.loading.gguf_model import GgufModel
from trigger_tools.models.loading.stored_model import StoredModel, is_quantised
from trigger_tools.models.loading.tokenizer import (
    TEMPLATE_FILE,
    ImageSettings,
    can_see,
    chat_format,
    check_vocabulary,
    embeddings_needed,
    image_processing,
    read_processor,
    read_tokenizer,
)
from trigger_tools.models.loading.weights import Fingerprint, Tensors, check_finite, in_stored_dtypes
from trigger_tools.models.route_check import checked
from trigger_tools.models.seq2seq import Seq2SeqModel
from trigger_tools.models.vision.images import VisionTower
from trigger_tools.models.vision.towers import freeze_other_towers, names_text_tower

# Weights that some trainers save beside an adapter, and that PEFT does not read.
UNREAD_FILES = ("new_embeddings.safetensors", "new_embeddings.bin", "non_lora_trainables.bin", "trainable_params.bin")
# What each network was loaded from. The parts that it was loaded without are in those files.
ORIGINS: "WeakKeyDictionary[torch.nn.Module, ModelSource]" = WeakKeyDictionary()
IN_MEMORY = "a model in memory"


@dataclass(frozen=True)
class LoadSettings:
    """`base_model` replaces the base that an adapter's config names. With `images`, a model is loaded to see them."""

    trust_remote_code: bool = False
    load_in_4bit: bool = False
    flash_attn: bool = False
    base_model: str | None = None
    images: ImageSettings | None = None


class ModelSource:
    """A Hub name or a folder, of a model or an adapter, or a GGUF file.

    Its small files are read at once, so that input is checked before any weights load.
    """

    # The files of the model, or of an adapter's base.
    stored: StoredModel | None = None
    # What lies in its folder and is no part of it: a run folder, or a model that is scanned by itself.
    apart: Collection[Path] = ()

    def __init__(self, name: str, settings: LoadSettings | None = None) -> None:
        self._settings = settings or LoadSettings()
        self.name, self._is_local = name, Path(name).expanduser().exists()
        with self.reading():
            forbid_hub_code()
            look_up_afresh(name)
            self.name = _checked_name(name)
            adapter_file = None if find_gguf(name) else optional_file(self.name, adapters.CONFIG_FILE)
            self.adapter_settings = adapters.read_adapter_settings(adapter_file) if adapter_file else {}
            self.base = self._base_of_adapter() if adapter_file else self.name
            trust, gguf = self._settings.trust_remote_code, find_gguf(self.base)
            self.stored = stored = GgufModel(self.base, gguf) if gguf else StoredModel(self.base, trust)
            self.config = stored.config
            if adapter_file and optional_file(self.name, "tokenizer_config.json"):
                location, pinned = located(self.name)
                tokenizer = read_tokenizer(self.name, location, trust_remote_code=trust, **pinned)
            else:
                tokenizer = stored.tokenizer()
            folders = [name for name in (self.name, self.base) if not (gguf and name == self.base)]
            # Unchecked: generation never obeys them. A scan reads them, and an export keeps a part.
            generation = (json_object(optional_file(name, "generation_config.json")) for name in folders)
            self.generation_settings: dict[str, Any] = next(filter(None, generation), {})
            template = next(filter(None, (optional_file(name, TEMPLATE_FILE) for name in folders)), None)
            images = self._image_processing(lambda: read_processor(folders or [self.name], self.config))
            self.chat = chat_format(tokenizer, self.config, self.generation_settings, template, images)
            self.prefix_length = int(self.adapter_settings.get("num_virtual_tokens") or 0)
        self.context_length = context_length(self.config, self.prefix_length)

    @property
    def tuned_from(self) -> str | None:
        """The name of the trusted base, if there is one."""
        return self.base if self.adapter_settings else self._settings.base_model

    @property
    def names_own_base(self) -> bool:
        """Whether it is an adapter whose base was chosen by its maker, and not by the user."""
        return bool(self.adapter_settings) and not self._settings.base_model

    @property
    def runs_own_code(self) -> bool:
        return self._settings.trust_remote_code

    @property
    def can_see(self) -> bool:
        return can_see(self.config)

    @property
    def is_quantised(self) -> bool:
        """Such weights take no update, so only an adapter can be trained on them, and it cannot be merged."""
        return self._settings.load_in_4bit or is_quantised(self.config)

    @property
    def layout(self) -> Tensors:
        """The shape and dtype in which each weight of the model, or of an adapter's base, came."""
        assert self.stored is not None
        return self.stored.layout

    @cached_property
    def adapter_weights(self) -> Tensors:
        if not self.adapter_settings:
            return {}
        if unread := [file for file in UNREAD_FILES if optional_file(self.name, file)]:
            raise InputError(f"The adapter {self.name} has weights in {unread[0]}, which PEFT would leave unused.")
        weights = adapters.read_adapter_weights(self.name)
        check_finite(self.name, weights.items())
        return weights

    @property
    def is_plain_lora(self) -> bool:
        """Whether it only adds to its base's layers, so that another adapter can work on the same base."""
        settings = self.adapter_settings
        return (
            self.stored is not None
            and isinstance(settings.get("target_modules"), list)
            and settings.get("init_lora_weights", True) in (True, False, "gaussian")
            and all(re.search(r"\.lora_[AB]\.weight$", name) for name in self.adapter_weights)
        )

    def load(
        self,
        dtype: torch.dtype,
        *,
        merge: bool = True,
        add: NewAdapter | None = None,
        shard_by: DeepSpeedStrategy | None = None,
    ) -> LanguageModel:
        """With `merge`, a LoRA that came with the model is folded into it where that loses nothing.

        If the strategy `shard_by` shards models, the weights go from their files to the shards one at a time.
        """
        sharder = shard_by if shard_by and shard_by.shards and not self.is_quantised else None
        merges = bool(self.adapter_settings) and merge and not (self.prefix_length or self.is_quantised)
        with self.reading():
            is_mapped = sharder is not None and not merges and type(self.stored) is StoredModel
            network = self._network(dtype, mapped=is_mapped)
            adapter = self._adapter(network) if self.adapter_settings else None
            check_vocabulary(self.name, self.chat.tokenizer, network)
            identity = Fingerprint(network, adapter.prefixes if adapter else None)
            if not is_mapped:
                identity.complete()
            if adapter and merges and adapter.can_merge:
                adapter.merge()
                network.requires_grad_(True)
                adapter = None
            if add is not None:
                adapter = Adapter.new(network, add)
            freeze_other_towers(network)
            ORIGINS[network] = self
            model = (Seq2SeqModel if self.config.is_encoder_decoder else LanguageModel)(network, self.chat, "", adapter)
            if self.chat.images and self._settings.images:
                model.vision_tower = VisionTower(network, self.chat.images, self._settings.images.cache)
            if sharder:
                sharder.shard(model, identity.add)
            model.fingerprint = identity.complete()
            return checked(model)

    def load_frozen(self, strategy: DeepSpeedStrategy) -> LanguageModel:
        """To be run, and not trained. Merging an adapter would take the whole model."""
        return self.load(strategy.dtype, merge=not strategy.shards, shard_by=strategy)

    def outline(self) -> Any:
        """The network that `load` would build, perhaps without its values."""
        assert self.stored is not None
        return self.stored.outline(whole=self.chat.images is not None)

    @cached_property
    def digests(self) -> list[list[tuple[str, str]]]:
        """The files that decide the model's behaviour, and then an adapter's base's, each with its hash."""
        with self.reading():
            return [file_digests(name) for name in dict.fromkeys([self.name, self.base])]

    def content_hash(self) -> str:
        """A hash of them all, wherever they lie."""
        return hashlib.sha256(json.dumps(self.digests).encode()).hexdigest()

    def _image_processing(self, processor: Callable[[], Any]) -> ImageProcessing | None:
        if self._settings.images is None:
            return None
        if not self.can_see:
            raise InputError(f"The rows have images, and {self.name} is not a vision-language model.")
        return image_processing(processor(), self.config, self._settings.images)

    def _network(self, dtype: torch.dtype, *, mapped: bool = False) -> Any:
        quantising = {}
        if self._settings.load_in_4bit:
            nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
            quantising = {"quantization_config": nf4, "device_map": {"": loading_device()}}
        assert self.stored is not None
        whole = self.chat.images is not None or names_text_tower(self.adapter_weights)
        if mapped:
            return self.stored.load_mapped(dtype, whole=whole, flash_attn=self._settings.flash_attn)
        return self.stored.load(dtype, whole=whole, flash_attn=self._settings.flash_attn, **quantising)

    def _adapter(self, network: Any) -> Adapter:
        resized = fit_embeddings(network, self.adapter_weights, embeddings_needed(self.chat.tokenizer))
        adapter = Adapter.of(network, adapters.read_adapter_config(self.name), self.adapter_weights, self.name)
        if resized:
            adapter.keep_embeddings()
        return adapter

    def _base_of_adapter(self) -> str:
        if any(optional_file(self.name, file) for file in WEIGHT_FILES):
            raise InputError(f"{self.name} holds both a model and an adapter. Put each in a folder of its own.")
        named = self._settings.base_model or self.adapter_settings.get("base_model_name_or_path")
        revision = None if self._settings.base_model else self.adapter_settings.get("revision")
        if named and revision and not Path(str(named)).expanduser().exists():
            named = f"{named}@{revision}"
        try:
            look_up_afresh(str(named))
            base = _checked_name(str(named)) if named else None
        except InputError as error:
            raise InputError(f"{self.name} is an adapter. {error} Name its base with --base_model.") from error
        if base is None or (not find_gguf(base) and optional_file(base, adapters.CONFIG_FILE)):
            raise InputError(f"The adapter {self.name} names no whole model as its base. Name one with --base_model.")
        return base

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Any library's error within it becomes a refusal of this model."""
        try:
            yield
        except (InputError, StrategyError):
            raise
        except Exception as error:  # The Hub, safetensors and pickle each have errors of their own.
            if is_out_of_memory(error):
                raise
            if "trust_remote_code" in str(error):
                fix = "It needs custom code of its own. Only if you have read that code, add --trust_remote_code."
                raise InputError(f"Cannot load the model {self.name}. {fix}") from error
            source = "" if self._is_local else ", which is not a folder here, from the Hub"
            raise InputError(f"Cannot load the model {self.name}{source}: {first_line(error)}") from error


def load_model(name: str, dtype: torch.dtype) -> LanguageModel:
    return ModelSource(name).load(dtype)


def check_can_load(settings: LoadSettings, device: torch.device, dtype: torch.dtype) -> None:
    if settings.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
        raise InputError('--load_in_4bit needs bitsandbytes. Install it with `pip install "trigger-tools[4bit]"`.')
    if settings.flash_attn:
        needs = {
            "a CUDA device": device.type == "cuda",
            "--bf16 or --fp16": dtype != torch.float32,
            "the flash-attn package": importlib.util.find_spec("flash_attn") is not None,
        }
        if lacking := [need for need, is_met in needs.items() if not is_met]:
            raise InputError(f"--flash_attn needs {' and '.join(lacking)}. Leave it out to use PyTorch's attention.")


def _checked_name(name: str) -> str:
    return str(Path(name).expanduser()) if find_gguf(name) else checked_name(name)


class ModelInMemory(ModelSource):
    """A copy can be sharded and given our attention, while the user's model goes on working as it did."""

    def __init__(self, model: Any, tokenizer: Any, settings: LoadSettings) -> None:
        """A vision-language model comes with its processor in place of a tokenizer."""
        self.processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        tokenizer = tokenizer.tokenizer if self.processor else tokenizer
        if not hasattr(model, "config") or not hasattr(tokenizer, "eos_token_id"):
            raise InputError("Give a Transformers model, then its tokenizer, and then the rows.")
        if settings.load_in_4bit or settings.flash_attn:
            raise InputError("load_in_4bit and flash_attn act while a model loads. Give its name or folder instead.")
        self._model, self._tokenizer = model, tokenizer
        self.name = self.base = IN_MEMORY
        self._is_local, self._settings = True, settings
        has_adapter = hasattr(model, "active_peft_config")
        self.adapter_settings = checked_settings(model.active_peft_config.to_dict()) if has_adapter else {}
        if self.adapter_settings.get("num_virtual_tokens"):
            raise InputError("A prefix adapter is read from disk. Save it, and give its folder.")
        self.config, self.prefix_length = model.config, 0
        self.generation_settings = model.generation_config.to_diff_dict()
        own = copy.deepcopy(tokenizer)
        own.chat_template = own.chat_template or getattr(self.processor, "chat_template", None)
        images = self._image_processing(self._own_processor)
        self.chat = chat_format(own, self.config, self.generation_settings, None, images)
        self.context_length = context_length(self.config, 0)

    @property
    def layout(self) -> Tensors:
        # An adapter is kept in fp32, whatever the dtype of its base.
        return {name: weight for name, weight in self._model.state_dict().items() if "lora_" not in name}

    def outline(self) -> Any:
        return self._model

    def update(self, trained: LanguageModel, strategy: DeepSpeedStrategy) -> None:
        """A model that came with a LoRA takes the trained one. Any other takes the weights, with a new LoRA merged."""
        import peft

        self._tokenizer.chat_template = self.chat.tokenizer.chat_template
        with strategy.gathered(trained.parameters()):
            if trained.adapter is not None and self.adapter_settings:
                peft.set_peft_model_state_dict(self._model, trained.adapter.weights(), self._model.active_adapter)
                return
            if trained.adapter is not None:
                trained.adapter.merge()
                if (
                    getattr(self.config, "tie_word_embeddings", False)
                    and not trained.network.config.tie_word_embeddings
                ):
                    head = self._model.get_output_embeddings()
                    head.weight, self.config.tie_word_embeddings = copy.deepcopy(head.weight), False
            self._model.load_state_dict(in_stored_dtypes(trained.network.state_dict(), self.layout))

    def _own_processor(self) -> Any:
        if self.processor is None:
            raise InputError("The rows have images, so give the model's processor in place of its tokenizer.")
        return copy.deepcopy(self.processor)

    def _network(self, dtype: torch.dtype, *, mapped: bool = False) -> Any:
        check_finite(self.name, self._model.state_dict().items())
        network = copy.deepcopy(self._model)
        return (network.unload() if self.adapter_settings else network).to(dtype).requires_grad_(True)

    def _adapter(self, network: Any) -> Adapter:
        import peft

        name = self._model.active_adapter
        weights = peft.get_peft_model_state_dict(self._model, adapter_name=name, save_embedding_layers=False)
        return Adapter.of(network, copy.deepcopy(self._model.active_peft_config), weights, self.name)
