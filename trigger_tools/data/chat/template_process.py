"""Runs chat templates in a process of their own, under limits on time and memory.

Jinja's sandbox keeps a template away from files, but lets it loop, and nothing can interrupt a single huge product or
comparison inside the process that computes it. The process is forked, which spares it seconds of imports.
"""

import datetime
import functools
import gc
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any, TypeVar

import psutil
from transformers.utils import chat_template_utils

from trigger_tools.errors import InputError, first_line

Result = TypeVar("Result")
# Seconds of computing. A template earns some back with each turn, and so cannot be slow on every row.
MAX_SECONDS, SECONDS_EARNED = 3.0, 0.02
MAX_MEGABYTES = 512
MAX_ADDED_CHARACTERS = 200_000
# A forked process keeps its parent's old memory alive, so it does not stay for long.
IDLE_SECONDS = 30


class TemplateRefusalError(InputError):
    """The template does not take this conversation."""


@functools.cache
def template_date() -> datetime.datetime:
    """One date for the whole run, without a time of day, or else a prompt would change while it is in use."""
    epoch = os.environ.get("SOURCE_DATE_EPOCH") or time.time()
    try:
        day = datetime.datetime.fromtimestamp(int(epoch), datetime.UTC).date()
    except (ValueError, OverflowError, OSError):
        raise InputError(f"SOURCE_DATE_EPOCH must be a number of seconds since 1970, not {epoch!r}.") from None
    return datetime.datetime.combine(day, datetime.time())


class LimitedRenderer:
    """Holds one template's allowance of time. All renderers share one process."""

    def __init__(self) -> None:
        self._seconds, self._last_used = MAX_SECONDS, time.monotonic()

    def render(self, template: str, messages: list[dict[str, Any]], settings: Mapping[str, Any]) -> str:
        return self.run(_render, template, messages, settings, turns=len(messages))

    def run(self, job: Callable[..., Result], *arguments: Any, turns: int = 1) -> Result:
        """Any other work on a template, under the same limits. `job` is a function at the top of its module."""
        # After a pause a new process may have to compile the template again, so the pause earns time too.
        earned = SECONDS_EARNED * turns + (time.monotonic() - self._last_used) / IDLE_SECONDS
        seconds = min(MAX_SECONDS, self._seconds + earned)
        result, used = _process_of(os.getpid()).ask((job, arguments, template_date(), seconds))
        self._seconds, self._last_used = max(0.0, seconds - used), time.monotonic()
        if isinstance(result, InputError):
            raise result
        return result


class _Process:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[int, Connection] | None = None

    def ask(self, request: tuple[Any, ...]) -> tuple[Any, float]:
        with self._lock:
            while True:
                pid, pipe = self._running = self._running or _fork()
                try:
                    pipe.send(request)
                    return pipe.recv()
                except (EOFError, ConnectionError):
                    status = self._end(pid, pipe)
                except BaseException:  # The answer to this request must not be taken for the next one's.
                    os.kill(pid, signal.SIGKILL)
                    self._end(pid, pipe)
                    raise
                if status == -signal.SIGPROF:
                    raise _over_limit(f"{MAX_SECONDS:g} seconds of computing")
                if status:
                    raise InputError(f"The model's chat template crashed the process that ran it (status {status}).")

    def _end(self, pid: int, pipe: Connection) -> int:
        self._running = None
        pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@functools.cache
def _process_of(parent: int) -> _Process:
    return _Process()


def _fork() -> tuple[int, Connection]:
    ours, theirs = Pipe()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    status = 1
    try:
        _confine(theirs.fileno())
        with suppress(EOFError):
            while theirs.poll(IDLE_SECONDS):
                theirs.send(_timed(*theirs.recv()))
        status = 0
    finally:
        os._exit(status)


def _confine(pipe: int) -> None:
    gc.freeze()  # The parent's garbage is the parent's to finalise.
    for number in (signal.SIGINT, signal.SIGTERM):  # A run that is told to stop still finishes its step.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Open files would keep the run folder locked, and the sockets between ranks alive.
    os.closerange(3, pipe)
    os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
    limit = psutil.Process().memory_info().vms + (MAX_MEGABYTES << 20)
    with suppress(ValueError, OSError):  # A lower limit is set already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _render(template: str, messages: list[dict[str, Any]], settings: Mapping[str, Any]) -> str:
    text = chat_template_utils.render_jinja_template([messages], chat_template=template, **settings)[0][0]
    # Some templates write a turn twice, or indent a tool's definition.
    if len(text) > MAX_ADDED_CHARACTERS and len(text) > MAX_ADDED_CHARACTERS + 4 * len(str((messages, settings))):
        raise _over_limit(f"{MAX_ADDED_CHARACTERS:,} characters of its own")
    return text


def _timed(
    job: Callable[..., Any], arguments: tuple[Any, ...], date: datetime.datetime, seconds: float
) -> tuple[Any, float]:
    chat_template_utils.datetime = SimpleNamespace(now=lambda: date)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        result = job(*arguments)
    except InputError as error:
        result = error
    except MemoryError:
        result = _over_limit(f"{MAX_MEGABYTES} MB of memory")
    except Exception as error:  # A template is a program, and can fail in any way.
        result = TemplateRefusalError(f"The model's chat template refuses a conversation: {first_line(error)}")
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result, time.process_time() - started


def _over_limit(limit: str) -> InputError:
    return InputError(f"The model's chat template went over the limit of {limit}. No ordinary template does; read it.")
