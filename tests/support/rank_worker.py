"""Runs a list of commands on every rank of one launch, which spares the tests a start-up for each."""

import gc
import json
import sys
from pathlib import Path

from strategies import config
from trigger_tools.commands.cli import run_command
from trigger_tools.models import head


def run_commands(commands):
    # Otherwise ZeRO-3 keeps a tiny model whole on every rank, and hides ranks that fall out of step.
    config.ZERO3_SIZES.update(dict.fromkeys(config.ZERO3_SIZES, 0))
    head.CHUNK_ELEMENTS = 2000  # Ranks then need different numbers of chunks.
    for command, arguments in commands:
        gc.freeze()
        if status := run_command(command, arguments):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(run_commands(json.loads(Path(sys.argv[-1]).read_text())))
