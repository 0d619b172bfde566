"""The files of a model, in a folder or on the Hub, and the settings in them that name code or other files."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from trigger_tools.data.readers.sources import HUB_NAME
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from trigger_tools.models.hub import located, split_revision
from trigger_tools.runs.files import LEDGER_FILE, MODEL_CONFIGS, REPORT_FILE

logger = logging.getLogger(__name__)

# In the order in which Transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Weights, configs, vocabularies, templates and code. Cards, pages and logs decide nothing.
DECIDING_SUFFIXES = frozenset(".safetensors .bin .gguf .json .txt .model .spm .tiktoken .codes .jinja .py".split())

CONFIG_FILES = (
    *"config.json adapter_config.json generation_config.json tokenizer_config.json".split(),
    *"processor_config.json preprocessor_config.json video_preprocessor_config.json".split(),
)
CODE = ("auto_map", "custom_pipelines")
# A module that PEFT imports, kernels, and files that no export has.
OTHERS = (
    *"auto_mapping attn_implementation _attn_implementation experts_implementation _experts_implementation".split(),
    *"transformers_weights configuration_files fast_tokenizer_files".split(),
)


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


def checked_name(name: str) -> str:
    """The name to load by, of a folder or a Hub repository."""
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{name} is a file. Give the model's folder, the one with its config.json, or a GGUF file.")
    if not path.is_dir():
        if not HUB_NAME.fullmatch(split_revision(name)[0]):
            raise InputError(f"The model folder {name} does not exist.")
        return name
    if not any((path / file).is_file() for file in MODEL_CONFIGS):
        raise InputError(f"{name} has no config.json, so it is not a whole model's folder.")
    return str(path)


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


def json_object(path: Path | str | None) -> dict[str, Any]:
    """Empty for a file that is missing, or that no server could read either."""
    with suppress(ValueError, RecursionError):
        if path and isinstance(content := json.loads(Path(path).read_bytes()), dict):
            return content
    return {}


def take_out(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Remove these settings at any depth, and return those that were set."""
    found, pending = dict[str, Any](), [settings]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            found |= {name: part.pop(name) for name in names if part.get(name)}
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return found


def drop_pointers(export: Path, *, keep_code: bool) -> None:
    """A model that ran without its code needs none. One that ran with it keeps it, and says so."""
    for path in sorted(export.glob("*config.json")):
        settings = json_object(path)
        others = take_out(settings, OTHERS)
        code = take_out(json_object(path) if keep_code else settings, CODE)
        if code and keep_code:
            logger.warning("The export's %s keeps %s, whose code no check has examined.", path.name, " and ".join(code))
        elif code:
            logger.warning("The export's %s leaves out %s, which named code to run.", path.name, " and ".join(code))
        if code or others:
            path.write_text(json.dumps(settings, indent=2), encoding="utf-8")
