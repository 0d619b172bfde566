"""Runs a command on real ranks, one of which meets a signal or a full disk at a chosen write."""

import itertools
import os
import re
import resource
import sys
from dataclasses import dataclass

from support.forks import fork_ranks
from support.runs import flags
from trigger_tools.commands import cli

FULL_DISK = "full disk"
_CHANGE = "change to the folder: "


@dataclass(frozen=True)
class Fault:
    """`kind` is a signal or FULL_DISK. It strikes just before the rank's change to the run folder with this number."""

    kind: object
    change: int
    rank: int = 0


def run_ranks(command, folder, options, ranks=1, fault=None):
    return fork_ranks(ranks, _run, command, folder, options, fault)


def changes(outcome):
    """What a rank did to its run folder, in order."""
    return re.findall(f"{_CHANGE}(.*)", outcome.stdout)


def _run(command, folder, options, fault):
    cli.SECONDS_FOR_RANK_0 = 0
    is_struck, numbers = fault and fault.rank == int(os.environ.get("RANK", 0)), itertools.count()

    def on_event(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")):
            return
        # `rmtree` names files relative to their folder.
        if str(arguments[0]).startswith(str(folder)) or (event == "os.remove" and arguments[1] != -1):
            print(f"{_CHANGE}{event} {str(arguments[0]).removeprefix(str(folder))}")
            if is_struck and next(numbers) == fault.change:
                _strike(fault.kind)

    sys.addaudithook(on_event)
    return cli.run_command(command, flags(**options, save_path=folder))


def _strike(kind):
    if kind == FULL_DISK:
        # Unlike a small file system, this needs no root. A write past the limit fails part-way, as on a full disk.
        sys.dont_write_bytecode = True  # Python would keep the part that it could write.
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    else:
        os.kill(os.getpid(), kind)
