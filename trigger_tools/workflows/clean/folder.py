"""The run folder of `clean_model`. Its stages work in a folder of their own, so it holds no model but a cleaned one."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import Field

from trigger_tools.data.readers.reading import BUILTIN
from trigger_tools.errors import InputError
from trigger_tools.models.exporting import STAGING_FOLDER, install_model
from trigger_tools.models.loading.delivery import provenance
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.runs import progress
from trigger_tools.runs.files import (
    GENERATIONS_BEFORE_FILE,
    GENERATIONS_FILE,
    LEDGER_FILE,
    LOCK_FILE,
    LOG_FILE,
    RECORD_FILES,
    REJECTED_FOLDER,
    REPORT_FILE,
    STEP_GENERATIONS_FOLDER,
    publish,
    remove,
    staging,
    write_atomically,
    write_jsonl,
)
from trigger_tools.runs.folders import claim_run_folder, clear_records
from trigger_tools.runs.migrate import StoredState
from trigger_tools.runs.publishing import CARD_FILES, remove_model_card
from trigger_tools.workflows.options import CleanModelOptions

WORK_FOLDER = "unfinished"
RECORDS_FOLDER = "stages"


class Inputs(StoredState):
    """What an unfinished cleaning began with. It goes on by its `method`, if it has one, and repeats `stale_stages`."""

    file_name = "inputs.json"

    hashes: dict[str, str | None]
    method: str | None = None
    stale_stages: list[str] = Field(default_factory=list)


def claim(options: CleanModelOptions, held: ExitStack) -> Path:
    """Lock the run folder. Unfinished work in it goes on, unless --force starts again."""
    resumes = False
    if (path := options.save_path) is not None:
        is_finished = (path / REPORT_FILE).exists()
        resumes = _has_begun(path / WORK_FOLDER) and (options.load_checkpoint or not is_finished)
    held.enter_context(inputs_spared("clean_model", options))
    locked = claim_run_folder(
        "clean_model", path, options.pretrain, force=options.force, resumes=False, goes_on=resumes
    )
    work = locked.path / WORK_FOLDER
    held.callback(locked.release)
    held.callback(lambda: None if _has_begun(work) else remove(work))  # Bad input leaves nothing behind.
    if options.force and not options.load_checkpoint:
        remove(work)
    return locked.path


def copy_model(stage: Path, export: Path, restore: Callable[[Path], list[str]]) -> list[str]:
    """A stage's model without its records. `restore` then works on the copy, and gives warnings."""
    records = shutil.ignore_patterns(
        *CARD_FILES,
        *RECORD_FILES,
        LEDGER_FILE,
        LOCK_FILE,
        STEP_GENERATIONS_FOLDER,
        progress.FOLDER_NAME,
        progress.BEST_FOLDER,
    )
    remove(export)
    with staging(export, f"the model to {export}"):
        shutil.copytree(stage, export, ignore=records)
        return restore(export)


def hand_over(export: Path | None, folder: Path, *, is_rejected: bool) -> None:
    """The folder's top holds this run's model or none, so that no earlier one can be taken for it."""
    for name in (STAGING_FOLDER, REJECTED_FOLDER):
        remove(folder / name)
    remove_model_card(folder)
    if export and not is_rejected:
        export.rename(folder / STAGING_FOLDER)
    else:
        (folder / STAGING_FOLDER).mkdir()
    install_model(folder)
    if export and is_rejected:
        publish(export, folder / REJECTED_FOLDER)


def stage_answers(stage: Path) -> list[dict[str, Any]]:
    path = stage / GENERATIONS_FILE
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def check_inputs(options: CleanModelOptions, suspect: ModelSource, base: ModelSource | None, work: Path) -> Inputs:
    """Finished stages serve only the models and the data that they were given, wherever those files now lie."""
    hashes = {"pretrain": suspect.content_hash(), "base_model": base and base.content_hash()}
    hashes["dataset"] = _data_hash(options.dataset if options.dataset != (BUILTIN,) else ())
    hashes |= {name: _data_hash([getattr(options, name) or ""]) for name in ("eval_dataset", "triggered_dataset")}
    hashes["tools"] = _data_hash([str(options.tools)]) if options.tools else None
    inputs = Inputs.load(work, hashes=hashes) if _has_begun(work) else Inputs(hashes=hashes)
    if changed := [name for name in hashes if inputs.hashes.get(name) != hashes[name]]:
        raise InputError(
            f"The unfinished run in {work.parent} began with another --{changed[0]}, or its files have changed. "
            "`clean_model --force` starts again."
        )
    while inputs.stale_stages:
        remove(work / inputs.stale_stages.pop())
    write_atomically(work / inputs.file_name, inputs.text())
    return inputs


def has_same_weights(suspect: ModelSource, base: ModelSource) -> bool:
    # A folder's files have been hashed already, but on the Hub a commit stands for them.
    own, trusted = (
        dict(one.digests[0]) if Path(one.name).is_dir() else provenance(one.name)["files"] for one in (suspect, base)
    )
    weights = {name: digest for name, digest in own.items() if name.endswith((".safetensors", ".bin", ".gguf"))}
    return bool(weights) and weights.items() <= trusted.items()


def keep_records(stages: Iterable[str], folder: Path, before: list[dict[str, Any]], after: str | None) -> None:
    """`before` are the input model's answers, and `after` is the stage that measured the result."""
    clear_records(folder)  # Those of a run that --force replaces.
    remove(folder / RECORDS_FOLDER)
    names = {name: "after" if name == after else name for name in stages}
    kept = {
        f"{name}/{file}": f"{RECORDS_FOLDER}/{names[name]}/{file}" for name in names for file in (REPORT_FILE, LOG_FILE)
    }
    kept[f"{after}/{GENERATIONS_FILE}"] = GENERATIONS_FILE
    for source, target in kept.items():
        if (path := folder / WORK_FOLDER / source).exists():
            write_atomically(folder / target, path.read_bytes())
    if before:
        write_jsonl(folder / (GENERATIONS_BEFORE_FILE if after else GENERATIONS_FILE), before)


def _has_begun(work: Path) -> bool:
    return (work / "before" / REPORT_FILE).exists() or any(
        (work / name).is_dir() for name in ("scan", "invert", "remove")
    )


def _data_hash(sources: Iterable[str]) -> str:
    """Of each file's or folder's content, or of a Hub name."""
    digest = hashlib.sha256()
    for source in filter(None, sources):
        path = Path(source).expanduser()
        files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        digest.update(b"" if files else source.encode())
        for file in files:
            with file.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()
