"""Every file that came with a model, and what kind of thing each one is, by its content where a name could lie."""

import gzip
import os
import re
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from huggingface_hub import HfApi, is_offline_mode

from trigger_tools.errors import first_line
from trigger_tools.models.model_files import DECIDING_SUFFIXES, find_gguf, gguf_repository, hub_snapshot, model_file
from trigger_tools.models.revisions import located
from trigger_tools.runs.names import MODEL_CONFIGS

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
