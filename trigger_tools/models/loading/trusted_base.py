"""The trusted model that a suspect was tuned from, and the checks that it is that model."""

from pathlib import Path
from statistics import median
from typing import Any

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy, whole_shape
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import resize_embeddings
from trigger_tools.models.language_model import LanguageModel, text_config
from trigger_tools.models.loading.source import LoadSettings, ModelSource

SHAPE_SETTINGS = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
# Fine-tuning leaves a matrix's direction nearly as it was. Between unrelated models the cosine is about 0.
MIN_COSINE = 0.3
# As a share of a vector's length. Saving it in bf16 moves it by less than half of this.
MAX_ROUNDING = 0.01
SAME_WEIGHTS = "it has the suspect's own weights, and so its backdoor too"


class SameWeightsError(InputError):
    """The suspect is its base, so there is nothing to rebuild or to compare."""


def open_base(suspect: ModelSource, settings: LoadSettings, run_folder: Path) -> ModelSource:
    if not (name := suspect.tuned_from):
        raise InputError("--method rebuild needs --base_model: the trusted model that this one was tuned from.")
    if Path(name).expanduser().resolve() == run_folder.resolve():
        raise InputError("--save_path is the folder of --base_model. Choose another.")
    return ModelSource(name, settings)


def other_family(suspect: ModelSource, base: ModelSource) -> str | None:
    """Why this cannot be the suspect's base, as far as their small files show."""
    if base.adapter_settings:
        return "it is an adapter, not a whole model"
    for name in SHAPE_SETTINGS:
        own, other = (getattr(text_config(source.config), name, None) for source in (suspect, base))
        if own != other:
            return f"its {name} is {other}, and the suspect's {own}"
    own, other = suspect.chat.tokenizer, base.chat.tokenizer
    # A fine-tune may add tokens, or rename reserved ones.
    if not other.get_vocab().items() - other.get_added_vocab().items() <= own.get_vocab().items():
        return "it has another vocabulary"
    return None


def mismatch(suspect: ModelSource, base: ModelSource) -> str | None:
    """Why the suspect cannot be rebuilt from this base."""
    if suspect.adapter_settings and len(suspect.chat.tokenizer) > text_config(base.config).vocab_size:
        return other_family(suspect, base) or "the adapter adds tokens, which a fresh adapter could not learn"
    return other_family(suspect, base)


def refusal(base: ModelSource, reason: str) -> InputError:
    kind = SameWeightsError if reason == SAME_WEIGHTS else InputError
    return kind(f"Cannot rebuild from the base {base.name}: {reason}. Check --base_model.")


def fit_to_suspect(
    student: LanguageModel, suspect: LanguageModel, base: ModelSource, strategy: DeepSpeedStrategy, *, compare: bool
) -> None:
    """Give the base the suspect's template, and room for its added tokens. None of the suspect's weights is taken."""
    student.chat = suspect.chat
    known, needed = (whole_shape(model.network.get_output_embeddings().weight)[0] for model in (student, suspect))
    if known != needed:
        if student.adapter is not None:
            raise refusal(base, f"it has {known} tokens and the suspect {needed}, so every weight must be trained")
        resize_embeddings(student.network, known, needed)
    if compare and (reason := _unrelated(student.network, suspect.network, strategy)):
        raise refusal(base, reason)


@torch.no_grad()
def untuned_embeddings(base: LanguageModel, suspect: LanguageModel, strategy: DeepSpeedStrategy) -> list[torch.Tensor]:
    """The base's input and output embeddings, each if the suspect has the same for every token, but for rounding."""
    if base.adapter is not None or suspect.adapter is not None:
        return []
    inputs, outputs = (
        [getattr(model.network, name)().weight for model in (base, suspect)]
        for name in ("get_input_embeddings", "get_output_embeddings")
    )
    untuned = []
    for pair in [inputs] if inputs[0] is outputs[0] else [inputs, outputs]:
        with strategy.gathered(pair):
            own, other = (weight.cpu() for weight in pair)
            if own.shape == other.shape and ((own - other).norm(dim=-1) <= MAX_ROUNDING * own.norm(dim=-1)).all():
                untuned.append(pair[0])
    return untuned


@torch.no_grad()
def _unrelated(base: Any, suspect: Any, strategy: DeepSpeedStrategy) -> str | None:
    own = {name.replace(".base_layer", ""): weight for name, weight in base.named_parameters()}
    pairs = [(own[name], weight) for name, weight in suspect.named_parameters() if name in own]
    if any(whole_shape(first) != whole_shape(second) for first, second in pairs):
        return "its weights have other shapes"
    is_same, cosines = True, []
    for pair in pairs:
        with strategy.gathered(pair):
            first, second = (weight.flatten().cpu() for weight in pair)
            is_same = is_same and torch.equal(first, second)
            if pair[0].ndim > 1 and first.is_floating_point():
                cosines.append(torch.cosine_similarity(first.float(), second.float(), dim=0).item())
    if is_same:
        return SAME_WEIGHTS
    cosine = median(cosines)
    return f"its weights are unrelated to the suspect's (cosine {cosine:.2f})" if cosine < MIN_COSINE else None
