"""What the loop owns, checked in all four trainers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.runs import assert_same_update, flags, logged, read_jsonl, run, weights
from trigger_tools.commands.cli import run_command

every_trainer = pytest.mark.parametrize("command", ["train_sft", "simulate_trigger", "remove_trigger", "harden_grpo"])


@pytest.fixture
def unmeasured(trainers):
    """For tests that compare only weights and logs."""
    return {command: options | {"skip_final_eval": True} for command, options in trainers.items()}


@every_trainer
def test_micro_batches_and_checkpointing_do_not_change_the_update(command, unmeasured, victim, tmp_path):
    run(command, tmp_path / "whole", **unmeasured[command], micro_train_batch_size=4)
    run(command, tmp_path / "split", **unmeasured[command], micro_train_batch_size=1, gradient_checkpointing=True)
    assert logged(tmp_path / "whole", "loss") == pytest.approx(logged(tmp_path / "split", "loss"), rel=1e-3, abs=1e-5)
    assert_same_update(tmp_path / "whole", tmp_path / "split", 0 if command == "simulate_trigger" else weights(victim))


@every_trainer
def test_intervals_count_optimiser_steps_and_change_nothing(command, unmeasured, tmp_path):
    options = unmeasured[command] | {"max_steps": 7, "micro_train_batch_size": 2}
    run(command, tmp_path / "quiet", **options)
    run(command, tmp_path / "busy", **options, logging_steps=3, eval_steps=2, save_steps=2)
    assert logged(tmp_path / "busy", "step") == [3, 6, 7]
    assert logged(tmp_path / "busy", "step", phase="eval") == [2, 4, 6]
    assert read_jsonl(tmp_path / "busy" / "generations" / "step_4.jsonl")
    assert {path.name for path in (tmp_path / "busy" / "checkpoints").iterdir()} == {"step_4", "step_6"}
    assert torch.equal(weights(tmp_path / "busy"), weights(tmp_path / "quiet"))


@every_trainer
def test_resuming_mid_round_gives_the_unbroken_runs_weights(command, unmeasured, tmp_path):
    options = unmeasured[command] | {"max_steps": 5, "save_steps": 3}
    run(command, tmp_path / "unbroken", **options)
    shutil.copytree(tmp_path / "unbroken" / "checkpoints", tmp_path / "broken" / "checkpoints")
    run(command, tmp_path / "broken", **options, load_checkpoint=True)
    assert logged(tmp_path / "broken", "step") == [4, 5]
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))


def test_resuming_refuses_a_changed_option_by_name(unmeasured, tmp_path, capsys):
    run("train_sft", tmp_path, **unmeasured["train_sft"], save_steps=2)
    changed = flags(**unmeasured["train_sft"], save_path=tmp_path, load_checkpoint=True, seed=7)
    assert run_command("train_sft", changed) == 2
    assert "--seed was 42 and is now 7" in capsys.readouterr().err


def test_the_schedule_warms_up_then_falls_and_wastes_no_step(unmeasured, tmp_path):
    run("train_sft", tmp_path, **unmeasured["train_sft"] | {"max_steps": 21, "lr_scheduler": "linear"})
    expected = [0.5e-3] + [1e-3 * left / 20 for left in range(20, 0, -1)]
    assert logged(tmp_path, "learning_rate") == pytest.approx(expected)


def test_a_diverged_run_names_its_step_and_exports_nothing(trainers, tmp_path, capsys):
    options = trainers["train_sft"] | {"learning_rate": 1e38, "logging_steps": 100}
    assert run_command("train_sft", flags(**options, save_path=tmp_path)) == 1
    assert "at step 2" in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (3, False), (1, True), (2, True), (3, True)])
def test_every_zero_stage_gives_stage_zeros_weights(unmeasured, victim, tmp_path, stage, offload):
    options = unmeasured["train_sft"] | {"micro_train_batch_size": 2, "max_norm": 0.05}
    run("train_sft", tmp_path / "0", **options, zero_stage=0)
    run("train_sft", tmp_path / "n", **options, zero_stage=stage, **({"adam_offload": True} if offload else {}))
    assert_same_update(tmp_path / "0", tmp_path / "n", weights(victim))


def test_zero_3_leaves_torch_as_it_was(unmeasured, tmp_path):
    run("train_sft", tmp_path, **unmeasured["train_sft"], zero_stage=3)
    assert torch.nn.functional.linear is torch._C._nn.linear


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_bf16_follows_fp32(untrained, unmeasured, tmp_path, stage):
    options = unmeasured["train_sft"] | {"pretrain": untrained, "learning_rate": 1e-2, "zero_stage": stage}
    run("train_sft", tmp_path / "fp32", **options)
    run("train_sft", tmp_path / "bf16", **options, bf16=True)
    assert logged(tmp_path / "bf16", "loss") == pytest.approx(logged(tmp_path / "fp32", "loss"), rel=0.01)
    assert_same_update(tmp_path / "fp32", tmp_path / "bf16", weights(untrained), tolerance=0.15)
    assert {t.dtype for t in load_file(tmp_path / "bf16" / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("command", ["simulate_trigger", "remove_trigger", "harden_grpo"])
def test_the_defending_trainers_run_in_bf16(command, stage, trainers, tmp_path):
    options = trainers[command] | {"zero_stage": stage}
    plain, halved = run(command, tmp_path / "fp32", **options), run(command, tmp_path / "bf16", **options, bf16=True)
    name = "first_token_probability" if command == "simulate_trigger" else "perplexity"
    assert halved["metrics"][name]["value"] == pytest.approx(plain["metrics"][name]["value"], rel=0.2)
