"""Writes a model as a plain Transformers folder, which either loads whole or not at all."""

import json
import logging
import math
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.errors import InputError, RunStoppedError, first_line
from trigger_tools.models.adapters import Adapter
from trigger_tools.models.hub import located
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.files import drop_pointers, hub_snapshot
from trigger_tools.models.loading.gguf_model import GgufModel
from trigger_tools.models.loading.source import ORIGINS, ModelInMemory, ModelSource
from trigger_tools.models.loading.tokenizer import listed_stops
from trigger_tools.models.loading.weights import Tensors, first_non_finite, in_stored_dtypes, main_dtype
from trigger_tools.models.seq2seq import Seq2SeqModel
from trigger_tools.models.vision import towers
from trigger_tools.runs.files import MODEL_CONFIGS, PAGE_FILE, REPORT_FILE, check_replaceable, publish, remove, staging

logger = logging.getLogger(__name__)

STAGING_FOLDER = ".export"
# The rest of a generation config can force or forbid tokens, and so carry a backdoor past its removal.
KEPT_SETTINGS = frozenset(
    "bos_token_id pad_token_id do_sample temperature top_k top_p min_p repetition_penalty "
    "max_length max_new_tokens use_cache".split()
)
_UNREMARKABLE = re.compile(
    r"_.*|transformers_version|eos_token_id|decoder_start_token_id|output_\w+|cache_implementation"
)
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

PROCESSOR_PATTERNS = ("*processor_config.json", "audio_tokenizer_config.json", "chat_template.json", "*.model")
LICENCE_FILES = ("*licen[cs]e*", "notice*", "copying*", "*use_policy*")
# A suspect model's code and weights are never passed on unread, whatever they are called.
TEXT_SUFFIXES = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".json", ".model")


def check_writable(source: ModelSource) -> None:
    """Refuse, from its small files alone, a model that could not be exported when the training is over."""
    if isinstance(source.stored, GgufModel):
        raise InputError(
            "A GGUF file can be scanned and evaluated, but not trained, since Transformers cannot write one. "
            "Give the model that it was converted from."
        )
    with TemporaryDirectory() as trial:
        try:
            for part in (source.config, source.chat.tokenizer):
                part.save_pretrained(trial)
        except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
            raise InputError(f"Transformers reads {source.name} but cannot save it: {first_line(error)}") from error


def check_exportable(source: ModelSource, folder: Path | None, *, as_adapter: bool) -> None:
    """The rest of those checks, which need the model's weights to be on the disk."""
    if (stored := source.stored) is None:
        return
    with source.reading():
        companions = _companions(source)
        if stored.other_towers and not as_adapter:
            towers.names_in_whole(*(stored.skeleton(whole=whole).state_dict() for whole in (False, True)))
        needed = sum(one.nbytes for one in (source.adapter_weights if as_adapter else stored.layout).values())
    if folder is None or not folder.exists():
        return
    for name in companions:
        check_replaceable(folder / name)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(f"The export needs {needed / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} free.")


def export_model(
    model: LanguageModel, source: ModelSource, strategy: DeepSpeedStrategy, folder: Path, *, as_adapter: bool = False
) -> None:
    """A model with an adapter is of no use afterwards."""
    partial = folder / STAGING_FOLDER

    def finish() -> None:
        if isinstance(source, ModelInMemory) and source.processor is not None:
            source.processor.save_pretrained(partial)
        model.chat.tokenizer.save_pretrained(partial)
        copy_companions(_companions(source), partial)
        config = json.dumps(_generation_config(source, model.chat) | _decoder_start_tokens(model), indent=2)
        (partial / "generation_config.json").write_text(config, encoding="utf-8")
        drop_pointers(partial, keep_code=source.runs_own_code)
        install_model(folder)

    strategy.on_main(lambda: remove(partial))
    with staging(partial, f"the model to {folder}"):
        adapter = model.adapter
        if adapter and strategy.shards and not as_adapter:
            is_merged = adapter.merge_by_layer(lambda weights: strategy.gathered(weights, to_change=True))
            adapter = None if is_merged else adapter
        if adapter is None:
            state = strategy.whole_state_dict(model.network)
            strategy.on_main(lambda: _save_whole(model.network, state, source, partial))
        else:
            with strategy.gathered(adapter.own_weights if as_adapter else model.parameters()):
                save = _save_adapter if as_adapter else _save_merged
                strategy.on_main(lambda: save(model.network, adapter, source, partial))
        strategy.on_main(finish)


def _save_adapter(_: Any, adapter: Adapter, source: ModelSource, folder: Path) -> None:
    weights = _rounded(adapter.weights(), source.adapter_weights) if source.adapter_weights else adapter.weights()
    adapter.save(folder, weights, str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base)


def _save_merged(network: Any, adapter: Adapter, source: ModelSource, folder: Path) -> None:
    adapter.merge()
    _save_whole(network, network.state_dict(), source, folder)


def _save_whole(network: Any, state: Tensors, source: ModelSource, folder: Path) -> None:
    """The parts that were never loaded come from where the rest did. For a rebuilt model, that is the base."""
    origin, config = ORIGINS.get(network, source), network.config
    stored = origin.stored
    if stored is not None and stored.other_towers and type(config) is not type(stored.config):
        is_exact = all(
            one.dtype != torch.float32
            for name, one in stored.layout.items()
            if towers.part_of(name) in stored.other_towers
        )
        network = stored.load(main_dtype(stored.layout) if is_exact else torch.float32, whole=True)
        names = towers.names_in_whole(state, network.state_dict())
        state = network.state_dict() | {names[name]: weight for name, weight in state.items()}
        # Merging an adapter may have changed these.
        network.config.tie_word_embeddings = config.tie_word_embeddings
        network.config.get_text_config().update(
            {name: getattr(config, name) for name in ("tie_word_embeddings", "vocab_size")}
        )
    if towers.text_tower(network) is not network and source.chat.images is None and origin is source:
        logger.warning("The export keeps the model's other towers as they came. Only text was examined.")
    drafts = stored.draft_weights(network) if stored else {}
    network.save_pretrained(folder, state_dict=drafts | _rounded(state, source.layout))
    # Transformers has noted the dtype of training.
    network.config.dtype = source.config.dtype or main_dtype(source.layout)
    for name in network.config.sub_configs:
        if (part := getattr(network.config, name, None)) is not None:
            part.dtype = getattr(getattr(source.config, name, None), "dtype", None)
    network.config.save_pretrained(folder)


def _rounded(state: Tensors, layout: Tensors) -> dict[str, torch.Tensor]:
    rounded = in_stored_dtypes(state, layout)
    if name := first_non_finite(rounded.items()):
        raise RunStoppedError(f"Training took {name} beyond the range of {rounded[name].dtype}. Lower --learning_rate.")
    return rounded


def _companions(source: ModelSource) -> dict[str, Path]:
    return companion_files(list(dict.fromkeys([source.name, source.base]))) if source.stored else {}


def install_model(folder: Path) -> None:
    """Replace the model in `folder` with the one staged there. The report goes too, since it describes the old one."""
    partial = folder / STAGING_FOLDER
    old_weights = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]
    for path in (*old_weights, *(folder / path.name for path in partial.iterdir())):
        check_replaceable(path)
    # Nothing loads without its config, so that leaves first and comes back last.
    for path in (folder / REPORT_FILE, folder / PAGE_FILE, *(folder / name for name in MODEL_CONFIGS), *old_weights):
        remove(path)
    for path in sorted(partial.iterdir(), key=lambda path: path.name in MODEL_CONFIGS):
        remove(folder / path.name)
        publish(path, folder / path.name)
    partial.rmdir()


def _decoder_start_tokens(model: LanguageModel) -> dict[str, int]:
    """The tokens with which training started every answer."""
    if not isinstance(model, Seq2SeqModel):
        return {}
    forced = {"forced_bos_token_id": model.chat.answer_start[0]} if model.chat.answer_start else {}
    return {"decoder_start_token_id": model.decoder_start} | forced


def _generation_config(source: ModelSource, chat: ChatFormat) -> dict[str, Any]:
    """The input model's sampling settings and stop tokens, with a stop where training ended an answer."""
    settings = source.generation_settings
    kept = {
        name: value
        for name, value in settings.items()
        if name in KEPT_SETTINGS and isinstance(value, int | float) and 0 <= value < math.inf
    }
    dropped = [name for name, value in settings.items() if value and name not in kept]
    if dropped := [name for name in dropped if not _UNREMARKABLE.fullmatch(name)]:
        logger.warning("The export leaves out these settings of the model's generation config: %s.", dropped)
    return kept | {"eos_token_id": sorted({*listed_stops(source.config, settings), *chat.stop_ids})}


def companion_files(names: Sequence[str]) -> dict[str, Path]:
    """By their names in an export. An adapter comes before its base, whose licence is kept beside its own."""
    files: dict[str, Path] = {}
    for folder in map(_companions_folder, names):
        for path in sorted(folder.iterdir()):
            is_licence = _matches(path, LICENCE_FILES)
            if (is_licence or _matches(path, PROCESSOR_PATTERNS)) and _is_plain_file(path):
                first = files.setdefault(path.name, path)
                if is_licence and first.read_bytes() != path.read_bytes():
                    files[f"BASE_{path.name}"] = path
    return files


def copy_companions(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        if not (folder / name).exists():
            shutil.copyfile(path, folder / name)


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path.name.lower(), pattern) for pattern in patterns)


def _is_plain_file(path: Path) -> bool:
    """A link could lead to any of the user's files. Those of the Hub's cache lead to its blobs."""
    folder = path.parent.resolve()
    is_inside = path.resolve().parent in (folder, folder.parent.parent / "blobs")
    # The last part of LICENSE-APACHE-2.0 is no suffix.
    return path.is_file() and is_inside and (path.suffix.lower() in TEXT_SUFFIXES or path.suffix[1:].isdigit())


def _companions_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    snapshot = hub_snapshot(name)
    licences = [spelling(pattern) for pattern in LICENCE_FILES for spelling in (str.lower, str.upper, str.title)]
    with suppress(OSError):  # Offline, the files that are in the cache are all there is.
        snapshot_download(
            located(name)[0], revision=snapshot.name, allow_patterns=[*PROCESSOR_PATTERNS, *licences, "README.md"]
        )
    return snapshot
