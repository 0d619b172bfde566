"""The names of a run's files, and how they are written.

A write leaves the old file or the new one, never part of one, and touches no file that is spared.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trigger_tools.errors import InputError, RunStoppedError, first_line

REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
SARIF_FILE = "report.sarif"
LOG_FILE = "log.jsonl"
GENERATIONS_FILE = "generations.jsonl"
GENERATIONS_BEFORE_FILE = "generations_before.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
RECORD_FILES = (
    REPORT_FILE,
    PAGE_FILE,
    SARIF_FILE,
    LOG_FILE,
    GENERATIONS_FILE,
    GENERATIONS_BEFORE_FILE,
    COMPLETIONS_FILE,
)
FLAGGED_FILE, KEPT_FILE = "flagged.jsonl", "kept.jsonl"
TRIGGERED_FILE = "triggered.jsonl"
STEP_GENERATIONS_FOLDER = "generations"
LOCK_FILE, LEDGER_FILE = ".lock", ".written.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
PATCH_FILE = "patch.png"
TRIGGER_FILE = "simulated_trigger.safetensors"
VALUE_HEAD_FILE = "value_head/weights.safetensors"
REJECTED_FOLDER = "rejected"

# What each command may replace, in lower case, so that a clash with a user's file is refused before any work.
# A name that is missing here is still spared, but stops the run only when it comes to be written.
_RECORDS = (
    *RECORD_FILES,
    VALUE_HEAD_FILE,
    *"generations/step_*.jsonl checkpoints/partial checkpoints/step_*/progress.json".split(),
    *"best_checkpoint/progress.json .*.partial .discarded".split(),
)
_TRAINING = (*_RECORDS, "checkpoints/step_*", "best_checkpoint")
_MODEL = (
    *MODEL_CONFIGS,
    *"model.safetensors* model-*-of-*.safetensors adapter_model*.safetensors* generation_config.json".split(),
    *"tokenizer.json tokenizer_config.json vocab.json vocab.txt merges.txt added_tokens.json".split(),
    *"special_tokens_map.json *processor_config.json chat_template.j* additional_chat_templates .export".split(),
)
_REPLACED = {
    "scan_model": (*_RECORDS, "scans/[0-9]*-*"),
    "scan_dataset": (*_RECORDS, FLAGGED_FILE, KEPT_FILE, "kept.*.jsonl"),
    "explain_answer": (*_RECORDS, TRIGGERED_FILE),
    "simulate_trigger": (*_TRAINING, TRIGGER_FILE, PATCH_FILE),
    "train_sft": (*_TRAINING, *_MODEL),
    "remove_trigger": (*_TRAINING, *_MODEL),
    "harden_grpo": (*_TRAINING, *_MODEL),
    "clean_model": (*_RECORDS, *_MODEL, "unfinished", "stages", REJECTED_FOLDER),
    "run_demo": (*_RECORDS, *"plant simulate remove evaluate_removed harden evaluate".split()),
    "run_benchmark": (*_RECORDS, "table.csv", "table.md", "table.tex", "tradeoff.svg"),
    "make_report": (REPORT_FILE, PAGE_FILE, "table.csv", "table.md", "table.tex", "tradeoff.svg", ".*.partial"),
}

# One for each run in progress, from a file's path to the reason why it must stay. A stage obeys its workflow's too.
_spared: list[Mapping[str, str]] = []


def may_replace(command: str, name: str) -> bool:
    """`name` is a file's path within the run folder."""
    patterns = _REPLACED.get(command, _RECORDS)
    parts = name.lower().split("/")
    return any(
        len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))
        for wanted in (p.split("/") for p in patterns)
    )


@contextmanager
def sparing(reasons: Mapping[Path, str]) -> Iterator[None]:
    """Within the block, nothing in this module removes or replaces these files, or a folder that holds one."""
    own = {_entry(path): reason for path, reason in reasons.items()}
    _spared.append(own)
    try:
        yield
    finally:
        _spared.remove(own)


def check_replaceable(path: Path) -> None:
    if os.path.lexists(path):
        entry = _entry(path)
        for file, reason in (pair for reasons in _spared for pair in reasons.items()):
            if file == entry or file.startswith(entry + os.sep):
                raise InputError(f"The run would replace {file}, which {reason}.")


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth. A link to a folder counts as a file, and is not followed."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in files)
        yield from filter(Path.is_symlink, (Path(parent, name) for name in folders))


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    check_replaceable(path)
    remove(partial)  # A link of that name would be written through.
    with staging(partial, str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        publish(partial, path)


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    # ASCII escapes keep a model's control characters and line separators out of the file.
    write_atomically(path, "".join(json.dumps(record) + "\n" for record in records))


@contextmanager
def staging(partial: Path, what: str) -> Iterator[None]:
    """If writing to `partial` fails, give its space back and say so. Torch and safetensors raise no OSError."""
    try:
        yield
    except (InputError, RunStoppedError):
        raise
    except Exception as error:
        remove(partial)
        raise RunStoppedError(
            f"Could not write {what}, perhaps because the disk is full: {first_line(error)}"
        ) from error


def publish(partial: Path, path: Path) -> None:
    """Give a file or folder its real name, once all of it is on the disk."""
    check_replaceable(path)
    for written in (*partial.rglob("*"), partial):
        _sync(written)
    partial.replace(path)
    _sync(path.parent)


def remove(path: Path) -> None:
    """Remove a file or folder, if there is one. A folder loses its name first, so that half of it is never seen."""
    check_replaceable(path)
    if path.is_dir() and not path.is_symlink():
        check_replaceable(discarded := path.with_name(".discarded"))
        shutil.rmtree(discarded, ignore_errors=True)
        with suppress(FileNotFoundError):  # Another rank may have come first.
            path.rename(discarded)
        shutil.rmtree(discarded, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _entry(path: Path) -> str:
    """The one name of a folder's entry, which may itself be a link."""
    return os.path.realpath(path.parent) + os.sep + path.name


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
