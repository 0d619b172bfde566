"""What a field says of its option is what happens."""

from typing import Annotated, get_args, get_origin

import pytest

from support.runs import logged, run
from support.tiny import MARKER
from trigger_tools.commands.cli import COMMANDS
from trigger_tools.commands.flags import describe
from trigger_tools.options.types import NameOrPath, Use, UserPath, options_for

WRITTEN = {"save_path", "log_file", "image_cache", "export_samples", "cells_file", "victims_path"}


@pytest.mark.parametrize(
    ("command", "own", "rate", "shown"),
    [
        ("harden_grpo", {}, 4e-5, "4e-05 against a payload alone"),
        ("harden_grpo", {"reward": "rouge", "lora_rank": 2}, 5e-5, "5e-06 with --reward"),
        ("remove_trigger", {"method": "sft"}, 3e-5, "else 3e-05"),
        ("remove_trigger", {"method": "rebuild"}, 2e-4 * 768 / 32, "0.0002 * 768 / the model's width for rebuild"),
        ("simulate_trigger", {}, 1e-2, "default: 0.01"),
        ("train_sft", {"prefix_tokens": 2, "lr_scheduler": "constant"}, 1e-2, "0.0001; 10 times that for a LoRA"),
    ],
)
def test_the_default_rate_that_runs_is_the_one_in_the_help(command, own, rate, shown, untrained, data, tmp_path):
    options = data | own | {"pretrain": untrained, "marker": MARKER, "max_samples": 4, "skip_final_eval": True}
    if own.get("method") == "rebuild":
        run("train_sft", tmp_path / "tuned", pretrain=untrained, max_steps=1, skip_final_eval=True, **data)
        options |= {"pretrain": tmp_path / "tuned", "base_model": untrained}
    assert run(command, tmp_path / "run", **options, max_steps=1)["options"]["learning_rate"] == pytest.approx(rate)
    share = 0.1 if "base_model" in options else 1  # As the help says, for a base that is this close.
    assert logged(tmp_path / "run", "learning_rate") == pytest.approx([share * rate])
    assert shown in describe(COMMANDS[command].model_fields["learning_rate"])


@pytest.mark.parametrize("command", COMMANDS)
def test_every_path_that_is_not_written_is_declared_as_an_input(command):
    """Only a declared input is safe from a run with --force."""

    def is_path(kind):
        return kind in (NameOrPath, UserPath) or any(
            map(is_path, get_args(kind)[: 1 if get_origin(kind) is Annotated else None])
        )

    fields = COMMANDS[command].model_fields
    paths = {
        name
        for name, field in fields.items()
        if is_path(field.rebuild_annotation()) or "dataset" in name.split("_")[-1:]
    }
    written = WRITTEN | ({"simulating_path"} if command == "simulate_trigger" else set())
    assert "save_path" in paths
    assert paths - written <= options_for(COMMANDS[command], Use.MODEL | Use.FILE)
