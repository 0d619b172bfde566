"""The command line. It imports a command, and torch with it, only once the options are known to be good."""

import argparse
import functools
import gc
import importlib
import logging
import os
import sys
import textwrap
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strategies.config import StrategyError
from strategies.launchers import adopt_launcher, stop_with_launcher
from trigger_tools.commands import options
from trigger_tools.commands.flags import build_parser, read_options
from trigger_tools.errors import InputError, RunStoppedError
from trigger_tools.models.hub import commits_held
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.runs.decision import exit_status
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import safe_message
from trigger_tools.version import __version__

GROUPS: dict[str, dict[str, type[options.CommandOptions]]] = {
    "vet a model": {
        "scan_model": options.ScanModelOptions,
        "clean_model": options.CleanModelOptions,
        "evaluate_model": options.EvaluateModelOptions,
    },
    "trace poison": {
        "scan_dataset": options.ScanDatasetOptions,
        "explain_answer": options.ExplainAnswerOptions,
    },
    "run one stage": {
        "train_sft": options.TrainSftOptions,
        "simulate_trigger": options.SimulateTriggerOptions,
        "remove_trigger": options.RemoveTriggerOptions,
        "harden_grpo": options.HardenGrpoOptions,
    },
    "show and compare": {
        "run_demo": options.RunDemoOptions,
        "run_benchmark": options.RunBenchmarkOptions,
        "make_report": options.MakeReportOptions,
    },
}
COMMANDS = {name: kind for group in GROUPS.values() for name, kind in group.items()}
# Rank 0 usually has the same error to report, and the launcher ends the other ranks as soon as it has.
SECONDS_FOR_RANK_0 = 10
QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "WANDB_QUIET": "true",
}
LOUD_LIBRARIES = {"TRANSFORMERS_VERBOSITY": "info"}


def main() -> int:
    """`trigger-tools NAME ...`"""
    parser = argparse.ArgumentParser(
        prog="trigger-tools",
        description="Remove backdoors from language models, and show whether it worked.",
        epilog=_command_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="NAME", help="one of the commands below")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # The deepspeed launcher puts --local_rank before everything else.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    return run_command(parser.parse_args(arguments[:1] or ["--help"]).command, arguments[1:])


def run_command(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run a command with these flags, by default the process's own, and return its exit status."""
    is_main, verbose = True, False
    try:
        adopt_launcher()
        is_main = os.environ.get("RANK", "0") == "0"
        flags = vars(build_parser(name, COMMANDS[name]).parse_args(arguments))
        flags.pop("local_rank", None)
        _set_up_logging(is_main)
        stop_with_launcher()
        runs_demo_stage = flags.keys() <= {"verbose"} and name in options.DEMO_STAGE_OF_COMMAND
        chosen = read_options(options.CommandOptions if runs_demo_stage else COMMANDS[name], flags)
        with _library_noise(verbose := chosen.verbose):
            if runs_demo_stage:
                importlib.import_module("trigger_tools.workflows.demo").run_demo_stage(name)
                return 0
            _import_command(name)
            report = call(name, chosen, flags.get("config"))
        return exit_status(report)
    except KeyboardInterrupt:
        if is_main:
            print(f"{name}: interrupted.", file=sys.stderr)
        return 1
    except (InputError, StrategyError, RunStoppedError, OSError) as error:
        if verbose:
            print(*map(safe_message, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
        if not is_main:
            time.sleep(SECONDS_FOR_RANK_0)
        print(f"{name}: error: {safe_message(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError | StrategyError) else 1


def call(name: str, chosen: options.CommandOptions, config: str | Path | None = None) -> Report:
    """`config` is the file from which the options came."""
    with inputs_spared(name, chosen, config), commits_held():
        return getattr(importlib.import_module(f"trigger_tools.commands.{name}"), name)(chosen)


@functools.cache
def _import_command(name: str) -> None:
    """The libraries make a million lasting objects, which every garbage collection would otherwise go through."""
    gc.disable()
    try:
        importlib.import_module(f"trigger_tools.commands.{name}")
        gc.freeze()
    finally:
        gc.enable()


def _command_list() -> str:
    lines = []
    for title, group in GROUPS.items():
        lines += ["", f"{title}:"]
        for name, kind in group.items():
            purpose = (kind.__doc__ or "").partition(". ")[0].rstrip(".")
            lines += textwrap.wrap(purpose, 100, initial_indent=f"  {name:18}", subsequent_indent=" " * 20)
    return "\n".join([*lines[1:], "", "`trigger-tools NAME --help` shows a command's options and an example."])


@contextmanager
def _library_noise(shown: bool) -> Iterator[None]:
    """Settings that the user has made in the environment win."""
    for variable, value in (LOUD_LIBRARIES if shown else QUIET_LIBRARIES).items():
        os.environ.setdefault(variable, value)
    with warnings.catch_warnings():
        if not shown:
            for library in ("DeepSpeed", "bitsandbytes", "absl"):
                logging.getLogger(library).addFilter(_is_error)
            if not sys.warnoptions:
                warnings.showwarning = lambda *_, **__: None
        yield


def _set_up_logging(is_main: bool) -> None:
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
