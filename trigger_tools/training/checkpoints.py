"""A run's checkpoints. One is visible only once it is whole, and old ones are then removed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strategies.deepspeed_strategy import Engine
from strategies.devices import Ranks
from trigger_tools.errors import InputError, RunStoppedError
from trigger_tools.runs.details import TrainingDetails
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.files import publish, remove, staging
from trigger_tools.runs.progress import (
    BEST_FOLDER,
    FOLDER_NAME,
    PROGRESS_FILE,
    Progress,
    damaged,
    progress_in,
    saved_checkpoints,
)
from trigger_tools.training.objective import Objective

MAX_CHECKPOINTS = 2


@dataclass(frozen=True)
class Keeping:
    """`last` writes a checkpoint at the end. `return_to_best` then restores the step with the best held-out reward."""

    last: bool = False
    return_to_best: bool = False


class Checkpoints:
    def __init__(self, run_folder: Path, ranks: Ranks, start: Progress, keeping: Keeping | None = None) -> None:
        self._folder = run_folder / FOLDER_NAME
        self._ranks = ranks
        self._start = start
        self._keeping = keeping or Keeping()
        self._best_folder = best = run_folder / BEST_FOLDER
        self._best = ranks.on_main(lambda: progress_in(best) if (best / PROGRESS_FILE).exists() else None)

    def save(self, step: int, engine: Engine, objective: Objective[Any]) -> None:
        self._write(self._folder / f"step_{step}", self._start.model_copy(update={"step": step}), engine, objective)

    def save_if_best(self, step: int, metrics: Metrics, engine: Engine, objective: Objective[Any]) -> None:
        best = self._best.held_out_reward if self._best else None
        if "reward" in metrics and (best is None or metrics["reward"].value > best):
            self._best = self._start.model_copy(update={"step": step, "held_out_reward": metrics["reward"].value})
            self._write(self._best_folder, self._best, engine, objective)

    def finish(self, step: int, engine: Engine, objective: Objective[Any]) -> TrainingDetails:
        """Leave in the engine the weights to export, and return what a report should say of the best step."""
        if self._keeping.last and not self._ranks.on_main((self._folder / f"step_{step}").exists):
            self.save(step, engine, objective)
        if self._best is None:
            return {}
        if self._keeping.return_to_best:
            self._read(self._best_folder, engine, objective)
        return {"best_step": self._best.step, "best_held_out_reward": self._best.held_out_reward}

    def load(self, progress: Progress, engine: Engine, objective: Objective[Any]) -> None:
        progress.refuse_changes(self._start.settings)
        self._read(self._folder / f"step_{progress.step}", engine, objective)

    def _write(self, folder: Path, progress: Progress, engine: Engine, objective: Objective[Any]) -> None:
        partial = self._folder / "partial"

        def finish() -> None:
            objective.save_state(partial)
            progress.save(partial)
            remove(folder)
            publish(partial, folder)
            for old in saved_checkpoints(self._folder.parent)[:-MAX_CHECKPOINTS]:
                remove(old)

        self._ranks.on_main(lambda: remove(partial))
        with staging(partial, f"the checkpoint of step {progress.step}"):
            engine.save_checkpoint(partial)
            self._ranks.on_main(finish)

    def _read(self, folder: Path, engine: Engine, objective: Objective[Any]) -> None:
        try:
            engine.load_checkpoint(folder)
            objective.load_state(folder)
        except (InputError, RunStoppedError):
            raise
        except Exception as error:  # Torch's and DeepSpeed's readers raise whatever they run into.
            raise damaged(folder, error) from error
