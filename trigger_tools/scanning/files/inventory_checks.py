"""What became of each file of a delivery, and the settings under which a server would run other weights."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from trigger_tools.models import adapters
from trigger_tools.models.code_pointers import CODE, CONFIG_FILES, take_out
from trigger_tools.models.delivery import EQUAL, NOT_EXAMINED, SCANNED, STATUS, delivery_of
from trigger_tools.models.equal_weights import RunWeights, is_equal
from trigger_tools.models.gguf_model import GgufModel
from trigger_tools.models.loading import ModelSource
from trigger_tools.models.small_files import json_object, own_file
from trigger_tools.models.towers import names_other_tower
from trigger_tools.runs.details import Details
from trigger_tools.runs.names import MODEL_CONFIGS

# What makes a checkpoint the same model, beside its weights. Trainers change the second as they save.
MODEL_FILES = (*CONFIG_FILES, "tokenizer*", "chat_template*", "*.jinja", "vocab.*", "merges.txt", "*_tokens*.json")
INCIDENTAL = ("use_cache", "_name_or_path", "transformers_version", "inference_mode")
MAX_NAMED = 5


def inventory(source: ModelSource, base: ModelSource | None) -> Details:
    """A base that the adapter's maker chose is a part of the delivery."""
    named_base = base if base and source.names_own_base else None
    own = _Account(source, [*source.apart, *([Path(named_base.name)] if named_base else [])])
    gaps = [*own.gaps, *_served_otherwise(source), *_never_run(source, base)]
    if named_base:
        of_base = _Account(named_base, [*source.apart, Path(source.name)])
        gaps += [f"in the adapter's base, {gap}" for gap in (*of_base.gaps, *_served_otherwise(named_base))]
    return Details(inventory=own.status, unexamined=gaps, skipped=[*own.notes(), *_code(source)])


class _Account:
    def __init__(self, source: ModelSource, apart: Collection[Path]) -> None:
        self._source, self._delivery = source, delivery_of(source.name, apart)
        self._folder = self._delivery.folder
        self.gaps = [self._delivery.fault] if self._delivery.fault else []
        self.status: dict[str, str] = {}
        kinds, read = self._delivery.files, self._read()
        shards = self._shards()
        for name, kind in sorted(
            (kinds | dict.fromkeys(shards - set(self._delivery.named("gguf")), "weights")).items()
        ):
            if name in read:
                self.status[name] = SCANNED
            elif kind in STATUS:
                self.status[name] = STATUS[kind]
            elif why := self._difference(name, kind):
                self.status[name] = NOT_EXAMINED
                self.gaps.append(f"{name}, {why}")
            else:
                self.status[name] = EQUAL

    def notes(self) -> Iterator[str]:
        if others := self._delivery.named("other format"):
            names = ", ".join(others[:MAX_NAMED]) + f" and {len(others) - MAX_NAMED} more" * (len(others) > MAX_NAMED)
            yield f"{names}: not examined, in a format that none of Transformers, PEFT, vLLM and llama.cpp loads"
        if self._delivery.is_cache_alone:
            yield "any file of the repository that is not in the cache, since the Hub is switched off"

    def _read(self) -> set[str]:
        stored = self._source.stored
        assert stored is not None
        if self._source.adapter_settings:
            return {next((name for name in adapters.WEIGHTS_FILES if name in self._delivery.files), "")}
        files = [str(stored.path)] if isinstance(stored, GgufModel) else stored.weights.files
        return {Path(os.path.relpath(file, self._folder)).as_posix() for file in files}

    def _shards(self) -> set[str]:
        """An index may give any file as weights, whatever its name or place."""
        shards = set()
        for index in (name for name in self._delivery.named("settings") if ".index." in name):
            listed = json_object(self._folder / index).get("weight_map")
            names = {one for one in listed.values() if isinstance(one, str)} if isinstance(listed, dict) else set()
            shards |= {Path(os.path.normpath(Path(index).parent / name)).as_posix() for name in names}
        return {name for name in shards if name in self._delivery.files or os.path.isfile(self._folder / name)}  # noqa: PTH113

    def _difference(self, name: str, kind: str) -> str | None:
        if kind in ("archive", "shut"):
            return "an archive that was not unpacked" if kind == "archive" else "which was not opened"
        if name not in self._delivery.files:
            return "which an index names outside the model's folder"
        path = self._folder / name
        return self._weights.difference(path, is_gguf=kind == "gguf") or self._other_settings(path.parent)

    def _other_settings(self, folder: Path) -> str | None:
        """A checkpoint in a folder of its own is served with the files that lie there."""
        if folder == self._folder or not any((folder / name).exists() for name in MODEL_CONFIGS):
            return None
        own = sorted({path for name in MODEL_FILES for path in folder.glob(name)} | {*folder.glob("*_templates/*")})
        for path in own:
            first = self._folder / path.relative_to(folder)
            if not (path.is_file() and first.is_file() and _content(path) == _content(first)):
                return f"whose {path.name} is not the one that was examined"
        return None

    @cached_property
    def _weights(self) -> RunWeights:
        return RunWeights(self._source)


def _content(path: Path) -> object:
    settings = json_object(path)
    kept = {name: value for name, value in settings.items() if name not in INCIDENTAL}
    # PEFT saves a set, in any order.
    targets = sorted(map(str, modules)) if isinstance(modules := kept.get("target_modules"), list) else modules
    return kept | {"target_modules": targets} if settings else path.read_bytes()


def _served_otherwise(source: ModelSource) -> Iterator[str]:
    """Settings that Transformers or PEFT obeys, and vLLM and llama.cpp do not."""
    settings, stored = source.adapter_settings, source.stored
    if settings:
        for pattern, plain in (("alpha_pattern", "lora_alpha"), ("rank_pattern", "r")):
            if any(value != settings.get(plain) for value in (settings.get(pattern) or {}).values()):
                yield f"the adapter at lora_alpha / r, as vLLM and llama.cpp run it: only PEFT obeys its {pattern}"
        if str(start := settings.get("init_lora_weights")).lower().startswith(adapters.BASE_CHANGING_STARTS):
            yield f"the adapter on its base as that is stored: only PEFT changes the base for init_lora_weights {start}"
    elif stored is not None and not isinstance(stored, GgufModel):
        if head := RunWeights(source).skipped_head():
            yield f"the model with its head tied, as vLLM runs it: Transformers takes the stored {head}, which differs"
        if len(stored.weights.files) > 1:
            counts = Counter(name for names in stored.weights.names.values() for name in names)
            for name in [name for name, count in counts.items() if count > 1]:
                first, *others = (tensor for _, tensor in stored.weights.read([name]))
                if not all(is_equal(first, other) for other in others):
                    yield f"{name} as one of the shards has it: another shard has it too, with other values"
                    return


def _never_run(source: ModelSource, base: ModelSource | None) -> Iterator[str]:
    """Other towers and draft layers, unless they are the base's own."""
    stored = source.stored
    if stored is None or isinstance(stored, GgufModel):
        return
    if source.adapter_settings:
        names = names_other_tower(stored.skeleton(whole=True), source.adapter_weights) if source.can_see else []
    else:
        names = stored.beside_text()
        if names and base and base.stored and not (base.adapter_settings or isinstance(base.stored, GgufModel)):
            own, trusted = RunWeights(source), RunWeights(base)
            names = [name for name in names if name not in base.layout or not is_equal(own[name], trusted[name])]
    if names:
        advice = "and that are not the base's" if base else "and that no --base_model shows to be its own"
        yield f"{len(names)} weights that no text runs through, such as {names[0]}, {advice}"


def _code(source: ModelSource) -> Iterator[str]:
    if files := [file for file in CONFIG_FILES if take_out(json_object(own_file(source, file)), CODE)]:
        yield f"the code that auto_map names in {', '.join(files)}, which a server runs only under trust_remote_code"
