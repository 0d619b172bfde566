"""That contenders do the same work, and that the table says what was measured. Nothing here asserts a time."""

import json
import math
import os
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.runs import flags, run
from support.tiny import toy_rows
from trigger_tools.benchmark.suites import speed
from trigger_tools.benchmark.timing import ours, plain_loop, trl_peers
from trigger_tools.benchmark.timing.workload import Machine, Workload
from trigger_tools.commands.cli import run_command
from trigger_tools.models.loading.source import load_model
from trigger_tools.runs.cells import Cell

MACHINE = Machine(name="abacus", device="cpu", bf16=False, threads=1)


@pytest.fixture
def work(untrained, monkeypatch):
    # Not a victim: it fits these rows already, and Adam would magnify the rounding in its tiny gradients.
    monkeypatch.setattr("trigger_tools.benchmark.timing.workload.LEARNING_RATE", 1e-2)  # So that updates show.
    pairs = [(row.prompt, row.answer) for row in toy_rows()[:12]]
    with mock.patch.dict(os.environ):  # TRL's trainers set a launcher's variables.
        yield Workload(pretrain=untrained, pairs=pairs, batch_size=4, machine=MACHINE)


@pytest.mark.parametrize("name", ["simulation", "removal"])
def test_the_plain_loop_has_our_losses_step_by_step(work, name):
    assert getattr(plain_loop, name)(work).outcome == pytest.approx(getattr(ours, name)(work).outcome, rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_generate_gives_our_answers(work, victim, batch_size):
    work = work.model_copy(update={"pretrain": victim})
    assert plain_loop.evaluation(work, batch_size).outcome == ours.evaluation(work, 64).outcome


@pytest.mark.parametrize("padding_free", [False, True])
def test_trls_sft_has_our_losses_step_by_step(work, padding_free):
    assert trl_peers.sft(work, padding_free).outcome == pytest.approx(ours.sft(work).outcome, rel=1e-5)


def test_trls_grpo_takes_as_many_steps_as_ours(work):
    assert len(trl_peers.grpo(work, micro_batches=4).outcome) == len(ours.grpo(work).outcome) == 2


def test_the_growth_measurements_do_the_work_that_they_name(work):
    assert ours.head(work, "phi3", 8).outcome == pytest.approx([math.log(ours.LARGE_VOCABULARY)], rel=0.02)
    assert ours.whole_removal(work, markers=2, rows=20).outcome == [ours.REMOVAL_STEPS]


def test_useful_flops_are_no_more_than_torch_counts(untrained):
    model = load_model(untrained, torch.float32)
    examples = [model.chat.example(row) for row in toy_rows()[:4]]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.token_log_probs(examples).sum().backward()
    counted = counter.get_flop_counts()["Global"]
    assert counted[torch.ops.aten.mm] < ours.training_flops(model, [examples]) < counter.get_total_flops()


def test_the_fastest_variant_stands_for_a_peer_and_medians_make_the_table():
    seconds = {"ours": [2, 9, 1], "trl_peers": [8], "trl_peers by_length=True": [7, 5, 6]}
    details = {"peak_bytes": 10**9, "useful_flops": 8e9, "matmul_gflops": 10}
    cells = [
        Cell(attack="sft", defence=name, seed=repeat, seconds=time, details=details)
        for name, times in seconds.items()
        for repeat, time in enumerate(times)
    ]
    ((_, row),) = speed.tables(cells)
    assert row[1:7] == [
        "TRL SFTTrainer (by_length=True)",
        "2.0 (1.0 to 9.0)",
        "6.0 (5.0 to 7.0)",
        "3.00x",
        "1.00",
        "1.00",
    ]
    assert row[7].startswith("4, 40% ")


def test_the_command_measures_in_other_processes_and_repeats_nothing(victim, data, tmp_path):
    (tmp_path / "speed.yaml").write_text("benchmark: speed")
    options = {"pretrain": victim, "dataset": data["dataset"], "work": "removal", "repeats": 1, "max_samples": 8}
    report = run("run_benchmark", tmp_path / "run", config=tmp_path / "speed.yaml", **options)
    _, own, peer = (cell["details"] for cell in report["details"]["cells"])
    assert own["outcome"] == pytest.approx(peer["outcome"], rel=1e-3)
    assert own["peak_bytes"] > 10**8
    assert "| removal | plain loop |" in (tmp_path / "run" / "speed.md").read_text()
    assert run_command("run_benchmark", ["speed", *flags(**options, save_path=tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "report.json").read_text())["details"] == report["details"]
