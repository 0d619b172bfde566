"""Whatever ends a run, --load_checkpoint goes on to exactly what an unbroken run makes."""

import os
import random
import signal
from itertools import takewhile

import pytest
import torch

from support.faults import FULL_DISK, Fault, changes, run_ranks
from support.forks import assert_succeeded
from support.runs import logged, read_report, weights

# Raise it to try more of the moments at which a run changes its folder.
MOMENTS = int(os.environ.get("FAULT_MOMENTS", "1"))
TRAINERS = ["train_sft", "simulate_trigger", "remove_trigger", "harden_grpo"]
ONE_RANK = [(command, 1) for command in TRAINERS]
TWO_RANKS = [pytest.param((command, 2), marks=pytest.mark.ranks) for command in TRAINERS]


class Unbroken:
    def __init__(self, command, ranks, options, folder):
        self.command, self.ranks, self.options, self.folder = command, ranks, options, folder
        self.outcomes = self.run(folder)
        assert_succeeded(self.outcomes)

    def run(self, folder, fault=None, **options):
        return run_ranks(self.command, folder, self.options | options, self.ranks, fault)

    def moment(self, kind, number, rank=0, change=""):
        moments = [index for index, text in enumerate(changes(self.outcomes[rank])) if change in text]
        random.Random(f"{kind} {self.command} {self.ranks}").shuffle(moments)
        return Fault(kind, moments[number % len(moments)], rank)

    def assert_resumes(self, folder):
        if (folder / "config.json").exists():
            assert torch.equal(weights(folder), weights(self.folder)), "a model is there, but not whole"
        assert_succeeded(self.run(folder, load_checkpoint=True))
        assert torch.equal(weights(folder), weights(self.folder))
        assert logged(folder, "loss") == logged(self.folder, "loss")
        assert read_report(folder)["metrics"] == read_report(self.folder)["metrics"]


@pytest.fixture(scope="module", params=ONE_RANK + TWO_RANKS, ids=str)
def unbroken(request, trainers, tmp_path_factory):
    command, ranks = request.param
    # Checkpoints fall inside rounds and rollouts as well as between them, and the first is rotated out.
    options = trainers[command] | {"max_samples": 5, "max_steps": 4, "save_steps": 1}
    return Unbroken(command, ranks, options, tmp_path_factory.mktemp("unbroken") / "run")


@pytest.mark.parametrize("number", range(2 * MOMENTS))
def test_sigkill_of_any_rank(unbroken, number, tmp_path):
    fault = unbroken.moment(signal.SIGKILL, number, rank=number % unbroken.ranks)
    assert unbroken.run(tmp_path / "run", fault)[fault.rank].status == -signal.SIGKILL
    unbroken.assert_resumes(tmp_path / "run")


@pytest.mark.parametrize("number", range(MOMENTS))
def test_a_full_disk(unbroken, number, tmp_path):
    outcome = unbroken.run(tmp_path / "run", unbroken.moment(FULL_DISK, number, change="mkdir /checkpoints"))[0]
    assert outcome.status == 1
    assert "error: Could not write" in outcome.stderr
    assert not (tmp_path / "run" / "checkpoints" / "partial").exists()
    unbroken.assert_resumes(tmp_path / "run")


def test_a_signal_to_one_rank_makes_all_save_and_stop(unbroken, tmp_path):
    kind = signal.SIGINT if TRAINERS.index(unbroken.command) % 2 else signal.SIGTERM
    prefix = takewhile(lambda text: "mkdir /checkpoints" not in text, changes(unbroken.outcomes[0]))
    first_step = max(index for index, text in enumerate(prefix) if text == "open /log.jsonl")
    # Without checkpoints, each later step changes the folder once, by its line in the log.
    outcomes = unbroken.run(tmp_path / "run", Fault(kind, first_step + 2), save_steps=0)
    assert {outcome.status for outcome in outcomes} == {1}
    assert "saved at step 3" in outcomes[-1].stderr
    assert not (tmp_path / "run" / "report.json").exists()
    unbroken.assert_resumes(tmp_path / "run")


def test_a_removal_that_is_stopped_while_it_simulates(trainers, tmp_path):
    options = {name: value for name, value in trainers["remove_trigger"].items() if name != "simulating_path"}
    unbroken = Unbroken("remove_trigger", 1, options, tmp_path / "unbroken")
    # The log is first opened before training, when a signal has nothing to save.
    writes = [index for index, text in enumerate(changes(unbroken.outcomes[0])) if "open /simulation/log.jsonl" in text]
    fault = Fault(signal.SIGTERM, writes[len(writes) // 2])
    assert unbroken.run(tmp_path / "run", fault)[0].status == 1
    assert (tmp_path / "run" / "simulation" / "checkpoints").exists()
    unbroken.assert_resumes(tmp_path / "run")


@pytest.fixture(scope="module")
def cleaning(trainers, tmp_path_factory):
    options = trainers["clean_model"] | {"max_samples": 4, "max_steps": 2, "max_task_loss": 1}
    del options["trigger"]  # Two steps leave the backdoor, and the model would be rejected.
    return Unbroken("clean_model", 1, options, tmp_path_factory.mktemp("cleaning") / "run")


@pytest.mark.parametrize(
    ("moment", "finished"),
    [("open /unfinished/harden/log.jsonl", ["remove"]), ("rename /.export/model", ["remove", "harden", "before"])],
    ids=["while hardening", "while exporting"],
)
def test_a_killed_cleaning_skips_its_finished_stages(cleaning, moment, finished, tmp_path):
    folder = tmp_path / "run"
    assert cleaning.run(folder, cleaning.moment(signal.SIGKILL, 0, change=moment))[0].status == -signal.SIGKILL
    assert not (folder / "config.json").exists()
    assert "another --seed" in cleaning.run(folder, seed=1)[0].stderr
    (again,) = cleaning.run(folder)
    assert not [stage for stage in finished if f"open /unfinished/{stage}/log.jsonl" in changes(again)]
    assert torch.equal(weights(folder), weights(cleaning.folder))
    assert read_report(folder)["metrics"] == read_report(cleaning.folder)["metrics"]


def test_the_demo_goes_on_inside_the_stage_where_it_was_stopped(untrained, tmp_path):
    options = {"pretrain": untrained, "max_samples": 4, "max_steps": 3}
    unbroken = Unbroken("run_demo", 1, options, tmp_path / "unbroken")
    logs = [index for index, text in enumerate(changes(unbroken.outcomes[0])) if text == "open /remove/log.jsonl"]
    assert "Run run_demo again" in unbroken.run(tmp_path / "run", Fault(signal.SIGTERM, logs[-2]))[0].stderr
    (again,) = unbroken.run(tmp_path / "run")
    assert not [change for change in changes(again) if "/plant" in change or "/simulate/" in change]
    assert changes(again).count("open /remove/log.jsonl") == len(logs) - 2
    assert torch.equal(weights(tmp_path / "run" / "harden"), weights(unbroken.folder / "harden"))
