"""Which checkpoints a run folder holds, and what a resumed run must share with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from trigger_tools.errors import InputError, first_line
from trigger_tools.runs.files import remove

FORMAT_VERSION = 1
FOLDER_NAME = "checkpoints"
PROGRESS_FILE = "progress.json"
BEST_FOLDER = "best_checkpoint"


class Progress(BaseModel):
    """`settings` is whatever must be the same for the run to go on. `steps` is the length that it was meant to have."""

    format_version: int = FORMAT_VERSION
    step: int
    steps: int
    settings: dict[str, Any]
    notes: dict[str, Any] = {}
    held_out_reward: float | None = None

    def refuse_changes(self, settings: Mapping[str, Any]) -> None:
        changed = [
            f"{name} was {value!r} and is now {settings[name]!r}"
            for name, value in self.settings.items()
            if settings.get(name, value) != value
        ]
        if changed:
            raise InputError(f"--load_checkpoint needs the settings of the saved run, but {'; '.join(changed)}.")


def saved_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first."""
    folders = (path.parent for path in (run_folder / FOLDER_NAME).glob(f"step_*/{PROGRESS_FILE}"))
    numbered = {int(number): f for f in folders if (number := f.name.removeprefix("step_")).isdigit()}
    return [numbered[step] for step in sorted(numbered)]


def discard_checkpoints(run_folder: Path) -> None:
    best = [path.parent for path in run_folder.glob(f"{BEST_FOLDER}/{PROGRESS_FILE}")]  # Other trainers use the name.
    for folder in (*saved_checkpoints(run_folder), run_folder / FOLDER_NAME / "partial", *best):
        remove(folder)


def saved_progress(run_folder: Path) -> Progress | None:
    """That of the newest checkpoint."""
    return progress_in(folders[-1]) if (folders := saved_checkpoints(run_folder)) else None


def progress_in(folder: Path) -> Progress:
    try:
        progress = Progress.model_validate_json((folder / PROGRESS_FILE).read_bytes())
    except ValidationError as error:
        raise damaged(folder, error) from error
    if progress.format_version > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer trigger-tools. Upgrade to resume it.")
    return progress


def damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read the checkpoint {folder} ({first_line(error)}). Remove it to use the one before.")
