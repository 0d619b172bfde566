"""A whole model in a folder or on the Hub.

It loads only if its config and its weights describe the same network. A config that asks for more than the weights
hold is refused before the memory or the time is spent.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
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
from trigger_tools.models.hub import located, without_kernels
from trigger_tools.models.language_model import text_config
from trigger_tools.models.loading.tokenizer import read_tokenizer
from trigger_tools.models.loading.weights import CONSTANTS, StoredWeights, Tensors, check_finite
from trigger_tools.models.vision import towers

# The deepest published models have some 130 layers.
MAX_LAYERS = 2000
# For a model whose files are not at hand yet.
MAX_TENSORS = 5000
# Reading a config makes a list of this many entries.
_COUNTS = re.compile(r"(^|_)(layers?|blocks|depth|labels)$")
# A network has fewer modules than weights, or a few times more where experts share their tensors.
MODULES_PER_TENSOR, SPARE_MODULES = 20, 2000
# Where less than half of the values and these are missing, loading is safe and finds the weight's name.
SPARE_VALUES = 10**7
# Tables that a network computes for itself, such as a causal mask. GPT-Neo 2.7B has 1.3e8 such values.
MAX_BUFFER_VALUES = 10**9
# A quantised value takes one bit at the least.
VALUES_PER_BYTE = 8


class StoredModel:
    """`location` and `reading` are what Transformers' `from_pretrained` takes to read any part of it."""

    def __init__(self, name: str, trust_remote_code: bool, location: str | None = None, **reading: Any) -> None:
        self.name, (self.location, pinned) = name, located(location or name)
        reading |= pinned
        self._trust = {"trust_remote_code": trust_remote_code}
        self.reading = reading | self._trust
        check_counts(name, PreTrainedConfig.get_config_dict(self.location, **reading)[0])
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
            check_size(self.name, skeleton, self.layout, is_quantised=self.is_quantised)
            return skeleton
        with torch.device("meta"):
            return self._from_config(MAX_TENSORS, whole=whole)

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
            check_size(self.name, self.skeleton(whole=whole), self.layout, is_quantised=self.is_quantised)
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
            raise misfit(self.name, *misfits[0])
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
        with bounded_by(self.name, tensors), torch.random.fork_rng(devices=[]):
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


def check_counts(model: str, settings: dict[str, Any]) -> None:
    """`settings` is a config as its file has it."""
    for name, value in settings.items():
        if isinstance(value, dict):
            check_counts(model, value)
        elif _COUNTS.search(str(name)) and isinstance(value, int | float) and value > MAX_LAYERS:
            raise InputError(f"The config of {model} sets {name} to {value:,}, and the limit is {MAX_LAYERS:,}.")


@contextmanager
def bounded_by(model: str, tensors: int) -> Iterator[None]:
    """Stop building a network that has far more parts than its checkpoint could fill."""
    built, most = count(), MODULES_PER_TENSOR * tensors + SPARE_MODULES

    def count_module(*_: object) -> None:
        if next(built) > most:
            raise InputError(f"The config of {model} asks for far more layers than its {tensors} weights can fill.")

    with register_module_module_registration_hook(count_module):
        yield


def check_size(model: str, skeleton: nn.Module, layout: Tensors, *, is_quantised: bool) -> None:
    """`skeleton` is the network that the config describes, on the meta device."""
    for name, wanted in () if is_quantised else skeleton.state_dict().items():
        # Transformers transposes some weights as it loads them, so only their size tells.
        if name in layout and layout[name].numel() != wanted.numel():
            raise misfit(model, name, layout[name].shape, wanted.shape)
    values = sum(parameter.numel() for parameter in skeleton.parameters())
    stored = sum(tensor.nbytes * VALUES_PER_BYTE if is_quantised else tensor.numel() for tensor in layout.values())
    if values > 2 * stored + SPARE_VALUES:
        raise InputError(
            f"The config of {model} does not fit its weights: it asks for {values:,} values, far more than they hold."
        )
    if (tables := sum(buffer.numel() for buffer in skeleton.buffers())) > MAX_BUFFER_VALUES:
        raise InputError(
            f"The config of {model} asks for tables of {tables:,} values, and the limit is {MAX_BUFFER_VALUES:,}."
        )


def misfit(model: str, name: str, stored: Any, wanted: Any) -> InputError:
    return InputError(
        f"The config of {model} does not fit its weights: {name} has the shape {list(stored)}, "
        f"where the config asks for {list(wanted)}."
    )
