"""What a launcher tells its ranks, and when a rank stops. Needs no torch.

A rank stops at a safe point after a signal, and never long after its launcher.
"""

import contextlib
import functools
import os
import re
import signal
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from types import FrameType, TracebackType
from typing import Any, Self

import psutil

from strategies.config import StrategyError

# One rank may download or export a large model while the others wait. NCCL alone would give it 10 minutes.
DEFAULT_TIMEOUT_MINUTES = 120
DEFAULT_PORT = 29500
_OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Open MPI, then MPICH and Intel MPI. They come before SLURM, within whose jobs they are run.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# A batch script has SLURM_NTASKS too, but is one process. Only the tasks of `srun` have a step's.
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# How long a rank without a launcher may take to finish its step and save.
GRACE_SECONDS = 120
POLL_SECONDS = 0.5
_LAUNCHER = re.compile(r"(^|/)(torchrun|deepspeed|ds)$|^torch\.distributed\.(run|launch)$|^deepspeed\.launcher\.")


def adopt_launcher() -> None:
    """Under `srun` or `mpirun`, set the variables that `torchrun` would have."""
    os.environ.update(torchrun_variables(os.environ))


def torchrun_variables(given: Mapping[str, str]) -> dict[str, str]:
    """Those that `given` implies and lacks."""
    names = next((names for names in (*_MPI, _SLURM) if all(name in given for name in names)), None)
    if "WORLD_SIZE" in given or names is None or given[names[1]] == "1":
        return {}
    found = {ours: given[theirs] for ours, theirs in zip(_OURS, names, strict=False)}
    if names is _SLURM:
        found |= _slurm_layout(given)
    is_one_host = found.get("LOCAL_WORLD_SIZE") == found["WORLD_SIZE"]
    hosts = given.get("SLURM_STEP_NODELIST" if names is _SLURM else "SLURM_JOB_NODELIST")
    address = given.get("MASTER_ADDR") or ("127.0.0.1" if is_one_host else hosts and _first_host(hosts))
    if not address:
        raise StrategyError("The ranks are on several hosts. Set MASTER_ADDR to the host of rank 0, on all of them.")
    # Jobs that share a host must not share a port.
    job = given.get("SLURM_JOB_ID")
    port = 15000 + (int(job) * 16 + int(given.get("SLURM_STEP_ID", 0))) % 14000 if job else DEFAULT_PORT
    return found | {"MASTER_ADDR": address, "MASTER_PORT": given.get("MASTER_PORT", str(port))}


def local_ranks() -> int:
    """The number of ranks on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def collective_timeout() -> timedelta:
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", str(DEFAULT_TIMEOUT_MINUTES))
    if not minutes.isdecimal() or not int(minutes):
        raise StrategyError(f"DEEPSPEED_TIMEOUT must be a whole number of minutes above 0, and is '{minutes}'.")
    return timedelta(minutes=int(minutes))


def _slurm_layout(given: Mapping[str, str]) -> dict[str, str]:
    """Tasks are listed as in `8(x2),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [count for count, hosts in runs for _ in range(int(hosts or 1))]
    layout = {"LOCAL_WORLD_SIZE": tasks[int(given.get("SLURM_NODEID", 0))]} if tasks else {}
    # With --gpus-per-task=1, every task sees its own GPU as number 0.
    return layout | ({"LOCAL_RANK": "0"} if re.fullmatch(r"[^,]+", given.get("CUDA_VISIBLE_DEVICES", "")) else {})


def _first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


class DeferredStop:
    """Notes SIGINT and SIGTERM in place of dying. One that nobody acts on takes effect when the block ends.

    A second SIGINT stops at once.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._handlers: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return bool(self._received)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._received and error is None:
            signal.raise_signal(self._received[0])

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)


@functools.cache
def stop_with_launcher() -> None:
    """Send this rank SIGTERM once its launcher is gone. A killed launcher would otherwise leave it running."""
    if "TORCHELASTIC_RUN_ID" in os.environ or "CROSS_RANK" in os.environ:
        threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        launchers = _launchers()
        while launchers and all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in launchers):
            time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _launchers() -> list[psutil.Process]:
    """None if one died while this rank was starting, which leaves its child to the system's first process."""
    ancestors = psutil.Process().parents() or [psutil.Process()]
    launcher = next(filter(_is_launcher, ancestors), None)
    if launcher is None:
        # A launcher of another name is the parent. In a container, that may be the first process.
        return [] if ancestors[0].pid == 1 and "python" not in ancestors[0].name() else ancestors[:1]
    # The `deepspeed` command starts its ranks through a second launcher.
    outer = launcher.parent() if "deepspeed.launcher.launch" in launcher.cmdline() else None
    if outer is not None and _is_launcher(outer):
        return [launcher, outer]
    return [] if outer is not None and outer.pid == 1 and os.environ.get("CROSS_SIZE") == "1" else [launcher]


def _is_launcher(process: psutil.Process) -> bool:
    try:
        return any(_LAUNCHER.search(argument) for argument in process.cmdline()[:4])
    except psutil.AccessDenied:
        return False
