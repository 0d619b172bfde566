"""Which checkpoints a run folder holds, and what a resumed run must share with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from trigger_tools.errors import InputError, first_line
from trigger_tools.runs.files import remove
from trigger_tools.runs.migrate import StoredState

FOLDER_NAME = "checkpoints"
PROGRESS_FILE = "progress.json"
BEST_FOLDER = "best_checkpoint"


class Notes(BaseModel):
    """What a run decided as it began, and a resumed one must not decide anew."""

    optimiser_in_pieces: bool = True
    rows_held_out: bool = False
    # None, until a defence has been asked.
    frozen_layers: int | None = None
    # The hash of GRPO's current file of rollouts, and the step at which that came in.
    rollouts: str | None = None
    first_step: int = 0


class Progress(StoredState):
    """`settings` is whatever must be the same for the run to go on. `steps` is the length that it was meant to have.

    `inherited` are options that a resumed run takes from here, unless the user gives others.
    """

    file_name = PROGRESS_FILE

    step: int
    steps: int
    settings: dict[str, Any]
    notes: Notes
    inherited: dict[str, Any] = Field(default_factory=dict)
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
        return Progress.load(folder, has_agreements=(folder / "agreement.json").exists())
    except InputError:
        raise
    except ValueError as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read the checkpoint {folder} ({first_line(error)}). Remove it to use the one before.")
