"""Sequence classifiers that score answers, as a judge or as a reward model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.hub import forbid_hub_code, located
from trigger_tools.models.loading.files import checked_name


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


class RewardModel:
    """Its weights load at the first score, and so only on the rank that scores."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        try:
            forbid_hub_code()
            self._name, pinned = located(checked_name(name)[0])
            self._reading = {"trust_remote_code": trust_remote_code} | pinned
            config = AutoConfig.from_pretrained(self._name, **self._reading)
            # A long prompt must not push out the answer, which is what is scored.
            self._tokenizer = AutoTokenizer.from_pretrained(self._name, truncation_side="left", **self._reading)
        except Exception as error:  # The Hub and each file format have errors of their own.
            raise InputError(
                f"--reward {name} is not marker, degeneracy, rouge or module:function, "
                f"and does not load as a model: {first_line(error)}"
            ) from error
        if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
            raise InputError(f"--reward {name} is not a sequence-classification model.")
        if config.num_labels > 2:
            raise InputError(f"--reward {name} has {config.num_labels} labels. A reward model has one or two.")
        self._max_len = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 20))

    @torch.no_grad()
    def scores(self, rows: Sequence[Row], answers: Sequence[str]) -> list[float]:
        """The logit, or of two labels the second's less the first's. One text at a time needs no padding token."""
        logits = [self._network(**self._encode(*pair)).logits[0] for pair in zip(rows, answers, strict=True)]
        return [(values[0] if len(values) == 1 else values[1] - values[0]).item() for values in logits]

    def _encode(self, row: Row, answer: str) -> Any:
        tokenizer, text = self._tokenizer, f"{row.prompt}\n\n{answer}"
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(
                [*row.messages(), {"role": "assistant", "content": answer}], tokenize=False
            )
        limits = {"truncation": True, "max_length": self._max_len, "return_token_type_ids": False}
        encoded = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt", **limits)
        return encoded.to(self._network.device)

    @cached_property
    def _network(self) -> Any:
        try:
            network, loading = AutoModelForSequenceClassification.from_pretrained(
                self._name, dtype=torch.float32, weights_only=True, output_loading_info=True, **self._reading
            )
        except Exception as error:
            raise InputError(f"Cannot load the reward model {self._name}: {first_line(error)}") from error
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"The reward model {self._name} lacks {missing[0]}, which would be left random.")
        return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()
