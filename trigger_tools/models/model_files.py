"""The files of a model, in a folder or on the Hub."""

import hashlib
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from trigger_tools.data.sources import HUB_NAME
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from trigger_tools.models.revisions import located, split_revision
from trigger_tools.runs.names import LEDGER_FILE, MODEL_CONFIGS, REPORT_FILE

# In the order in which Transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Weights, configs, vocabularies, templates and code. Cards, pages and logs decide nothing.
DECIDING_SUFFIXES = frozenset(".safetensors .bin .gguf .json .txt .model .spm .tiktoken .codes .jinja .py".split())


def find_gguf(name: str) -> Path | None:
    """The GGUF file that a name stands for: the file, a folder with no other weights, or OWNER/REPOSITORY/FILE."""
    path = Path(name).expanduser()
    if path.is_dir():
        has_weights = any((path / file).exists() for file in (*WEIGHT_FILES, ADAPTER_CONFIG_FILE))
        files = [] if has_weights else sorted(one for one in path.iterdir() if one.suffix.lower() == ".gguf")
        if len(files) > 1:
            raise InputError(f"{name} holds {len(files)} GGUF files. Name one, such as {files[0]}.")
        return next(iter(files), None)
    if path.suffix.lower() != ".gguf":
        return None
    if path.is_file():
        return path
    repository, file = gguf_repository(name)
    if not file or not HUB_NAME.fullmatch(split_revision(repository)[0]) or Path(path.parts[0]).exists():
        raise InputError(f"The model file {name} does not exist.")
    return Path(model_file(repository, file))


def gguf_repository(name: str) -> tuple[str, str]:
    """The two parts of OWNER/REPOSITORY/FILE.gguf."""
    parts = Path(name).parts
    return "/".join(parts[:2]), "/".join(parts[2:])


def checked_name(name: str) -> tuple[str, bool]:
    """The name to load by, and whether it is a folder's."""
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{name} is a file. Give the model's folder, the one with its config.json, or a GGUF file.")
    if not path.is_dir():
        if not HUB_NAME.fullmatch(split_revision(name)[0]):
            raise InputError(f"The model folder {name} does not exist.")
        return name, False
    if not any((path / file).is_file() for file in MODEL_CONFIGS):
        raise InputError(f"{name} has no config.json, so it is not a whole model's folder.")
    return str(path), True


def model_file(name: str, file: str, **lenience: bool) -> Any:
    """Its path, after downloading it if need be."""
    location, pinned = located(name)
    return cached_file(location, file, **pinned, **lenience)


def optional_file(name: str, file: str) -> str | None:
    return model_file(name, file, _raise_exceptions_for_missing_entries=False)


def hub_snapshot(name: str) -> Path:
    """The cache's folder for a model on the Hub. It is named after the commit."""
    return next(Path(path).parent for file in MODEL_CONFIGS if (path := optional_file(name, file)))


def file_digests(name: str) -> list[tuple[str, str]]:
    """The name and hash of each file that decides a model's behaviour. On the Hub, the commit stands for them all."""
    if gguf := find_gguf(name):
        return [("gguf", file_digest(gguf))]
    folder = Path(name)
    if not folder.is_dir():
        return [("commit", hub_snapshot(name).name)]
    return [
        (path.name, file_digest(path))
        for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        if path.is_file() and path.suffix in DECIDING_SUFFIXES and path.name not in (REPORT_FILE, LEDGER_FILE)
    ]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
