"""Real ranks, forked from a server that has the libraries loaded, so that a start costs a moment and not ten seconds.

They meet through the variables that a launcher would set. The launchers themselves have tests of their own.
"""

import io
import multiprocessing
import os
import sys
import traceback
from dataclasses import dataclass
from multiprocessing import forkserver

import pytest
import torch

from support.runs import ROOT, free_port

# Only there to end a deadlock.
MAX_SECONDS = 120

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["support.preloaded"])


@dataclass(frozen=True)
class Outcome:
    status: int
    stderr: str = ""
    stdout: str = ""


def fork_ranks(ranks, function, *arguments, seconds=MAX_SECONDS):
    """Call `function`, which returns an exit status, on each rank.

    No launcher ends the others when a rank dies: one that hangs fails the test.
    """
    with pytest.MonkeyPatch.context() as patch:
        # The server is not told this process's path, and passes over a module that it cannot find.
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        forkserver.ensure_running()
    meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    started = []
    for rank in range(ranks):
        environment = meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        receiver, sender = _forks.Pipe(duplex=False)
        process = _forks.Process(target=_rank, args=(function, arguments, environment, sender))
        process.start()
        sender.close()
        started.append((process, receiver))
    try:
        return [_outcome(process, receiver, seconds) for process, receiver in started]
    finally:
        for process, _ in started:
            process.kill()


def assert_succeeded(outcomes):
    assert {outcome.status for outcome in outcomes} == {0}, "\n".join(outcome.stderr[-4000:] for outcome in outcomes)


def _outcome(process, receiver, seconds):
    assert receiver.poll(seconds), "a rank hangs"
    try:
        told = receiver.recv()
    except EOFError:
        told = ()
    process.join(MAX_SECONDS)
    assert process.exitcode is not None, "a rank hangs on its way out"
    return Outcome(process.exitcode, *told)


def _rank(function, arguments, environment, sender):
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
    try:
        sys.exit(function(*arguments))
    except Exception:
        traceback.print_exc()
        raise
    finally:
        sender.send((sys.stderr.getvalue(), sys.stdout.getvalue()))
