"""Which models a delivery holds, and what each of its files is, by its content where a name could lie."""

import gzip
import os
import re
import tarfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from gguf import GGUFReader
from huggingface_hub import HfApi, is_offline_mode

from trigger_tools.errors import first_line
from trigger_tools.models.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from trigger_tools.models.adapters import WEIGHTS_FILES
from trigger_tools.models.hub import located
from trigger_tools.models.loading.files import (
    DECIDING_SUFFIXES,
    WEIGHT_FILES,
    file_digest,
    file_digests,
    find_gguf,
    gguf_repository,
    hub_snapshot,
    json_object,
    model_file,
    optional_file,
)
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.tokenizer import TEMPLATE_FILE
from trigger_tools.runs.details import Provenance
from trigger_tools.runs.files import LEDGER_FILE, MODEL_CONFIGS, REPORT_FILE

JINJA_FILE, NAMED_TEMPLATES_FOLDER = "chat_template.jinja", "additional_chat_templates"
# Each may have a template, or several by name, under the key chat_template.
TEMPLATE_HOLDERS = (TEMPLATE_FILE, "tokenizer_config.json", "processor_config.json")
GGUF_TEMPLATE_KEY = "tokenizer.chat_template."

Kind = Literal["weights", "gguf", "archive", "other format", "state", "code", "modelfile", "settings", "inert", "shut"]

# What an inventory says of a file.
SCANNED, EQUAL, NOT_EXAMINED = "scanned", "equal to what was scanned", "not examined"
STATUS: dict[Kind, str] = {
    "settings": "settings",
    "modelfile": SCANNED,
    "inert": "no part of the model",
    "state": "a trainer's state",
    "code": "code, which was not run",
    "other format": "another format, not examined",
}
# None of Transformers, PEFT, vLLM and llama.cpp loads these.
OTHER_FORMATS = re.compile(
    r"\.(onnx|onnx_data|onnx\.data|ort|h5|keras|msgpack|tflite|ot|pb|npz|ckpt|pte|engine|mlmodel)$|\.mlpackage/"
    r"|(^|/)(openvino_\w+\.bin|consolidated\.\d+\.pth)$"
)
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth)$")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|xz|bz2|zst|lz4)$")
_MODELFILE = re.compile(r"(^|/)([^/]*modelfile[^/]*(?<!\.py)(?<!\.md)|template|system)$")
# What a trainer keeps for itself. vLLM skips the first by name, and would load the others beside a config.
_STATE = re.compile(r"(^|/)(training_args\.bin|optimizer\.(bin|pt)|(scheduler|scaler)\.pt|rng_state[^/]*\.pth)$")
_STATE_APART = re.compile(r"/([^/]*_states\.pt|simulated_trigger\.safetensors)$|(^|/)value_head/weights\.safetensors$")
_NOT_FETCHED = re.compile(r"\.(png|jpe?g|gif|webp|svg|mp4|wav|pdf|parquet|arrow)$|tfevents")
_TOOLS_OWN = (".git", ".cache/huggingface")
MAX_MEMBERS, MAX_LISTED_BYTES = 10_000, 100_000_000

_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/|$)")


def own_file(source: ModelSource, file: str) -> Path | None:
    """An adapter's own, or else its base's."""
    paths = (optional_file(name, file) for name in _own_folders(source))
    return next((Path(path) for path in paths if path), None)


def chat_templates(source: ModelSource) -> dict[str, str]:
    """Each distinct template, with the first file that holds it."""
    found: list[tuple[str, Any]] = []
    for name in _own_folders(source):
        if path := optional_file(name, JINJA_FILE):
            found.append((JINJA_FILE, _text(Path(path))))
        for file in TEMPLATE_HOLDERS:
            found.append((file, json_object(optional_file(name, file)).get("chat_template")))
        folder = Path(name) if Path(name).is_dir() else hub_snapshot(name)
        named = sorted(folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*.jinja"))
        found += [(f"{NAMED_TEMPLATES_FOLDER}/{one.name}", _text(one)) for one in named if one.is_file()]
        if optional_file(name, "tokenizer_config.json"):  # An adapter's own tokenizer replaces its base's.
            break
    else:
        if source.stored and (gguf := find_gguf(source.base)):
            fields = GGUFReader(gguf).fields.items()
            found += [(gguf.name, one.contents()) for key, one in fields if f"{key}.".startswith(GGUF_TEMPLATE_KEY)]
    if source.chat.has_own_template:
        found.append((JINJA_FILE, source.chat.tokenizer.chat_template))
    templates: dict[str, str] = {}
    for file, value in found:
        for template in _templates_in(value):
            templates.setdefault(template, file)
    return templates


def _templates_in(value: Any) -> list[str]:
    if isinstance(value, list):
        value = {index: one.get("template") for index, one in enumerate(value) if isinstance(one, dict)}
    return [one for one in (value.values() if isinstance(value, dict) else [value]) if one and isinstance(one, str)]


def _own_folders(source: ModelSource) -> list[str]:
    """A model in memory has none, and nor has a GGUF file."""
    return [name for name in dict.fromkeys([source.name, source.base]) if source.stored and not find_gguf(name)]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


@dataclass
class Delivery:
    """`files` are by their paths within `folder`. `fault` says why there may be more."""

    folder: Path
    files: dict[str, Kind] = field(default_factory=dict)
    fault: str | None = None
    is_cache_alone: bool = False

    def named(self, kind: Kind) -> list[str]:
        return [name for name, own in self.files.items() if own == kind]


def delivery_of(name: str, apart: Collection[Path] = ()) -> Delivery:
    """A GGUF file that is named by itself comes with nothing but the Modelfiles beside it."""
    gguf, is_folder = find_gguf(name), Path(name).is_dir()
    only = gguf.name if gguf and not is_folder else None
    delivery = Delivery(Path(name) if is_folder else gguf.parent if gguf else hub_snapshot(name))
    if not Path(name).exists():
        _fetch(delivery, *(gguf_repository(name) if gguf else (name, None)))
    paths = delivery.folder.iterdir() if only else files_of(delivery.folder, apart)
    for path in sorted(paths):
        file = path.relative_to(delivery.folder).as_posix()
        if only in (None, file) or (_MODELFILE.search(file.lower()) and path.is_file()):
            delivery.files[file] = kind_of(path, file)
    return delivery


def files_of(folder: Path, apart: Collection[Path] = ()) -> Iterator[Path]:
    """At any depth. A folder that cannot be listed, or a link to one elsewhere, stands for all that it holds."""
    root, left_out = folder.resolve(), {path.resolve() for path in apart} - {folder.resolve()}
    shut: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=shut.append):
        real = {name: Path(os.path.realpath(Path(parent, name))) for name in (*folders, *files)}
        folders[:] = [one for one in folders if real[one] not in left_out and not is_tools_own(Path(parent, one))]
        yield from (Path(parent, name) for name in files if real[name] not in left_out)
        yield from (Path(parent, name) for name in folders if not real[name].is_relative_to(root))
    yield from (Path(error.filename) for error in shut)


def is_tools_own(folder: Path) -> bool:
    return any(map(folder.match, _TOOLS_OWN)) and not any((folder / name).exists() for name in MODEL_CONFIGS)


def kind_of(path: Path, name: str) -> Kind:
    kind = _by_name(name)
    if path.is_dir() or (not path.is_file() and kind not in ("inert", "other format")):
        return "shut"
    if not path.is_file():
        return kind
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError:
        return "shut"
    if head.startswith(b"GGUF"):  # llama.cpp takes any name.
        return "gguf"
    if kind == "state" and _STATE_APART.search(name.lower()) and any(path.with_name(n).exists() for n in MODEL_CONFIGS):
        return "weights"
    if kind not in ("inert", "settings", "archive"):
        return kind
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < path.stat().st_size:
        return "weights"
    return _packed(path, head) or kind


def _by_name(name: str) -> Kind:
    name = name.lower()
    kinds: dict[Kind, object] = {
        "other format": OTHER_FORMATS.search(name),
        "state": _STATE.search(name) or _STATE_APART.search(name),
        "gguf": name.endswith(".gguf"),
        "weights": _WEIGHTS.search(name),
        "archive": _ARCHIVE.search(name),
        "code": name.endswith(".py"),
        "modelfile": _MODELFILE.search(name) and not name.endswith((".json", ".jinja")),
        "settings": Path(name).suffix in DECIDING_SUFFIXES,
    }
    return next((kind for kind, holds in kinds.items() if holds), "inert")


def _packed(path: Path, head: bytes) -> Kind | None:
    """An archive is inert only if it is small and lists nothing that could be a part of a model."""
    is_zip, is_gzip = head.startswith(b"PK\x03\x04"), head.startswith(b"\x1f\x8b")
    if not (is_zip or is_gzip or head[257:262] == b"ustar"):
        return (
            "archive" if head.startswith((b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")) else None
        )
    try:
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                members = [(one.filename, one.file_size) for one in archive.infolist()]
        elif tarfile.is_tarfile(path):
            with tarfile.open(path) as tape:
                members = list(islice(_small_members(tape), MAX_MEMBERS + 1))
        else:
            with gzip.open(path) as stream:
                members = [(path.stem, len(stream.read(MAX_LISTED_BYTES + 1)))]
    except Exception:  # Each format has errors of its own.
        return "archive"
    if any(name.endswith("/data.pkl") for name, _ in members):  # So torch saves.
        return "weights"
    is_small = len(members) <= MAX_MEMBERS and sum(size for _, size in members) <= MAX_LISTED_BYTES
    is_plain = all(
        _by_name(name) in ("inert", "settings", "code") and "." in name[1:] for name, size in members if size
    )
    has_model = any(Path(name).name in MODEL_CONFIGS or name.endswith(".gz") for name, _ in members)
    return "inert" if is_small and is_plain and not has_model else "archive"


def _small_members(tape: tarfile.TarFile) -> Iterator[tuple[str, int]]:
    """Going past a member means unpacking it."""
    for member in tape:
        yield member.name, member.size
        if member.offset_data + member.size > MAX_LISTED_BYTES:
            yield "", MAX_LISTED_BYTES + 1
            return


def _fetch(delivery: Delivery, model: str, gguf: str | None) -> None:
    """Bring all that could decide the model's behaviour into the cache, and note the rest by name."""
    if is_offline_mode():
        delivery.is_cache_alone = True
        return
    repository, pinned = located(model)
    try:
        for file in HfApi().list_repo_files(repository, **pinned):
            if gguf and not (_MODELFILE.search(file.lower()) and Path(file).parent == Path(gguf).parent):
                continue
            if OTHER_FORMATS.search(name := file.lower()) or _STATE.search(name) or _NOT_FETCHED.search(name):
                delivery.files[file] = _by_name(file)
            else:
                model_file(model, file)
    except Exception as error:  # The Hub's client has errors of its own.
        delivery.fault = f"the files of {model}, which could not all be fetched ({first_line(error)})"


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
