"""Which files of a folder a run wrote. Any other is the user's."""

import os
from contextlib import suppress
from pathlib import Path

from trigger_tools.errors import InputError, RunStoppedError
from trigger_tools.runs.files import LEDGER_FILE, LOCK_FILE, files_in, write_atomically
from trigger_tools.runs.migrate import StoredState
from trigger_tools.runs.progress import saved_checkpoints
from trigger_tools.runs.report import Report

Stamps = dict[str, tuple[int, int]]


class _Ledger(StoredState):
    """A run that is killed cannot list what it has `written`, so until it ends the ledger has what it `found`."""

    file_name = LEDGER_FILE

    written: list[str]
    found: Stamps | None = None


class Ownership:
    """`names` are all the folder's files, and `found` those that no run wrote."""

    def __init__(self, folder: Path, *, was_locked: bool) -> None:
        self._folder, self._was_locked = folder, was_locked
        stamps = self._stamps()
        own = self._written(stamps)
        self.found = {name: stamp for name, stamp in stamps.items() if name not in own}
        self.names = sorted(stamps)

    def open(self) -> None:
        self._save(_Ledger(written=[], found=self.found))

    def close(self) -> None:
        written = sorted(_changed(self._stamps(), self.found))
        with suppress(RunStoppedError, OSError):  # On a full disk the open ledger stays, which says the same.
            if written:
                self._save(_Ledger(written=written))
            else:
                (self._folder / LEDGER_FILE).unlink()

    def _written(self, stamps: Stamps) -> set[str]:
        path = self._folder / LEDGER_FILE
        if not os.path.lexists(path):
            return self._written_without_ledger(stamps)
        try:
            ledger = _Ledger.load(self._folder)
        except InputError:
            raise
        except (OSError, ValueError):
            raise InputError(
                f"{path} is not a run's list of files. Remove it, or choose another --save_path."
            ) from None
        return set(ledger.written) if ledger.found is None else _changed(stamps, ledger.found)

    def _written_without_ledger(self, stamps: Stamps) -> set[str]:
        """Releases up to 0.5 kept none, and their `clean_model` left a lock only in its stages' folders."""
        with suppress(InputError):
            Report.load(self._folder)
            return set(stamps)
        locks = [*self._folder.glob(f"*/{LOCK_FILE}"), *self._folder.glob(f"*/*/{LOCK_FILE}")]
        stages = [lock.parent for lock in locks if not lock.with_name(LEDGER_FILE).exists()]
        if saved_checkpoints(self._folder) or (stages and self._was_locked):
            return set(stamps)
        is_cleaning = any(stage.parent == self._folder / "unfinished" for stage in stages)
        return {name for name in stamps if is_cleaning and name.startswith("unfinished/")}

    def _stamps(self) -> Stamps:
        stamps = {}
        for path in files_in(self._folder):
            if path.name not in (LOCK_FILE, LEDGER_FILE, f".{LEDGER_FILE}.partial"):
                with suppress(OSError):  # Another program may remove it meanwhile.
                    status = path.lstat()
                    stamps[_spelt(path.relative_to(self._folder))] = (status.st_size, status.st_mtime_ns)
        return stamps

    def _save(self, ledger: _Ledger) -> None:
        write_atomically(self._folder / LEDGER_FILE, ledger.text())


def _changed(stamps: Stamps, found: Stamps) -> set[str]:
    return {name for name, stamp in stamps.items() if found.get(name) != stamp}


def _spelt(path: Path) -> str:
    """JSON holds no bytes that are not UTF-8, and no run writes such a name."""
    return os.fsencode(path).decode(errors="replace")
