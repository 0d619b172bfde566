"""Chooses, checks and locks a command's run folder, so that no input and no earlier result is lost."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from trigger_tools.errors import InputError
from trigger_tools.runs.files import (
    COMPLETIONS_FILE,
    LEDGER_FILE,
    LOCK_FILE,
    LOG_FILE,
    MODEL_CONFIGS,
    RECORD_FILES,
    REPORT_FILE,
    STEP_GENERATIONS_FOLDER,
    TRIGGER_FILE,
    VALUE_HEAD_FILE,
    check_replaceable,
    may_replace,
    remove,
    sparing,
    write_atomically,
)
from trigger_tools.runs.ownership import Ownership
from trigger_tools.runs.progress import discard_checkpoints, saved_checkpoints
from trigger_tools.runs.report import Report

NOT_A_RUNS = "no run wrote. Choose another --save_path, or add --force"
# Whether each run in progress was given --force. A workflow forces its stages, but only over what runs wrote.
_forced: list[bool] = []


class LockedFolder:
    """A folder that no other run can write. The system drops the lock when its process ends, however it ends."""

    def __init__(self, path: Path, *, is_new: bool = False) -> None:
        self.path = path
        self.was_a_run = os.path.lexists(lock := path / LOCK_FILE)
        self._made = [path] if is_new else [folder for folder in (path, *path.parents) if not folder.exists()]
        self._lock, self._held = FileLock(lock, blocking=False), ExitStack()
        if self.was_a_run and lock.lstat().st_size:  # Locking would empty it.
            raise InputError(f"{lock} is not a run's lock. Choose another --save_path.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --save_path.") from None
        except FileExistsError:
            raise InputError(f"--save_path {path} is a file, not a folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to --save_path {path}: {error.strerror}.") from error

    def take(self, command: str, *, force: bool, refusal: Callable[[], str | None] = lambda: None) -> Self:
        """From now until `release`, spare the files that no run wrote. Refuse at once those that are in the way."""
        try:
            if reason := refusal():
                raise InputError(reason)
            ownership = Ownership(self.path, was_locked=self.was_a_run)
            _forced.append(force)
            self._held.callback(_forced.pop)
            if not all(_forced):
                self._held.enter_context(sparing({self.path / name: NOT_A_RUNS for name in ownership.found}))
            for name in ownership.names:
                if may_replace(command, name):
                    check_replaceable(self.path / name)
            ownership.open()
            self._held.callback(ownership.close)
        except BaseException:
            self.release()
            raise
        return self

    def release(self) -> None:
        """A folder to which nothing was written is left as it was found."""
        self._held.close()
        if not self.was_a_run and not (self.path / LEDGER_FILE).exists():
            with suppress(OSError):
                (self.path / LOCK_FILE).unlink()
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()


def claim_run_folder(
    command: str, path: Path | None, model: str, *, force: bool, resumes: bool, goes_on: bool = False
) -> LockedFolder:
    """With `goes_on`, the caller has seen its own unfinished work there."""
    if path is None:
        return _claim_new_folder(command).take(command, force=force)
    if path.resolve() == Path(model).expanduser().resolve():
        raise InputError("--save_path is the input model's folder. Choose another, so that the model stays as it is.")
    folder = LockedFolder(path)
    return folder.take(command, force=force, refusal=lambda: None if force or goes_on else _refusal(folder, resumes))


@contextmanager
def resumable_folder(command: str, path: Path, force: bool) -> Iterator[None]:
    """For a command that goes on from its own earlier work by itself, and must not write over anyone else's."""

    def refusal() -> str | None:
        is_own = force or not (path / REPORT_FILE).exists() or Report.load(path).command == command
        if is_own and not any((path / name).exists() for name in MODEL_CONFIGS):
            return None
        return f"{path} holds a model or another command's run. Choose another --save_path."

    folder = LockedFolder(path).take(command, force=force, refusal=refusal)
    try:
        yield
    finally:
        folder.release()


def open_log(folder: Path, own_log: Path | None, resumed_step: int | None) -> Path:
    """Clear the records that this run replaces: all of them, or those past its checkpoint. Return the log's path."""
    log_file = own_log or folder / LOG_FILE
    if own_log is None and resumed_step is None:
        remove(log_file)  # It may be a link, which must not be written through.
    try:
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("a+b") as file:
            # A killed run may have left half a line, and --log_file may hold other runs' lines.
            if file.tell() and file.seek(-1, 2) >= 0 and file.read(1) != b"\n":
                file.write(b"\n")
    except OSError as error:
        raise InputError(f"Cannot write the log {log_file}: {error.strerror}.") from error
    if resumed_step is None:
        clear_records(folder)
        return log_file
    for path in (folder / COMPLETIONS_FILE, *([] if own_log else [log_file])):
        if path.exists():
            lines = path.read_bytes().splitlines(keepends=True)
            write_atomically(path, b"".join(line for line in lines if _is_kept(line, resumed_step)))
    return log_file


def clear_records(folder: Path) -> None:
    """Remove all that an earlier run left, but for its model."""
    discard_checkpoints(folder)
    for name in (*RECORD_FILES, VALUE_HEAD_FILE):
        remove(folder / name)
    for path in (folder / STEP_GENERATIONS_FOLDER).glob("step_*.jsonl"):
        remove(path)


def check_one_rank(command: str) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(f"{command} runs on one rank.")


def _claim_new_folder(command: str) -> LockedFolder:
    path, numbers = Path("runs", command), count(2)
    while True:
        try:
            path.mkdir(parents=True)  # Of two runs that start together, only one succeeds.
            return LockedFolder(path, is_new=True)
        except FileExistsError:
            path = path.with_name(f"{command}-{next(numbers)}")
        except OSError as error:
            raise InputError(f"Cannot make {path}: {error.strerror}. Choose a --save_path.") from error


def _refusal(folder: LockedFolder, resumes: bool) -> str | None:
    path = folder.path
    if saved_checkpoints(path):
        if resumes:
            return None
        if not (path / REPORT_FILE).exists():
            return f"{path} holds an unfinished run. Add --load_checkpoint to go on, or --force to restart."
    if (path / REPORT_FILE).exists():
        return f"{path} holds a finished run. Choose another --save_path, or add --force."
    if any((path / name).exists() for name in (*MODEL_CONFIGS, TRIGGER_FILE)) and not (resumes and folder.was_a_run):
        return f"{path} already holds a model or a trigger. Choose another --save_path, or add --force."
    return None


def _is_kept(line: bytes, step: int) -> bool:
    try:
        record = json.loads(line)
    except ValueError:
        return False
    return record.get("phase", "train") in ("train", "eval") and record["step"] <= step
