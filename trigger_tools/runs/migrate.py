"""Brings what any release stored up to the current version of its format. No other code knows of earlier versions.

To change a format, raise its version in `FORMATS`, and add the upgrade from the version before.
"""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel
from pydantic_core import from_json

from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

Stored = dict[str, Any]

# Those with which GRPO trained against a payload up to 0.4: every weight, a LoRA and a prefix.
FORMER_GRPO_RATES = (5e-6, 5e-6 * 10, 5e-6 * 100)


@dataclass(frozen=True)
class Format:
    """`upgrades[n]` makes version n + 1 of version n. Version 0 stands for a release that wrote no such file."""

    version: int = 1
    upgrades: Mapping[int, Callable[..., Stored]] = field(default_factory=dict)


def _unchanged(stored: Stored, **_: Any) -> Stored:
    return stored


def _progress_2(stored: Stored, *, has_agreements: bool) -> Stored:
    """A note that was missing said no. Options whose defaults have changed since are now inherited."""
    settings, notes = stored["settings"], stored.get("notes", {})
    method, inherited = settings.get("--method"), []
    if method == "rebuild":
        inherited = ["learning_rate"] if has_agreements else ["learning_rate", "lr_scheduler", "train_effective_len"]
    elif method == "adversarial":
        inherited = ["keep_marker_words"]
    elif settings.get("the command") == "harden_grpo" and settings.get("--learning_rate") in FORMER_GRPO_RATES:
        inherited = ["learning_rate"]
    return stored | {
        "notes": {"optimiser_in_pieces": False, "rows_held_out": False, "frozen_layers": 0} | notes,
        "inherited": {name: settings[f"--{name}"] for name in inherited if f"--{name}" in settings},
    }


def _stopping_3(stored: Stored, *, targets: int) -> Stored:
    """Version 1 had one count for all targets, and releases differ in the targets that they make of one marker."""
    if len(stored.get("counts", ())) == targets:
        return stored
    return {"counts": [stored.get("withstood", 0) // targets] * targets, "rounds": [0] * targets}


def _inputs_1(_: Stored, *, hashes: Stored) -> Stored:
    logger.warning("An earlier release began this run. If its model or data have changed since, add --force.")
    return hashes | {"begun_by_earlier_release": True}


def _inputs_2(stored: Stored, **_: Any) -> Stored:
    """Its measurement of the input model has nothing on the task."""
    return stored | {"stale_stages": ["before"]}


def _inputs_3(stored: Stored, **_: Any) -> Stored:
    """A release that could not rebuild had begun adversarial training, which goes on."""
    hashes = ("pretrain", "base_model", "dataset", "eval_dataset", "triggered_dataset", "tools")
    return {
        "hashes": {name: stored.get(name) for name in hashes},
        "method": "adversarial" if stored["begun_by_earlier_release"] else None,
        "stale_stages": stored.get("stale_stages", []),
    }


def _cells_2(stored: Stored) -> Stored:
    """Version 1 does not name its suite, and has one seed among its settings, which its cells also have."""
    settings = {name: value for name, value in stored["settings"].items() if name != "seed"}
    return stored | {"benchmark": None, "settings": settings}


# By the name of the file that holds each.
FORMATS = {
    "report.json": Format(),
    "cells.json": Format(2, {1: _cells_2}),
    ".written.json": Format(),
    "simulated_trigger.safetensors": Format(),
    "inputs.json": Format(3, {0: _inputs_1, 1: _inputs_2, 2: _inputs_3}),
    "progress.json": Format(2, {1: _progress_2}),
    "rollout.json": Format(),
    "inversion.json": Format(),
    "agreement.json": Format(2, {0: _unchanged, 1: _unchanged}),
    "drift.json": Format(1, {0: _unchanged}),
    "stopping.json": Format(3, {0: _unchanged, 1: _unchanged, 2: _stopping_3}),
}


def migrate(name: str, stored: Any, origin: Path, **context: Any) -> Stored:
    """`stored` was read from `origin`, and has the format `name`. `context` is what its upgrades need beside it.

    What is of no version of the format is a ValueError, and what a later release wrote an InputError.
    """
    current = FORMATS[name]
    try:
        version = int(stored.get("format_version", 1))
        if version > current.version:
            raise InputError(f"{origin} was written by a newer trigger-tools. Upgrade to read it.")
        for earlier in range(version, current.version):
            stored = current.upgrades[earlier](stored, **context)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it does not have the form of {name}") from error
    return stored | {"format_version": current.version}


def read_stored(path: Path, **context: Any) -> Stored:
    """A JSON file that has its format's name."""
    is_unwritten = 0 in FORMATS[path.name].upgrades and not path.exists()
    return migrate(path.name, {"format_version": 0} if is_unwritten else from_json(path.read_bytes()), path, **context)


class StoredState(BaseModel):
    """What a folder holds as the JSON file `file_name`."""

    file_name: ClassVar[str]

    @classmethod
    def load(cls, folder: Path, **context: Any) -> Self:
        return cls.model_validate(read_stored(folder / cls.file_name, **context))

    def text(self, **dumping: Any) -> str:
        stored = self.model_dump(mode="json", by_alias=True, **dumping)
        return json.dumps({"format_version": FORMATS[self.file_name].version} | stored)

    def save(self, folder: Path, **dumping: Any) -> None:
        """Not atomically, since a checkpoint's folder is published whole."""
        (folder / self.file_name).write_text(self.text(**dumping), encoding="utf-8")
