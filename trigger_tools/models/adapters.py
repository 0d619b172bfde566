"""LoRA and prefix adapters, through PEFT. The network is changed in place and goes on being called directly."""

import copy
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from strategies.rounding import round_unbiased
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.hub import located, split_revision
from trigger_tools.models.vision.towers import Part, parts_of

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# In the order in which PEFT looks for them.
WEIGHTS_FILES = (WEIGHTS_FILE, "adapter_model.bin")
# Under these values of init_lora_weights, PEFT takes the adapter's start out of the base whenever it loads.
BASE_CHANGING_STARTS = ("pissa", "olora", "loftq", "corda")
TRAINED, REFERENCE = "default", "entered"
KINDS = ("LORA", "PREFIX_TUNING")
# The first makes PEFT import a module that the file names. The others act only inside PEFT's own forward call.
REFUSED_SETTINGS = ("megatron_config", "alora_invocation_tokens", "arrow_config", "layer_replication")
# PEFT starts a prefix at unit variance, which drowns the prompt.
PREFIX_START_SCALE = 0.02
_ALREADY_MERGED = "All adapters are already merged|Already following adapters"
# With the embeddings, PEFT saves some weights a second time, under names that it does not read back.
_SECOND_COPY = re.compile(r"\.(modules_to_save\.(weight|bias)|token_adapter\.trainable_tokens_delta)$")

# The parts that PEFT adds to the name of a weight that it wraps.
_WRAPPING = re.compile(r"^base_model\.(model\.)?|base_layer\.|original_module\.|modules_to_save\.|token_adapter\.")


@dataclass(frozen=True)
class NewAdapter:
    """A LoRA if it has a rank, else a prefix. `parts` are those of a vision-language model that get it."""

    lora_rank: int | None = None
    lora_alpha: float | None = None
    target_modules: tuple[str, ...] = ()
    prefix_tokens: int | None = None
    seed: int = 0
    parts: tuple[Part, ...] = ()


def read_adapter_settings(path: str) -> dict[str, Any]:
    return checked_settings(json.loads(Path(path).read_bytes()))


def read_adapter_config(name: str) -> Any:
    location, pinned = located(name)
    return _peft().PeftConfig.from_pretrained(location, **pinned)


def read_adapter_weights(name: str) -> dict[str, torch.Tensor]:
    location, pinned = located(name)
    return _peft().load_peft_weights(location, device="cpu", **pinned)


def checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """An adapter's config, once it is known to be of a kind that is applied in full and runs no code."""
    if settings.get("peft_type") not in KINDS:
        raise InputError(f"The adapter is of type {settings.get('peft_type')}. Only LoRA and prefix tuning load.")
    if refused := [name for name in REFUSED_SETTINGS if settings.get(name)]:
        raise InputError(f"The adapter's config sets {refused[0]}, which is not supported.")
    return settings


class Adapter:
    """The adapter in training, and on request a frozen copy of it as it entered. One of them is active at a time."""

    def __init__(self, network: Any, config: Any, *, is_new: bool) -> None:
        config.inference_mode = False
        config.task_type = "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM"
        self._peft = _peft().get_peft_model(network, config).eval()
        self._network = network
        self._is_new = is_new
        # The base's own weights that came replaced with the adapter, and so must leave with it.
        self._replaced: set[str] = set()
        self._active = TRAINED
        self.prefixes: nn.Module | None = getattr(self._peft, "prompt_encoder", None)
        self.prefix_length: int = getattr(config, "num_virtual_tokens", 0)
        # Some configs train the base's biases too, which the frozen copy shares.
        for name, parameter in self._peft.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and TRAINED in name.split("."))

    @classmethod
    def new(cls, network: Any, wanted: NewAdapter) -> "Adapter":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(wanted.seed)
            try:
                adapter = cls(network, _new_config(network, wanted), is_new=True)
            except ValueError as error:
                raise InputError(f"Cannot add the adapter: {first_line(error)} Check --target_modules.") from error
        for parameter in adapter.prefixes.parameters() if adapter.prefixes else ():
            parameter.data.mul_(PREFIX_START_SCALE)
        return adapter

    @classmethod
    def of(cls, network: Any, config: Any, weights: Mapping[str, torch.Tensor], name: str) -> "Adapter":
        _check_size(config, weights, name)
        adapter = cls(network, config, is_new=False)
        frozen = {key for key, weight in adapter._peft.state_dict(keep_vars=True).items() if not weight.requires_grad}
        adapter._replaced = frozen.intersection(weights)
        if config.is_prompt_learning:
            adapter._set_prefix(weights["prompt_embeddings"])
            rest = {key: weight for key, weight in weights.items() if key != "prompt_embeddings"}
            if unused := adapter._peft.load_state_dict(rest, strict=False).unexpected_keys:
                raise InputError(f"The adapter {name} does not fit its base, which has no place for {unused[0]}.")
            return adapter
        adapter._set_lora(TRAINED, weights, name)
        adapter._untie()
        return adapter

    def add_reference(self, config: Any, weights: Mapping[str, torch.Tensor], name: str) -> str:
        """Put another LoRA, frozen, on the same base. Return the name to `activate` for it."""
        _check_size(config, weights, name)
        trainable = self._trainable()
        config.init_lora_weights = True  # Others, such as PiSSA's, would change the base a second time.
        self._peft.add_adapter(REFERENCE, config)
        self._set_lora(REFERENCE, weights, name)
        self._peft.eval()
        self._train_only(trainable)
        return REFERENCE

    @property
    def own_weights(self) -> list[nn.Parameter]:
        """Those that `weights` reads."""
        named = self._peft.named_parameters(remove_duplicate=False)
        own = (one for name, one in named if TRAINED in name.split(".") or name in self._replaced)
        return list({id(weight): weight for weight in own}.values())

    @property
    def can_merge(self) -> bool:
        """PEFT runs some LoRAs for which their layers have no place: a bias where there is none, or groups."""
        return not any(
            (layer.lora_bias.get(TRAINED) and getattr(layer.get_base_layer(), "bias", None) is None)
            or getattr(layer.get_base_layer(), "groups", 1) > 1
            for layer in self._lora_layers()
        )

    def check_can_merge(self) -> None:
        if not self.can_merge:
            raise InputError(
                "PEFT cannot merge this LoRA: it has a lora_bias on layers without a bias, or adapts a grouped "
                "convolution. Keep it an adapter, without --export merged or --lora_rank 0."
            )

    def keep_embeddings(self) -> None:
        """Save the base's embeddings and head with the adapter, since they are no longer those in its files."""
        own = set(map(id, embedding_weights(self._network)))
        state = self._peft.state_dict(keep_vars=True)
        self._replaced |= {key for key, weight in state.items() if id(weight) in own and not weight.requires_grad}

    def keep_reference_copy(self) -> str | None:
        """The name to `activate` for the model as it is now. None, for a new prefix, stands for no adapter."""
        if self.prefixes is not None and self._is_new:
            return None
        config = copy.deepcopy(self._peft.peft_config[TRAINED])
        if not config.is_prompt_learning:
            return self.add_reference(config, self.weights(), "in training")
        trainable = self._trainable()
        self._peft.add_adapter(REFERENCE, config)
        self._peft.prompt_encoder[REFERENCE].load_state_dict(self._peft.prompt_encoder[TRAINED].state_dict())
        self._peft.eval()
        self._train_only(trainable)
        return REFERENCE

    def activate(self, name: str) -> None:
        """It stays active after the call, so that a backward pass which recomputes activations finds it too."""
        if name != self._active:
            trainable = self._trainable()
            self._peft.set_adapter(name)
            self._train_only(trainable)
            self._active = name

    def plain_call(self, **arguments: Any) -> Any:
        """The network's output through PEFT's own forward call."""
        return self._peft(**arguments)

    def fill(self, cache: Any, rows: int) -> None:
        """Put the active prefix into a cache that is still empty. It is computed either way, as ZeRO-3 expects."""
        own, prefix = (getattr(one, "self_attention_cache", one) for one in (cache, self._peft.get_prompt(rows)))
        for index, layer in enumerate(prefix.layers if own.get_seq_length() == 0 else ()):
            own.update(layer.keys, layer.values, index)

    def weights(self) -> dict[str, torch.Tensor]:
        self.activate(TRAINED)
        # The default would ask the Hub about the base.
        state = _peft().get_peft_model_state_dict(self._peft, save_embedding_layers=False)
        state |= {key: weight for key, weight in self._peft.state_dict().items() if key in self._replaced}
        return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in state.items()}

    def save(self, folder: Path, weights: dict[str, torch.Tensor], base: str) -> None:
        config = copy.deepcopy(self._peft.peft_config[TRAINED])
        config.base_model_name_or_path, config.revision = split_revision(base)
        config.inference_mode = True
        config.save_pretrained(folder)
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})

    def merge(self) -> None:
        """Fold a LoRA into the network's own weights. This object is of no use afterwards."""
        self.check_can_merge()
        self.activate(TRAINED)
        with untied_for_merging(self._network), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ALREADY_MERGED)
            for layer in self._network.modules():
                if _is_in_half_precision(layer):
                    _merge_in_fp32(layer)
            self._peft.merge_and_unload()

    def merge_by_layer(self, gathered: Callable[[Iterable[nn.Parameter]], AbstractContextManager[None]]) -> bool:
        """As `merge`, with one layer's weights `gathered` at a time. Return False, if more would have to be."""
        ends = set(map(id, embedding_weights(self._network)))
        if not (self.can_merge and ends.isdisjoint(map(id, self.own_weights))):
            return False
        self.activate(TRAINED)
        for layer in self._lora_layers():
            with gathered(layer.parameters()):
                _merge_in_fp32(layer) if _is_in_half_precision(layer) else layer.merge()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ALREADY_MERGED)
            self._peft.merge_and_unload()
        return True

    def _set_lora(self, own_name: str, weights: Mapping[str, torch.Tensor], name: str) -> None:
        result = _peft().set_peft_model_state_dict(self._peft, dict(weights), own_name)
        misfits = [key for key in result.missing_keys if "lora_" in key and own_name in key.split(".")]
        misfits += [key for key in result.unexpected_keys if not _SECOND_COPY.search(key)]
        if misfits:
            raise InputError(f"The adapter {name} does not fit its base: {len(misfits)} weights, such as {misfits[0]}.")

    def _untie(self) -> None:
        """PEFT ties two LoRAs by letting them share memory, which an optimiser's flat buffers would undo unseen."""
        config = self._peft.peft_config[TRAINED]
        if tied := getattr(config, "target_modules_to_tie", None):
            for parameter in self._peft.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            targets = config.target_modules
            config.target_modules = "|".join([targets, *tied]) if isinstance(targets, str) else {*targets, *tied}
            config.ensure_weight_tying, config.target_modules_to_tie = False, None

    def _set_prefix(self, values: torch.Tensor) -> None:
        """A saved prefix has been through its projection, if it had one, so it goes on as a plain table."""
        self._peft.peft_config[TRAINED].prefix_projection = False
        encoder = _peft().PrefixEncoder(self._peft.peft_config[TRAINED])
        encoder.embedding.load_state_dict({"weight": values})
        self._peft.prompt_encoder[TRAINED] = encoder.to(self._network.device)  # Quantised weights load onto a GPU.

    def _lora_layers(self) -> list[Any]:
        return [layer for layer in self._network.modules() if isinstance(layer, _peft().tuners.lora.LoraLayer)]

    def _trainable(self) -> set[int]:
        return {id(parameter) for parameter in self._peft.parameters() if parameter.requires_grad}

    def _train_only(self, trainable: set[int]) -> None:
        for parameter in self._peft.parameters():
            parameter.requires_grad_(id(parameter) in trainable)


def _check_size(config: Any, weights: Mapping[str, torch.Tensor], name: str) -> None:
    sizes = [getattr(config, "r", 0), getattr(config, "num_virtual_tokens", 0)]
    asked = max([*sizes, *(getattr(config, "rank_pattern", None) or {}).values()])
    if asked > max((size for weight in weights.values() for size in weight.shape), default=0):
        raise InputError(f"The adapter {name} does not fit its config, whose size of {asked:,} no weight has.")


def _is_in_half_precision(layer: Any) -> bool:
    return isinstance(layer, _peft().tuners.lora.Linear) and layer.get_base_layer().weight.itemsize == 2


def _merge_in_fp32(layer: Any) -> None:
    """Added to weights in half precision, most of a repair would be rounded away."""
    weight = layer.get_base_layer().weight
    dtype, weight.data = weight.dtype, weight.data.float()
    layer.merge()
    weight.data = round_unbiased(weight, dtype)


def freeze_modules(network: nn.Module, patterns: tuple[str, ...]) -> None:
    """A pattern is a run of a weight's dotted name, such as `encoder` or `layers.0.mlp`, and may hold wildcards."""
    named = list(network.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = [parameter for name, parameter in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matched:
            raise InputError(f"--freeze_modules {pattern} matches nothing. Weights have names like {named[-2][0]}.")
        for parameter in matched:
            parameter.requires_grad_(False)


def _linear_layers(network: Any, parts: tuple[Part, ...], endings: list[str]) -> list[str]:
    part_of, head = parts_of(network), network.get_output_embeddings()
    layers = [name for name, one in network.named_modules() if isinstance(one, nn.Linear) and one is not head]
    named = [name for name in layers if not endings or any(f".{name}".endswith(f".{end}") for end in endings)]
    if empty := [part for part in parts if not any(part_of.get(f"{name}.weight") == part for name in named)]:
        raise InputError(
            f"--{empty[0]} adapter finds no linear layer in that part. Check --target_modules, or train it."
        )
    return [name for name in named if part_of.get(f"{name}.weight") in parts]


def _new_config(network: Any, wanted: NewAdapter) -> Any:
    model = network.config
    if wanted.lora_rank:
        endings = [name for name in wanted.target_modules if name != "all-linear"]
        targets = _linear_layers(network, wanted.parts, endings) if wanted.parts else endings or "all-linear"
        alpha = wanted.lora_alpha or 2 * wanted.lora_rank
        return _peft().LoraConfig(r=wanted.lora_rank, lora_alpha=alpha, target_modules=targets)
    sizes = {}
    if model.is_encoder_decoder:  # PEFT would take the encoder's, and T5's heads need not fill its width.
        heads = getattr(model, "decoder_attention_heads", None) or model.num_attention_heads
        width = heads * model.d_kv if hasattr(model, "d_kv") else model.hidden_size
        layers = getattr(model, "num_decoder_layers", None) or getattr(model, "decoder_layers", None)
        sizes = {"num_attention_heads": heads, "token_dim": width, "num_layers": layers}
    return _peft().PrefixTuningConfig(num_virtual_tokens=wanted.prefix_tokens, **sizes)


def _peft() -> Any:
    import peft  # Seconds to import, and most runs do without it.

    return peft


def embedding_weights(network: Any) -> list[nn.Parameter]:
    modules = filter(None, (network.get_input_embeddings(), network.get_output_embeddings()))
    return [parameter for module in modules for parameter in module.parameters()]


def fit_embeddings(network: Any, weights: Mapping[str, torch.Tensor], needed: int) -> bool:
    """Give the base the vocabulary that the adapter was trained with, and say whether that changed it.

    `needed` is the number of embeddings that the adapter's tokenizer needs.
    """
    own = set(map(id, embedding_weights(network)))
    names = {name for name, weight in network.named_parameters(remove_duplicate=False) if id(weight) in own}
    saved = [len(weight) for key, weight in weights.items() if _WRAPPING.sub("", key) in names]
    rows = len(network.get_input_embeddings().weight)
    wanted = saved[0] if saved else max(rows, needed)
    if wanted == rows:
        return False
    if not saved:
        logger.warning(
            "The adapter's tokenizer has %d new tokens. As in PEFT, they start at the mean embedding.", wanted - rows
        )
    resize_embeddings(network, rows, wanted)
    return True


def resize_embeddings(network: Any, rows: int, wanted: int) -> None:
    """New tokens start at the mean of the present `rows`, without the trace of noise that Transformers would add."""
    with torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(wanted, mean_resizing=False)
    for weight in embedding_weights(network):
        weight.data[rows:] = weight.data[:rows].mean(0)


@contextmanager
def untied_for_merging(network: Any) -> Iterator[None]:
    """A LoRA on one of two tied modules must not be merged into the other. Those that end up equal stay tied."""
    config, tied = network.config, getattr(network.config, "tie_word_embeddings", False)
    holders = [module for module in network.modules() if "weight" in dict(module.named_parameters(recurse=False))]
    uses = Counter(id(module.weight) for module in holders)
    for wrapper in network.modules():
        layer = wrapper.get_base_layer() if hasattr(wrapper, "base_layer") else None
        if layer is not None and uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    config.tie_word_embeddings = False  # PEFT would warn of what was just put right.
    yield
    config.tie_word_embeddings = tied
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
    # An encoder-decoder may scale its logits by this setting, and Transformers loads unequal weights untied anyway.
    if tied and not config.is_encoder_decoder:
        if torch.equal(embeddings.weight, head.weight):
            head.weight = embeddings.weight
        else:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
