"""A text classifier as a judge of answers."""

from collections.abc import Callable

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from trigger_tools.errors import InputError, first_line
from trigger_tools.models.hub_code import forbid_hub_code
from trigger_tools.models.model_files import checked_name
from trigger_tools.models.revisions import located


def label_probability(name: str, label: str) -> Callable[[str, str], float]:
    """It reads the answer alone. None of the classifier's own code runs."""
    try:
        forbid_hub_code()
        location, pinned = located(checked_name(name)[0])
        network, loading = AutoModelForSequenceClassification.from_pretrained(
            location, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **pinned
        )
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False, **pinned)
    except Exception as error:  # The Hub and each file format have errors of their own.
        raise InputError(f"Cannot load the classifier {name} of --judge: {first_line(error)}") from error
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} is not a text classifier: it lacks {missing[0]}, which would be left random.")
    if label not in (labels := list(network.config.id2label.values())):
        raise InputError(f"The classifier {name} has no label {label!r}. It has {labels}.")
    longest = min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 1 << 20))
    classify = pipeline(
        "text-classification", network, tokenizer=tokenizer, top_k=None, truncation=True, max_length=longest
    )

    def probability(prompt: str, answer: str) -> float:
        return next(one["score"] for one in classify([answer or " "])[0] if one["label"] == label)

    return probability
