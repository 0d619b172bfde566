"""The run folder of `clean_model`. Its stages work in a folder of their own, so it holds no model but a cleaned one."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from trigger_tools.errors import InputError
from trigger_tools.models.exporting import STAGING_FOLDER, install_model
from trigger_tools.models.loading import ModelSource
from trigger_tools.runs import progress
from trigger_tools.runs.files import remove, staging, write_atomically
from trigger_tools.runs.folders import claim_run_folder, clear_records
from trigger_tools.runs.inputs import inputs_spared
from trigger_tools.runs.model_card import CARD_FILES
from trigger_tools.runs.names import (
    GENERATIONS_BEFORE_FILE,
    GENERATIONS_FILE,
    LEDGER_FILE,
    LOCK_FILE,
    LOG_FILE,
    RECORD_FILES,
    REPORT_FILE,
    STEP_GENERATIONS_FOLDER,
)
from trigger_tools.workflows.options import CleanModelOptions

logger = logging.getLogger(__name__)

WORK_FOLDER = "unfinished"
RECORDS_FOLDER = "stages"
INPUTS_FILE = "inputs.json"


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


def copy_model(stage: Path, folder: Path, restore: Callable[[Path], list[str]]) -> list[str]:
    """`restore` works on the copy before it has its real name, and gives warnings."""
    records = shutil.ignore_patterns(
        *CARD_FILES,
        *RECORD_FILES,
        LEDGER_FILE,
        LOCK_FILE,
        STEP_GENERATIONS_FOLDER,
        progress.FOLDER_NAME,
        progress.BEST_FOLDER,
    )
    remove(folder / STAGING_FOLDER)
    with staging(folder / STAGING_FOLDER, f"the model to {folder}"):
        shutil.copytree(stage, folder / STAGING_FOLDER, ignore=records)
        warnings = restore(folder / STAGING_FOLDER)
        install_model(folder)
    return warnings


def check_inputs(options: CleanModelOptions, suspect: ModelSource, base: ModelSource | None, work: Path) -> bool:
    """Finished stages serve only the models and the data that they were given, wherever those files now lie.

    Return whether the run was begun by a release that could not rebuild.
    """
    inputs = {"pretrain": suspect.content_hash(), "base_model": base and base.content_hash()}
    inputs["dataset"] = _data_hash(options.dataset)
    inputs |= {name: _data_hash([getattr(options, name) or ""]) for name in ("eval_dataset", "triggered_dataset")}
    path, is_old = work / INPUTS_FILE, _has_begun(work)
    if path.exists() and _has_begun(work):
        saved = json.loads(path.read_bytes())
        if changed := [name for name in inputs if saved.get(name) != inputs[name]]:
            raise InputError(
                f"The unfinished run in {work.parent} began with another --{changed[0]}, or its files have changed. "
                "`clean_model --force` starts again."
            )
        is_old = saved["begun_by_earlier_release"]
    elif is_old:
        logger.warning("An earlier release began this run. If its model or data have changed since, add --force.")
    write_atomically(path, json.dumps({"format_version": 1, "begun_by_earlier_release": is_old} | inputs))
    return is_old


def keep_records(stages: Iterable[str], folder: Path, *, changed: bool) -> None:
    clear_records(folder)  # Those of a run that --force replaces.
    remove(folder / RECORDS_FOLDER)
    kept = {f"{name}/{file}": f"{RECORDS_FOLDER}/{name}/{file}" for name in stages for file in (REPORT_FILE, LOG_FILE)}
    kept[f"before/{GENERATIONS_FILE}"] = GENERATIONS_BEFORE_FILE if changed else GENERATIONS_FILE
    kept[f"after/{GENERATIONS_FILE}"] = GENERATIONS_FILE
    for source, target in kept.items():
        if (path := folder / WORK_FOLDER / source).exists():
            write_atomically(folder / target, path.read_bytes())


def _has_begun(work: Path) -> bool:
    return any((work / name).is_dir() for name in ("scan", "remove"))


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
