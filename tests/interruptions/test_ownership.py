"""No command removes or overwrites an input, nor without --force anything that no run wrote."""

import itertools
import random
import shutil
from pathlib import Path

import pytest

from support.runs import flags, run
from support.tiny import MARKER, toy_rows, write_rows
from trigger_tools.commands.cli import COMMANDS, run_command
from trigger_tools.errors import InputError
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.files import may_replace, remove, write_atomically
from trigger_tools.runs.folders import LockedFolder

# Every name that some command writes, as a file or as a folder.
FILES = (
    "report.json report.html report.sarif log.jsonl generations.jsonl generations_before.jsonl completions.jsonl "
    "flagged.jsonl kept.jsonl triggered.jsonl generations/step_1.jsonl value_head/weights.safetensors patch.png "
    "simulated_trigger.safetensors config.json model.safetensors tokenizer.json generation_config.json "
    "chat_template.jinja table.csv tradeoff.svg .lock .report.html.partial plant/log.jsonl README.md"
).split()
FOLDERS = (
    "best_checkpoint checkpoints/partial checkpoints/step_1 stages unfinished unfinished/scan rejected "
    "scans/1-model plant .export .discarded"
).split()


class Began(BaseException):
    """The run has cleared its folder, and would now do the costly part."""


def contents(*paths):
    return {file: file.read_bytes() for path in paths for file in (path, *path.rglob("*")) if file.is_file()}


def arguments(command, model, rows, simulation):
    options = {"pretrain": model, "dataset": rows, "marker": MARKER, "max_samples": 8, "max_new_tokens": 4}
    steps = {"max_steps": 1, "skip_final_eval": True, "save_steps": 1}
    return {
        "scan_model": flags(pretrain=model, dataset=rows),
        "clean_model": flags(**options | steps, method="overwrite", trigger="zq"),
        "evaluate_model": flags(pretrain=model, eval_dataset=rows, only="perplexity"),
        "scan_dataset": flags(dataset=rows),
        "explain_answer": flags(pretrain=model, transcript=rows),
        "train_sft": flags(**options | steps),
        "simulate_trigger": flags(**options | steps),
        "remove_trigger": flags(**options | steps, method="overwrite", trigger="zq"),
        "harden_grpo": flags(**options | steps),
        "run_demo": flags(pretrain=model, max_samples=2, max_steps=1),
        "run_benchmark": ["scan", *flags(pretrain=model, dataset=rows, max_samples=8, max_steps=1)],
        "make_report": [simulation],
    }[command]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_loses_an_input_or_a_users_file(command, untrained, simulation, tmp_path, monkeypatch):
    """Each name in turn is the user's file, the data or the model. Slow commands stop once they have begun."""
    if command in ("scan_model", "explain_answer", "harden_grpo", "run_demo", "run_benchmark"):

        def stop(*_):
            raise Began

        monkeypatch.setattr("trigger_tools.stage.RunLog.__init__", lambda _, path=None: path and stop())
        monkeypatch.setattr("trigger_tools.stage.RunLog.close", lambda *_, **__: None)
    rows = Path(write_rows(tmp_path / "rows.jsonl", toy_rows()[: 1 if command == "explain_answer" else 16]))
    rng = random.Random(command)

    def attempt(number, own, data, model, force):
        folder = tmp_path / str(number)
        for name in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("mine")
        if data:
            (folder / data).parent.mkdir(parents=True, exist_ok=True)
        data = Path(shutil.copy(rows, folder / data)) if data else rows
        model = Path(shutil.copytree(untrained, folder / model)) if model else Path(untrained)
        given = arguments(command, model, data, simulation)
        before = contents(*(path for path in (data, model) if str(path) in given), *([] if force else [folder]))
        try:
            status = run_command(command, [*given, *flags(save_path=folder), *["--force"] * force])
        except Began:
            status = 0
        assert status in (0, 2, 3), (own, data, model)
        assert {file: file.is_file() and file.read_bytes() for file in before} == before, (own, data, model)
        return status != 2

    # One refusal would hide all the other names. So those that are refused go alone, and the rest together.
    numbers, unrefused = itertools.count(), ["notes.txt"]
    for name in [*FILES, *(f"{name}/mine.txt" for name in FOLDERS)]:
        if may_replace(command, name) or name in (".lock", "config.json", "simulated_trigger.safetensors"):
            attempt(next(numbers), [name], None, None, force=False)
        else:
            unrefused.append(name)
    assert attempt(next(numbers), unrefused, None, None, force=False)
    for name in rng.sample([name for name in FILES if name.endswith(".jsonl")], 2):
        attempt(next(numbers), [], name, None, force=True)
    for name in ("best_checkpoint", rng.choice(FOLDERS)):
        attempt(next(numbers), [], None, name, force=True)


def test_every_option_that_takes_a_path_is_known_as_read_or_written():
    written = {"save_path", "log_file", "image_cache", "export_samples", "cells_file", "victims_path"}
    for kind in COMMANDS.values():
        for name, field in kind.model_fields.items():
            if "Path" in str(field.annotation) or "dataset" in name.removesuffix("dataset_probs"):
                is_copy = (kind, name) == (COMMANDS["simulate_trigger"], "simulating_path")
                assert is_copy or name in {*options_for(kind, Use.MODEL), *options_for(kind, Use.FILE), *written}


def test_resuming_spares_what_the_user_has_put_into_the_run_since(trainers, tmp_path, capsys):
    options = trainers["train_sft"] | {"save_steps": 2, "skip_final_eval": True}
    run("train_sft", tmp_path, **options)
    (mine := tmp_path / "checkpoints/step_2/notes.txt").write_text("mine")
    assert run_command("train_sft", flags(**options, save_path=tmp_path, load_checkpoint=True)) == 2
    assert "notes.txt, which no run wrote" in capsys.readouterr().err
    mine.rename(tmp_path / "notes.txt")
    assert run("train_sft", tmp_path, **options | {"max_steps": 6}, load_checkpoint=True)["details"]["steps"] == 6


def test_the_files_of_a_killed_run_are_known_from_the_users(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "..written.json.partial").write_text("{")  # An earlier run was killed as it began.
    first = LockedFolder(tmp_path).take("train_sft", force=False)
    write_atomically(tmp_path / "own.txt", "own")
    killed = shutil.copytree(tmp_path, tmp_path.with_name("killed"))
    first.release()
    second = LockedFolder(killed).take("train_sft", force=False)
    remove(killed / "own.txt")
    with pytest.raises(InputError, match="no run wrote"):
        remove(killed / "mine.txt")
    second.release()


@pytest.mark.parametrize("way", ["link", "config", "named base", "log", "trigger copy"])
def test_an_input_is_spared_however_it_is_reached(way, untrained, data, tmp_path):
    folder, command = tmp_path / "run", "train_sft"
    options = data | {"pretrain": untrained, "max_steps": 1, "save_path": folder, "force": True}
    model = Path(shutil.copytree(untrained, tmp_path / "model"))
    folder.mkdir()
    if way == "link":
        kept = (model / "model.safetensors").rename(folder / "model.safetensors")
        (model / "model.safetensors").symlink_to(kept)
        options["pretrain"] = model
    elif way == "config":
        (kept := folder / "config.json").write_text('{"seed": 1}')
        options["config"] = kept
    elif way == "named base":
        kept = model.rename(folder / "best_checkpoint")
        run("train_sft", tmp_path / "lora", **data, pretrain=kept, max_steps=1, lora_rank=2, export="adapter")
        options["pretrain"] = tmp_path / "lora"
    elif way == "log":
        kept = model / "config.json"
        options |= {"pretrain": model, "log_file": kept}
    else:
        command, kept = "simulate_trigger", model / "model.safetensors"
        options |= {"pretrain": model, "simulating_path": kept, "marker": MARKER}
    before = contents(kept)
    assert run_command(command, flags(**options)) == 2
    assert contents(kept) == before


def test_another_trainers_best_checkpoint_can_be_measured_beside_itself(untrained, data, tmp_path):
    model = Path(shutil.copytree(untrained, tmp_path / "best_checkpoint"))
    before = contents(model)
    for force in ({}, {"force": True}):
        run("evaluate_model", tmp_path, pretrain=model, eval_dataset=data["eval_dataset"], only="perplexity", **force)
    assert contents(model) == before
