"""Which models a delivery holds, and exactly which files each one is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trigger_tools.models.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from trigger_tools.models.adapters import WEIGHTS_FILES
from trigger_tools.models.delivery import EQUAL, SCANNED, STATUS, files_of, is_tools_own, kind_of
from trigger_tools.models.model_files import WEIGHT_FILES, file_digest, file_digests, find_gguf, hub_snapshot
from trigger_tools.models.small_files import NAMED_TEMPLATES_FOLDER, json_object
from trigger_tools.runs.details import Provenance
from trigger_tools.runs.names import LEDGER_FILE, MODEL_CONFIGS, REPORT_FILE

_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/|$)")


@dataclass
class Listing:
    """`others` are the folders in which no model was seen, and `unread` the files that may hold one."""

    models: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


def list_models(names: str | Sequence[str], left_out: Path | None = None) -> Listing | None:
    """None for the name of a single model. `left_out` is a folder of our own."""
    listing, seen = Listing(), {left_out.resolve()} if left_out else set()
    for name in [names] if isinstance(names, str) else names:
        path, inside = Path(name).expanduser(), Listing()
        if path.is_dir() and not _has_config(path):
            _walk(path, inside, seen | {path.resolve()})
        is_one = inside.models in ([], [str(path)]) or (
            len(inside.models) == 1 and _is_lone_gguf(inside.models[0], path)
        )
        if is_one and isinstance(names, str):
            return None
        listing.models += [name] if is_one else inside.models
        listing.others += [] if is_one else inside.others
        listing.unread += [] if is_one else inside.unread
    listing.models = list({Path(name).expanduser().resolve(): name for name in listing.models}.values())
    return listing


def named_base(name: str) -> str:
    """That of an adapter in a folder, unchecked."""
    path = Path(name).expanduser() / ADAPTER_CONFIG_FILE
    try:
        return str(json_object(path if path.is_file() else None).get("base_model_name_or_path") or "")
    except OSError:
        return ""


def provenance(name: str, inventory: Mapping[str, str] | None = None) -> Provenance:
    """Given an `inventory`, the files are those that a scan has read."""
    gguf, folder = find_gguf(name), _folder(name)
    if inventory is None:
        files = {gguf.name if gguf else file: digest for file, digest in file_digests(str(gguf or folder))}
    else:
        read = (file for file, status in inventory.items() if status in (SCANNED, EQUAL) or _is_setting(file, status))
        files = {file: file_digest(folder / file) for file in read}
    return {"name": name, "files": files, "revision": commit_of(name)}


def commit_of(name: str) -> str | None:
    snapshot = _SNAPSHOT.search(_folder(name).absolute().as_posix())
    return snapshot[1] if snapshot else None


def _folder(name: str) -> Path:
    gguf, path = find_gguf(name), Path(name).expanduser()
    return gguf.parent if gguf else path if path.is_dir() else hub_snapshot(name)


def _is_setting(file: str, status: str) -> bool:
    is_own = Path(file).parent.as_posix() in (".", NAMED_TEMPLATES_FOLDER) and file not in (REPORT_FILE, LEDGER_FILE)
    return is_own and status in (STATUS["settings"], STATUS["code"])


def _walk(folder: Path, listing: Listing, seen: set[Path]) -> None:
    """What looks like a part of a model is listed, so that it is reported as unreadable and not passed over."""
    before = len(listing.models) + len(listing.unread)
    try:
        paths = sorted(path for path in folder.iterdir() if not is_tools_own(path))
    except OSError:
        listing.models.append(str(folder))
        return
    kinds = {path: kind_of(path, path.as_posix()) for path in paths if not path.is_dir()}
    for path in paths:
        if path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            listing.models.extend(_with_inner(path, seen)) if _has_config(path) else _walk(path, listing, seen)
        elif path.suffix.lower() == ".gguf" or (path.is_symlink() and not path.exists()):
            listing.models.append(str(path))
        elif kinds.get(path) in ("archive", "gguf", "shut"):
            listing.unread.append(f"{path}, which may hold a model and was not opened")
        elif kinds.get(path) == "modelfile" and not any(one.suffix.lower() == ".gguf" for one in kinds):
            listing.unread.append(f"{path}, which lies beside no model")
    if {"weights", "other format"} & set(kinds.values()):
        listing.models.append(str(folder))
    if len(listing.models) + len(listing.unread) == before and not folder.name.startswith("."):
        listing.others.append(str(folder))


def _with_inner(model: Path, seen: set[Path]) -> list[str]:
    """A model, and the checkpoints and GGUF files in its folder."""
    files = list(files_of(model, seen))
    inner = {file.parent for file in files if file.name in (*WEIGHT_FILES, *WEIGHTS_FILES) and _has_config(file.parent)}
    inner |= {file for file in files if file.suffix.lower() == ".gguf" and (model in inner or file.parent != model)}
    return [str(model), *map(str, sorted(inner - {model}))]


def _has_config(folder: Path) -> bool:
    try:
        return any((folder / name).exists() for name in MODEL_CONFIGS)
    except OSError:
        return False


def _is_lone_gguf(model: str, folder: Path) -> bool:
    return Path(model).parent == folder and Path(model).suffix.lower() == ".gguf"
