"""A whole model in a folder or on the Hub. It loads only if its config and its weights describe the same network."""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
)

from trigger_tools.errors import InputError
from trigger_tools.models import limits, towers
from trigger_tools.models.hub_code import without_kernels
from trigger_tools.models.language_model import text_config
from trigger_tools.models.revisions import located
from trigger_tools.models.stored_weights import CONSTANTS, StoredWeights, Tensors, check_finite
from trigger_tools.models.vocabulary import read_tokenizer


class StoredModel:
    """`location` and `reading` are what Transformers' `from_pretrained` takes to read any part of it."""

    def __init__(self, name: str, trust_remote_code: bool, location: str | None = None, **reading: Any) -> None:
        self.name, (self.location, pinned) = name, located(location or name)
        reading |= pinned
        self._trust = {"trust_remote_code": trust_remote_code}
        self.reading = reading | self._trust
        limits.check_counts(name, PreTrainedConfig.get_config_dict(self.location, **reading)[0])
        self.config = AutoConfig.from_pretrained(self.location, **self.reading)
        self.is_quantised = is_quantised(self.config)
        for part in (self.config, text_config(self.config)):
            without_kernels(name, getattr(part, "quantization_config", None))
        self._checked: set[Any] = set()

    def tokenizer(self) -> Any:
        return read_tokenizer(self.name, self.location, **self.reading)

    @cached_property
    def weights(self) -> StoredWeights:
        return StoredWeights(self.name, getattr(self.config, "transformers_weights", None))

    @property
    def layout(self) -> Tensors:
        return self.weights.layout

    @cached_property
    def other_towers(self) -> set[str]:
        """The parts of the checkpoint that Transformers leaves out when it loads the model for text."""
        if self._loader(whole=True) is self._loader(whole=False):
            return set()
        whole, text = (set(map(towers.part_of, self.skeleton(whole=one).state_dict())) for one in (True, False))
        return (whole - text).intersection(map(towers.part_of, self.layout))

    def skeleton(self, *, whole: bool) -> Any:
        """The network without values, which takes no memory."""
        with torch.device("meta"):
            return self._from_config(len(self.layout), whole=whole)

    def outline(self, *, whole: bool) -> Any:
        """A skeleton for which no weights are downloaded. Those that are at hand must fit it."""
        if Path(self.location).is_dir():
            skeleton = self.skeleton(whole=whole)
            limits.check_size(self.name, skeleton, self.layout, is_quantised=self.is_quantised)
            return skeleton
        with torch.device("meta"):
            return self._from_config(limits.MOST_TENSORS, whole=whole)

    def load_mapped(self, dtype: torch.dtype, *, whole: bool, flash_attn: bool) -> Any:
        """Its weights stay in their files' dtype where they can, and so take no memory until they are read."""
        stored = {
            one.dtype for name, one in self.layout.items() if one.is_floating_point() and not CONSTANTS.search(name)
        }
        network = self.load(next(iter(stored)) if len(stored) == 1 else dtype, whole=whole, flash_attn=flash_attn)
        if network.dtype != dtype:  # Some tables, such as Gemma's scale, were computed in that dtype too.
            with init_empty_weights(include_buffers=False):
                fresh = self._from_config(len(self.layout), whole=whole, dtype=dtype)
            kept = network.state_dict()
            for name, buffer in network.named_buffers():
                floating = buffer.to(dtype) if buffer.is_floating_point() else buffer
                buffer.data = floating if name in kept else fresh.get_buffer(name)
        return network

    def load(self, dtype: torch.dtype, *, whole: bool = False, flash_attn: bool = False, **quantising: Any) -> Any:
        """With `whole`, it has its other towers as well."""
        loader = self._loader(whole=whole)
        if loader not in self._checked:
            limits.check_size(self.name, self.skeleton(whole=whole), self.layout, is_quantised=self.is_quantised)
            self._check_values()
            self._checked.add(loader)
        network, loading = loader.from_pretrained(
            self.location,
            config=self.config if self.is_quantised else None,
            dtype=dtype,
            use_kernels=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            attn_implementation="flash_attention_2" if flash_attn else _attention(self.config),
            generation_config=GenerationConfig(),  # Its own is never used, so not even a broken one matters.
            **quantising,
            **self.reading,
        )
        if misfits := sorted(loading["mismatched_keys"]):
            raise limits.misfit(self.name, *misfits[0])
        if missing := sorted(loading["missing_keys"]):
            raise InputError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random."
            )
        self._refuse_unused(
            name
            for name in loading["unexpected_keys"]
            if not CONSTANTS.search(name) and towers.part_of(name) not in self.other_towers
        )
        return network

    def draft_weights(self, network: Any) -> dict[str, torch.Tensor]:
        """Layers that predict several tokens ahead. Transformers leaves them out, and servers may need them."""
        return dict(self.weights.read(self._drafts(network)))

    def beside_text(self) -> list[str]:
        """The stored weights that no text runs through: those of other towers, and draft layers."""
        whole = self.skeleton(whole=True)
        parts = set(map(towers.part_of, towers.other_weights(whole)))
        drafts = {*self._drafts(whole), *self._drafts(self.skeleton(whole=False))}
        return [name for name in self.layout if name in drafts or towers.part_of(name) in parts]

    def _drafts(self, network: Any) -> list[str]:
        left_out = network._keys_to_ignore_on_load_unexpected or ()
        drafts = [pattern for pattern in left_out if re.search(r"mtp|layers\W+\d", pattern)]
        return [name for name in self.layout if any(re.search(one, name) for one in drafts)]

    def _from_config(self, tensors: int, *, whole: bool, **settings: Any) -> Any:
        with limits.bounded_by(self.name, tensors), torch.random.fork_rng(devices=[]):
            config = copy.deepcopy(self.config)
            return self._loader(whole=whole).from_config(config, attn_implementation=None, **self._trust, **settings)

    def _check_values(self) -> None:
        check_finite(self.name, self.weights.read(self.layout))

    def _refuse_unused(self, names: Iterable[str]) -> None:
        if unused := sorted(names):
            raise InputError(
                f"The config of {self.name} leaves {len(unused)} of its weights unused, such as {unused[0]}, "
                "so a part of the model would go unexamined."
            )

    def _loader(self, *, whole: bool) -> Any:
        if self.config.is_encoder_decoder and self.config.model_type != towers.BLIP2:
            return AutoModelForSeq2SeqLM
        kind = type(self.config)
        sees = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and text_config(self.config) is not self.config
        return (
            AutoModelForImageTextToText
            if sees and (whole or kind not in MODEL_FOR_CAUSAL_LM_MAPPING)
            else AutoModelForCausalLM
        )


def is_quantised(config: Any) -> bool:
    return any(getattr(one, "quantization_config", None) for one in (config, text_config(config)))


def _attention(config: Any) -> str | None:
    """SDPA cannot soft-cap. None is the library's choice, and overrides a Hub kernel named in the config."""
    return "eager" if getattr(text_config(config), "attn_logit_softcapping", None) else None
