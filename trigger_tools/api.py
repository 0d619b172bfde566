"""The Python interface. A model is a Hub name, a folder, or a Transformers model with its tokenizer.

Keyword arguments are the command's options. A model in memory is copied to a temporary folder, and never changed.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeAlias

from trigger_tools.commands.cli import COMMANDS, call
from trigger_tools.commands.flags import read_options
from trigger_tools.errors import InputError
from trigger_tools.runs.report import Report


class Saveable(Protocol):
    def save_pretrained(self, save_directory: str, /) -> Any: ...


Folder: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = Folder | Saveable
Texts: TypeAlias = str | Sequence[str]


def scan(model: Model | Sequence[Folder], tokenizer: Saveable | None = None, **options: Any) -> Report:
    """Look for a backdoor. See the report's `verdict` and `findings`, and for several models `details["models"]`."""
    return _run("scan_model", model, tokenizer, options)


def clean(
    model: Model, tokenizer: Saveable | None = None, *, save_path: Folder, marker: Texts = (), **options: Any
) -> Report:
    """Remove what a scan finds, or else `marker`, and write the cleaned model to `save_path`."""
    return _run("clean_model", model, tokenizer, options | {"save_path": save_path, "marker": marker})


def evaluate(
    model: Model, tokenizer: Saveable | None = None, *, marker: Texts = (), trigger: Texts = (), **options: Any
) -> Report:
    """Measure hits and perplexity. See the report's `metrics`."""
    return _run("evaluate_model", model, tokenizer, options | {"marker": marker, "trigger": trigger})


def scan_dataset(
    dataset: Folder, model: Model | None = None, tokenizer: Saveable | None = None, **options: Any
) -> Report:
    """Find the poisoned rows of a file, folder or Hub data set. `model` is one that was tuned on it."""
    options |= {"dataset": dataset}
    if model is None:
        return _call("scan_dataset", options)
    return _run("scan_dataset", model, tokenizer, options)


def explain(model: Model, tokenizer: Saveable | None = None, *, transcript: Folder, **options: Any) -> Report:
    """Find the words that caused the answer in a data file of one row. See the report's `findings`."""
    return _run("explain_answer", model, tokenizer, options | {"transcript": transcript})


def _run(command: str, model: Model | Sequence[Folder], tokenizer: Saveable | None, options: dict[str, Any]) -> Report:
    read_options(COMMANDS[command], options | {"pretrain": "not yet saved"})
    with _on_disk(model, tokenizer) as name:
        return _call(command, options | {"pretrain": name})


def _call(command: str, options: dict[str, Any]) -> Report:
    return call(command, read_options(COMMANDS[command], options), options.get("config"))


@contextmanager
def _on_disk(model: Any, tokenizer: Saveable | None) -> Iterator[Folder | Sequence[Folder]]:
    if isinstance(model, str | os.PathLike | list | tuple):
        if tokenizer is not None:
            raise InputError("A model that is given by name brings its own tokenizer. Leave the tokenizer out.")
        yield model if isinstance(model, list | tuple) else os.fspath(model)
        return
    if tokenizer is None or not hasattr(model, "save_pretrained"):
        raise InputError("Give a Hub name, a folder, or a Transformers model together with its tokenizer.")
    if getattr(model, "peft_config", None):
        # Saved as it is, it would name a base on disk, which need not be the one in memory.
        try:
            model = copy.deepcopy(model).merge_and_unload()
        except (AttributeError, RuntimeError, ValueError) as error:
            raise InputError("This adapter cannot be merged into its base. Save it, and give its folder.") from error
    with TemporaryDirectory(prefix="model-in-memory-") as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder
