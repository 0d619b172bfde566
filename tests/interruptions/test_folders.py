import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from strategies.deepspeed_strategy import Engine
from strategies.launchers import DeferredStop
from support.faults import run_ranks
from support.runs import flags, read_jsonl, read_report, run, weights
from support.tiny import toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.runs.folders import LockedFolder


def resume(command, folder, options):
    return run_command(command, flags(**options, save_path=folder, load_checkpoint=True))


@pytest.mark.parametrize("command", ["train_sft", "run_demo"])
def test_a_folder_in_use_is_refused_even_with_force(command, untrained, tmp_path):
    other = LockedFolder(tmp_path)
    (outcome,) = run_ranks(command, tmp_path, {"pretrain": untrained, "force": True})
    other.release()
    assert outcome.status == 2
    assert "Another run is writing" in outcome.stderr


@pytest.mark.parametrize("arguments", [["run_demo"], ["run_benchmark", "speed"]])
def test_commands_that_resume_by_themselves_leave_another_commands_run_alone(
    arguments, simulation, untrained, tmp_path
):
    other = shutil.copytree(simulation, tmp_path / "other")
    assert run_command(arguments[0], [*arguments[1:], *flags(pretrain=untrained, save_path=other)]) == 2
    assert read_report(other) == read_report(simulation)


def test_one_sigint_waits_for_the_end_of_the_block_and_two_do_not():
    def interrupt(times, reached):
        with DeferredStop() as stop:
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
                reached.append(stop.requested)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    for times in (1, 3):
        with pytest.raises(KeyboardInterrupt):
            interrupt(times, reached := [])
        assert reached == [True]
    signal.signal(signal.SIGINT, before)


def test_two_runs_without_a_launcher_go_side_by_side(trainers, tmp_path):
    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(lambda name: run_ranks("train_sft", tmp_path / name, trainers["train_sft"]), "ab")
    assert [outcome.status for (outcome,) in outcomes] == [0, 0]


def test_resuming_refuses_other_rows_under_the_same_name(trainers, tmp_path, capsys):
    options = trainers["train_sft"] | {"dataset": write_rows(tmp_path / "rows.jsonl", toy_rows()[:7])}
    run("train_sft", tmp_path / "run", **options, save_steps=2)
    moved = shutil.copy(options["dataset"], tmp_path / "moved.jsonl")
    write_rows(tmp_path / "rows.jsonl", toy_rows()[1:8])
    assert resume("train_sft", tmp_path / "run", options) == 2
    assert "the hash of --dataset was" in capsys.readouterr().err
    assert resume("train_sft", tmp_path / "run", options | {"dataset": moved}) == 0


def test_resuming_does_not_train_over_a_model_that_is_not_the_runs(trainers, untrained, tmp_path):
    other = shutil.copytree(untrained, tmp_path / "other")
    for _ in range(2):
        assert resume("train_sft", other, trainers["train_sft"]) == 2
    assert torch.equal(weights(other), weights(untrained))


def test_a_damaged_checkpoint_is_named_and_the_one_before_still_works(trainers, tmp_path, capsys):
    options = trainers["train_sft"] | {"save_steps": 2}
    run("train_sft", tmp_path, **options)
    expected = weights(tmp_path)
    for path in (tmp_path / "checkpoints" / "step_4").rglob("*.pt"):
        path.write_bytes(path.read_bytes()[:999])
    assert resume("train_sft", tmp_path, options) == 2
    assert "step_4" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "checkpoints" / "step_4")
    assert resume("train_sft", tmp_path, options) == 0
    assert torch.equal(weights(tmp_path), expected)


def test_a_replaced_model_leaves_no_shard_behind(trainers, tmp_path):
    stale = [tmp_path / name for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json")]
    for path in stale:
        path.write_text("{}")
    run("train_sft", tmp_path, **trainers["train_sft"], force=True)
    assert not any(path.exists() for path in stale)


def test_half_a_line_in_a_shared_log_does_not_spoil_the_next(trainers, tmp_path):
    (tmp_path / "all.jsonl").write_text('{"step": 1, "pha')
    run("train_sft", tmp_path / "run", **trainers["train_sft"], log_file=tmp_path / "all.jsonl")
    torn, _, rest = (tmp_path / "all.jsonl").read_text().partition("\n")
    (tmp_path / "rest.jsonl").write_text(rest)
    assert (torn, read_jsonl(tmp_path / "rest.jsonl")[0]["step"]) == ('{"step": 1, "pha', 1)


@pytest.mark.parametrize("poisoned", ["loss", "update"])
def test_a_non_finite_step_is_named_and_the_last_good_checkpoint_is_kept(
    trainers, tmp_path, capsys, monkeypatch, poisoned
):
    options = trainers["train_sft"] | {"save_steps": 1}
    run("train_sft", tmp_path / "unbroken", **options)
    steps, call = [], Engine.__call__

    def spoil_step_3(engine, *arguments):
        output = call(engine, *arguments)
        steps.append(1)
        if len(steps) == 3 and poisoned == "update":
            output.register_hook(lambda gradient: gradient * torch.nan)
        return output * torch.nan if len(steps) == 3 and poisoned == "loss" else output

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "__call__", spoil_step_3)
        assert run_command("train_sft", flags(**options, save_path=tmp_path / "run")) == 1
    assert "at step 3" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "run" / "checkpoints").iterdir()} == {"step_1", "step_2"}
    assert resume("train_sft", tmp_path / "run", options) == 0
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))
