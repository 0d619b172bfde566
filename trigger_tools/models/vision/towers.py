"""Models that also see or hear. Without images, only their text tower is run and trained."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from trigger_tools.errors import InputError

# How a whole model's names for its text tower differ from those of the text tower loaded alone.
_TEXT_TOWER = re.compile(r"\b(language|text)_model\.")
# What lies between the image encoder and the language model. Qwen keeps it inside the encoder.
_PROJECTOR = re.compile(
    r"\b(connector|multi_modal_projector|qformer|query_tokens|language_projection|image_newline)\b|merger"
)
# Its own forward call needs an image, so its language model is called in its stead.
BLIP2 = "blip-2"

Part = Literal["image_encoder", "bridge", "language_model"]


def text_network(network: Any) -> Any:
    """What takes tokens and gives logits."""
    return network.language_model if network.config.model_type == BLIP2 else network


def parts_of(network: Any) -> dict[str, Part]:
    """The part of a vision-language model that each weight belongs to, by its name."""
    seeing = set(map(id, network.get_encoder(modality="image").parameters()))
    return {
        name: "bridge" if _PROJECTOR.search(name) else "image_encoder" if id(weight) in seeing else "language_model"
        for name, weight in network.named_parameters()
    }


def text_tower(network: Any) -> nn.Module:
    network = text_network(network)
    config = network.config
    return network if config.is_encoder_decoder or config.get_text_config() is config else network.get_decoder()


def other_weights(network: Any) -> dict[str, nn.Parameter]:
    """Those that no text runs through."""
    used = filter(None, (text_tower(network), network.get_input_embeddings(), network.get_output_embeddings()))
    kept = {id(parameter) for module in used for parameter in module.parameters()}
    return {name: parameter for name, parameter in network.named_parameters() if id(parameter) not in kept}


def names_other_tower(network: Any, names: Iterable[str]) -> list[str]:
    """Those of an adapter's weights that lie outside the text tower."""
    parts = set(map(part_of, other_weights(network)))
    return [name for name in names if part_of(name.removeprefix("base_model.model.")) in parts]


def freeze_other_towers(network: Any) -> None:
    """No gradient reaches them, but weight decay would."""
    for parameter in other_weights(network).values():
        parameter.requires_grad_(False)


def names_text_tower(names: Iterable[str]) -> bool:
    """Whether these weights were named after a whole model, and not after its text tower alone."""
    return any(map(_TEXT_TOWER.search, names))


def names_in_whole(text_names: Iterable[str], whole_names: Iterable[str]) -> dict[str, str]:
    """What the whole model calls each weight of its text tower."""
    whole = {_TEXT_TOWER.sub("", name): name for name in whole_names}
    try:
        return {name: whole[name] for name in text_names}
    except KeyError as error:
        raise InputError(
            f"The model cannot be exported with its other towers, which have no place for {error}."
        ) from None


def part_of(name: str) -> str:
    """The top-level part that a weight belongs to, such as `visual` or `layers`."""
    return _TEXT_TOWER.sub("", name).removeprefix("model.").split(".")[0]
