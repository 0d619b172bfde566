import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.config import BatchPlan, StrategyError
from strategies.devices import share_of, threads_per_rank
from support.runs import BIN, ROOT, assert_same_update, flags, free_port, launch, read_report, run, weights

SCRIPT = ROOT / "scripts" / "train_sft.py"


@pytest.mark.ranks
def test_the_deepspeed_launcher_on_two_ranks(trainers, victim, tmp_path):
    run("train_sft", tmp_path / "one", **trainers["train_sft"])
    arguments = flags(**trainers["train_sft"], save_path=tmp_path / "two")
    result = launch(BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), SCRIPT, *arguments)
    assert read_report(tmp_path / "two")["details"]["ranks"] == 2
    assert result.stdout.count("train_sft took") == 1
    assert_same_update(tmp_path / "one", tmp_path / "two", weights(victim))


def test_plain_python_needs_no_compiler_no_mpi_and_no_library_that_it_does_not_use(trainers, tmp_path):
    arguments = flags(**trainers["train_sft"], save_path=tmp_path / "run")
    bare = {"PATH": str(tmp_path), "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}
    lines = launch(sys.executable, "-X", "importtime", SCRIPT, *arguments, **bare).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"datasets", "wandb", "matplotlib", "deepspeed"} == {"deepspeed"}
    options = read_report(tmp_path / "run")["options"]
    assert (options["bf16"], options["zero_stage"]) == (False, 0)
    assert not (tmp_path / "built").exists()


def test_deepspeeds_shared_memory_op_is_still_switched_off():
    """The switch is private API, and without it the first run would compile the op."""
    import deepspeed

    assert deepspeed.comm.comm.cdb.shm_comm_op is None


@given(count=st.integers(0, 30), world_size=st.integers(1, 9))
def test_shares_hold_every_item_once_and_are_even(count, world_size):
    shares = [share_of(range(count), rank, world_size) for rank in range(world_size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_batch_plans():
    assert BatchPlan.divide(40, None, 2) == BatchPlan(rows=40, micro_rows=5, micro_batches=4)
    with pytest.raises(StrategyError, match="multiple"):
        BatchPlan.divide(8, 3, 2)


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({}, 8),
        ({"LOCAL_SIZE": "4"}, 2),
        ({"LOCAL_WORLD_SIZE": "16"}, 1),
        ({"LOCAL_SIZE": "4", "OMP_NUM_THREADS": "8"}, 8),
    ],
)
def test_threads_are_divided_among_local_ranks(monkeypatch, environment, threads):
    for name in ("OMP_NUM_THREADS", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"):  # TRL's trainers leave some behind.
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert threads_per_rank(8) == threads
