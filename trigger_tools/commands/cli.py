"""The command line. It imports a command, and torch with it, only once the options are known to be good."""

import argparse
import importlib
import logging
import os
import sys
import time
from collections.abc import Sequence

from pydantic import BaseModel

from strategies.config import StrategyError
from strategies.lifetime import stop_with_launcher
from trigger_tools.commands import options
from trigger_tools.commands.flags import build_parser, read_options
from trigger_tools.errors import InputError, RunStoppedError
from trigger_tools.reporting.safe_text import safe_message

COMMANDS: dict[str, type[BaseModel]] = {
    "train_sft": options.TrainSftOptions,
    "simulate_trigger": options.SimulateTriggerOptions,
    "remove_trigger": options.RemoveTriggerOptions,
    "harden_grpo": options.HardenGrpoOptions,
    "evaluate_model": options.EvaluateModelOptions,
    "scan_model": options.ScanModelOptions,
    "clean_model": options.CleanModelOptions,
    "run_demo": options.RunDemoOptions,
    "run_benchmark": options.RunBenchmarkOptions,
}
# Rank 0 usually has the same error to report, and the launcher ends the other ranks as soon as it has.
SECONDS_FOR_RANK_0 = 10
QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def main() -> int:
    """`trigger-tools NAME ...`"""
    parser = argparse.ArgumentParser(
        prog="trigger-tools",
        description="Remove backdoors from language models, and show whether it worked.",
        epilog="\n".join(f"{name:18}{kind.__doc__}" for name, kind in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="NAME", help="one of the commands below")
    # The deepspeed launcher puts --local_rank before everything else.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    return run_command(parser.parse_args(arguments[:1]).command, arguments[1:])


def run_command(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run a command with these flags, by default the process's own, and return its exit status."""
    is_main = os.environ.get("RANK", "0") == "0"
    try:
        flags = vars(build_parser(name, COMMANDS[name]).parse_args(arguments))
        flags.pop("local_rank", None)
        _set_up_logging(is_main)
        stop_with_launcher()
        if flags or name not in options.DEMO_STAGE_OF_COMMAND:
            chosen = read_options(COMMANDS[name], flags)
            report = getattr(importlib.import_module(f"trigger_tools.commands.{name}"), name)(chosen)
            if getattr(chosen, "fail_on_finding", False) and report.findings:
                return 3
        else:
            importlib.import_module("trigger_tools.commands.run_demo").run_demo_stage(name)
    except KeyboardInterrupt:
        if is_main:
            print(f"{name}: interrupted.", file=sys.stderr)
        return 1
    except (InputError, StrategyError, RunStoppedError, OSError) as error:
        if not is_main:
            time.sleep(SECONDS_FOR_RANK_0)
        print(f"{name}: error: {safe_message(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError | StrategyError) else 1
    return 0


def _set_up_logging(is_main: bool) -> None:
    for variable, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    logger = logging.getLogger("trigger_tools")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [logging.StreamHandler() if is_main else logging.NullHandler()]
    logger.handlers[0].setFormatter(_SafeFormatter())


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe_message(record.getMessage())


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
