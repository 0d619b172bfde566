"""Reads a model's tokenizer, chat template, stop tokens and image processor, wherever its files keep them."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer

from trigger_tools.data.chat.format import ChatFormat, Seq2SeqFormat
from trigger_tools.data.chat.rendering import ImageProcessing
from trigger_tools.errors import InputError
from trigger_tools.models.hub import located
from trigger_tools.models.loading.files import optional_file

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
# Without its files, Transformers makes up a tokenizer of special tokens and one or two others.
MIN_TOKENS = 4
_UNUSED = ("unk_token", "pad_token", "mask_token")

# A processor saves its template here, where the tokenizer does not look.
TEMPLATE_FILE = "chat_template.json"

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def read_tokenizer(name: str, location: str, **reading: Any) -> Any:
    missing = InputError(f"{name} has no tokenizer: its vocabulary, such as tokenizer.json, is missing. Save it there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, **reading)
    except Exception as error:
        if "gguf_file" in reading or any(optional_file(name, file) for file in TOKENIZER_FILES):
            raise
        raise missing from error
    if len(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab())) < MIN_TOKENS:
        raise missing
    return tokenizer


def embeddings_needed(tokenizer: Any) -> int:
    """Two kinds of special token may do without one, since no text is split into them.

    A text-only Gemma 3 has the token that stands for an image, and a tokenizer's class adds its own defaults.
    """
    defaults = [one.default for name, one in inspect.signature(type(tokenizer)).parameters.items() if name in _UNUSED]
    spare = [getattr(tokenizer, "image_token", None), *defaults]
    used = (index for token, index in tokenizer.get_vocab().items() if token not in spare)
    return 1 + max(tokenizer.eos_token_id, *used)


def check_vocabulary(name: str, tokenizer: Any, network: Any) -> None:
    needed, rows = embeddings_needed(tokenizer), len(network.get_input_embeddings().weight)
    if needed > rows:
        raise InputError(
            f"The tokenizer of {name} has {needed:,} tokens, and the model has embeddings for only {rows:,}. "
            "It belongs to another model, or the embeddings were not resized."
        )


def chat_format(
    tokenizer: Any,
    config: Any,
    generation: Mapping[str, Any],
    template_file: str | None,
    images: ImageProcessing | None = None,
) -> ChatFormat:
    if images is not None and images.processor.chat_template:
        tokenizer.chat_template = images.processor.chat_template
    if template_file and not tokenizer.chat_template:
        saved = json.loads(Path(template_file).read_bytes())
        if not isinstance(saved, dict) or not isinstance(saved.get("chat_template"), str):
            raise InputError(f"{template_file} must hold a template under the key chat_template.")
        tokenizer.chat_template = saved["chat_template"]
    kind = Seq2SeqFormat if config.is_encoder_decoder else ChatFormat
    return kind(tokenizer, listed_stops(config, generation), images)


def listed_stops(config: Any, generation: Mapping[str, Any]) -> list[int]:
    """As in Transformers, the generation config's stop tokens come before those of the model's config."""
    named = (getattr(part, "eos_token_id", None) for part in (config, config.get_text_config()))
    listed: Any = next((ids for ids in (generation.get("eos_token_id"), *named) if ids is not None), [])
    return [token for token in (listed if isinstance(listed, list) else [listed]) if type(token) is int and token >= 0]


@dataclass(frozen=True)
class ImageSettings:
    """`split` replaces the processor's own choice of whether to cut an image into tiles."""

    split: bool | None = None
    cache: Path | None = None


def can_see(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def read_processor(names: list[str], config: Any) -> Any:
    """That of the first of these models which has one."""
    name = next((name for name in names if any(optional_file(name, file) for file in PROCESSOR_FILES)), None)
    if name is None:
        raise InputError(f"The rows have images, and {names[0]} has no processor: {PROCESSOR_FILES[1]} is missing.")
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    location, pinned = located(name)
    unused = {part: None for part in kind.get_attributes() if part not in ("image_processor", "tokenizer")}
    # Its part for videos would need torchvision.
    parts = classmethod(lambda _: [part for part in kind.get_attributes() if part not in unused])
    for_images: Any = type(kind.__name__, (kind,), {"get_attributes": parts})
    return for_images.from_pretrained(location, trust_remote_code=False, **unused, **pinned)


def image_processing(processor: Any, config: Any, settings: ImageSettings) -> ImageProcessing:
    if settings.split is not None and hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = settings.split
    if getattr(config, "image_token_id", None) is None:
        raise InputError("The model's config names no image token, so its images have no place in a prompt.")
    return ImageProcessing(processor, config.image_token_id)
