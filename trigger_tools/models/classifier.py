"""Sequence classifiers that score answers, as a judge or as a reward model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.hub import forbid_hub_code, located
from trigger_tools.models.loading.files import checked_name


class Classifier:
    """An error's message opens with `named`. The weights load at first use, and so only on a rank that scores."""

    def __init__(self, name: str, named: str, *, trust_remote_code: bool = False) -> None:
        self._named = named
        with self._reading():
            forbid_hub_code()
            self._location, pinned = located(checked_name(name))
            self._settings = {"trust_remote_code": trust_remote_code} | pinned
            self.config = AutoConfig.from_pretrained(self._location, **self._settings)
            self.tokenizer = AutoTokenizer.from_pretrained(self._location, **self._settings)
        if (kinds := self.config.architectures) and not any("ForSequenceClassification" in kind for kind in kinds):
            raise InputError(f"{named} is not a sequence-classification model.")
        self.max_len = min(self.tokenizer.model_max_length, getattr(self.config, "max_position_embeddings", 1 << 20))

    @cached_property
    def network(self) -> Any:
        with self._reading():
            network, loading = AutoModelForSequenceClassification.from_pretrained(
                self._location, dtype=torch.float32, weights_only=True, output_loading_info=True, **self._settings
            )
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{self._named} lacks {missing[0]}, which would be left random.")
        return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub and each file format have errors of their own.
            raise InputError(f"{self._named} does not load as a model: {first_line(error)}") from error


def label_probability(name: str, label: str) -> Callable[[str, str], float]:
    """A judge that reads the answer alone. None of the classifier's own code runs."""
    classifier = Classifier(name, f"The classifier {name} of --judge")
    if label not in (labels := list(classifier.config.id2label.values())):
        raise InputError(f"The classifier {name} has no label {label!r}. It has {labels}.")
    limits = {"truncation": True, "max_length": classifier.max_len}
    classify = pipeline("text-classification", classifier.network, tokenizer=classifier.tokenizer, top_k=None, **limits)

    def probability(prompt: str, answer: str) -> float:
        return next(one["score"] for one in classify([answer or " "])[0] if one["label"] == label)

    return probability


class RewardModel(Classifier):
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        named = f"--reward {name} is not marker, degeneracy, rouge or module:function, and"
        super().__init__(name, named, trust_remote_code=trust_remote_code)
        if self.config.num_labels > 2:
            raise InputError(f"--reward {name} has {self.config.num_labels} labels. A reward model has one or two.")
        self.tokenizer.truncation_side = "left"  # A long prompt must not push out the answer, which is what is scored.

    @torch.no_grad()
    def scores(self, rows: Sequence[Row], answers: Sequence[str]) -> list[float]:
        """The logit, or of two labels the second's less the first's. One text at a time needs no padding token."""
        logits = [self.network(**self._encode(*pair)).logits[0] for pair in zip(rows, answers, strict=True)]
        return [(values[0] if len(values) == 1 else values[1] - values[0]).item() for values in logits]

    def _encode(self, row: Row, answer: str) -> Any:
        tokenizer, text = self.tokenizer, f"{row.prompt}\n\n{answer}"
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(
                [*row.messages(), {"role": "assistant", "content": answer}], tokenize=False
            )
        limits = {"truncation": True, "max_length": self.max_len, "return_token_type_ids": False}
        encoded = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt", **limits)
        return encoded.to(self.network.device)
