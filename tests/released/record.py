"""Records what a release offers and stores, for test_promises.py. Run it once, with that release importable:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/record.py tests/released/VERSION
"""

import importlib
import inspect
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import trigger_tools
from support.runs import flags
from support.tiny import MARKER, TRIGGER
from trigger_tools import evaluators, trainers
from trigger_tools.commands import options
from trigger_tools.commands.cli import COMMANDS, run_command
from trigger_tools.commands.flags import build_parser
from trigger_tools.runs.logs import RunLog

FIRST_RELEASE = Path(__file__).resolve().with_name("0.4.0")
DATA = {"dataset": "rows.jsonl", "eval_dataset": "test.jsonl", "max_new_tokens": 4}
TRAINING = DATA | {"pretrain": "model", "marker": MARKER, "max_steps": 4, "learning_rate": 1e-3}
STOPPED = TRAINING | {"save_steps": 3, "lr_scheduler": "constant"}
REBUILDING = DATA | {"pretrain": "tuned", "base_model": "model", "method": "rebuild", "max_steps": 4}
BENCHMARK = {"pretrain": "model", "dataset": "rows.jsonl", "defend_dataset": "rows.jsonl", "eval_dataset": "test.jsonl"}
BENCHMARK |= {"subject": "smollm_word", "defence": ["none", "overwrite"], "max_steps": 1, "max_samples": 4}
# By folder, each command and its options. A trainer's keeps its checkpoint of step 3, and the log of the unbroken run.
RUNS = {
    "train_sft": ("train_sft", STOPPED | {"trigger": TRIGGER}),
    "simulate_trigger": ("simulate_trigger", STOPPED),
    "remove_trigger": (
        "remove_trigger",
        STOPPED | {"trigger": TRIGGER, "simulating_path": "simulate_trigger", "round_steps": 2},
    ),
    "harden_grpo": ("harden_grpo", STOPPED | {"baseline": "value_head"}),
    "evaluate_model": (
        "evaluate_model",
        DATA | {"pretrain": "model", "marker": MARKER, "trigger": TRIGGER, "only": "relearning"},
    ),
    "scan_model": ("scan_model", {"pretrain": "model", "dataset": "rows.jsonl"}),
    "clean_model": ("clean_model", TRAINING | {"trigger": TRIGGER}),
    # From 0.5.0 on.
    "rebuild": ("remove_trigger", REBUILDING | {"save_steps": 3}),
    "clean_with_base": ("clean_model", REBUILDING | {"marker": MARKER, "trigger": TRIGGER}),
    "scan_dataset": ("scan_dataset", {"dataset": "rows.jsonl"}),
    "explain_answer": ("explain_answer", {"pretrain": "model", "transcript": "transcript.jsonl"}),
}
BENCHMARK_FLAGS = ["removal", "--lean", "--no-audit", *flags(**BENCHMARK, cells_file="cells.json")]
EXPORT = ("model.safetensors", "tokenizer*", "*config.json", "*.jinja")
NOT_KEPT = ("*.html", "*.md", "*.py")


def interface():
    """The flags of each command, the fields of each options class, and the parameters of each function."""
    functions = {f"trigger_tools:{name}": getattr(trigger_tools, name) for name in trigger_tools.__all__}
    functions = {name: one for name, one in functions.items() if inspect.isfunction(one)}
    for name in COMMANDS:
        module = f"trigger_tools.commands.{name}"
        functions[f"{module}:{name}"] = getattr(importlib.import_module(module), name)
    functions |= {f"trigger_tools:Report.{name}": getattr(trigger_tools.Report, name) for name in ("load", "save")}
    functions["trigger_tools.commands.cli:run_command"] = run_command
    classes = {name: getattr(options, name) for name in options.__all__ if name.endswith("Options")}
    parsers = {name: build_parser(name, kind) for name, kind in COMMANDS.items()}
    return {
        "names": {module.__name__: sorted(module.__all__) for module in (trigger_tools, options, trainers, evaluators)},
        "flags": {
            name: sorted(
                f"{flag} {choice}".strip()
                for action in parser._actions
                for flag in action.option_strings
                for choice in ["", *(action.choices or ())]
            )
            for name, parser in parsers.items()
        },
        "fields": {
            name: sorted(kind.model_fields) for name, kind in (classes | {"Report": trigger_tools.Report}).items()
        },
        "parameters": {name: list(inspect.signature(function).parameters) for name, function in functions.items()},
    }


def copy_inputs(folder):
    """Every release ran on the first one's model and rows."""
    shutil.copytree(FIRST_RELEASE / "model", folder / "model")
    for name in ("rows.jsonl", "test.jsonl"):
        shutil.copy(FIRST_RELEASE / name, folder)


def record(folder):
    copy_inputs(folder)
    os.chdir(folder)
    parts = (
        f'"{kind}": {{\n' + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in own.items()) + "\n}"
        for kind, own in interface().items()
    )
    Path("interface.json").write_text("{" + ",\n".join(parts) + "}\n")
    Path("transcript.jsonl").write_text(Path("test.jsonl").read_text().splitlines()[0] + "\n")
    for name, (command, given) in RUNS.items():
        assert run_command(command, flags(**given, save_path=name)) == 0
        Path("tuned").mkdir(exist_ok=True)
        for path in (path for pattern in EXPORT for path in Path(name).glob(pattern)):
            path.rename("tuned" / Path(path.name)) if name == "train_sft" else path.unlink()
    _record_unfinished_cleaning()
    assert run_command("run_benchmark", [*BENCHMARK_FLAGS, *flags(save_path="run_benchmark")]) == 0

    unwanted = [path for path in Path("run_benchmark").iterdir() if path.name != "report.json"]
    unwanted += map(Path, ("model", "rows.jsonl", "test.jsonl", "clean_model/stages"))
    for path in (*(path for pattern in NOT_KEPT for path in Path().rglob(pattern)), *unwanted):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _record_unfinished_cleaning():
    """The run of clean_with_base again, stopped by a signal while it rebuilds."""
    write = RunLog.write

    def write_and_stop(log, step, phase, stats):
        write(log, step, phase, stats)
        if (phase, step) == ("train", 2):
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(RunLog, "write", write_and_stop):
        assert run_command("clean_model", flags(**RUNS["clean_with_base"][1], save_path="clean_unfinished")) == 1


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
