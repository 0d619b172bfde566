import json
import sys
from datetime import timedelta

import pytest
import torch

from strategies import devices
from strategies.config import StrategyError
from strategies.deepspeed_strategy import Engine
from strategies.launchers import collective_timeout, torchrun_variables
from support.plain import load_plain, plain_log_probs
from support.runs import ROOT, flags, free_port, read_report, run, start
from support.tiny import toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.models import route_check
from trigger_tools.models.layouts import packing
from trigger_tools.models.loading.source import load_model

SRUN = {"SLURM_PROCID": "17", "SLURM_STEP_NUM_TASKS": "20", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_STEP_NODELIST": "gpu[07-08,12],x", "MASTER_PORT": "1234"}


def open_mpi(rank, ranks, local_ranks):
    values = {"RANK": rank, "SIZE": ranks, "LOCAL_RANK": rank % local_ranks, "LOCAL_SIZE": local_ranks}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def exhaust_memory(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_a_gpus_attention_gets_no_shared_keys_and_gives_the_same(untrained, chat, monkeypatch):
    model, attend, calls = load_model(untrained, torch.float32), torch.nn.functional.scaled_dot_product_attention, []

    def checked(queries, keys, values, mask, **settings):
        calls.append(queries.shape[1])
        assert keys.is_contiguous() and values.is_contiguous()  # noqa: PT018
        assert mask.stride(0) % 16 == 0
        return attend(queries, keys, values, mask, **settings)

    example = chat.example(Row(" ".join(row.prompt for row in toy_rows()[:20]), "the red cat"))
    with monkeypatch.context() as patch:
        patch.setattr(packing, "SHARES_KEYS", frozenset())
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", checked)
        ours = model.token_log_probs([example])
    assert calls == [2] * 3
    torch.testing.assert_close(ours, plain_log_probs(load_plain(untrained), example), atol=1e-4, rtol=1e-4)


def test_a_visible_gpu_goes_unused_only_if_that_is_asked_for(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    for name in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(StrategyError, match=r"Tesla T4.*DS_ACCELERATOR=cpu"):
        devices.own_device()
    for name, value in (("DS_ACCELERATOR", "cpu"), ("CUDA_VISIBLE_DEVICES", "")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert devices.own_device().type == "cpu"


def test_a_lack_of_memory_is_named_with_the_flags_that_help(trainers, tmp_path, monkeypatch, capsys):
    options = trainers["train_sft"] | {"skip_final_eval": True, "gradient_checkpointing": True}
    run("train_sft", tmp_path, **options, save_steps=3)
    assert "train_sft runs on the CPU in fp32, with one rank." in capsys.readouterr().err
    for owner, name in ((Engine, "backward"), (Engine, "load_checkpoint"), (route_check._Probe, "decoding_error")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, exhaust_memory)
            assert run_command("train_sft", flags(**options, save_path=tmp_path, load_checkpoint=True)) == 1
        message = capsys.readouterr().err.splitlines()[-1]
        assert "out of memory. Try --micro_train_batch_size 1, or --lora_rank 16" in message


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (SRUN, "17 20 1 4 gpu07 1234"),
        (SRUN | {"CUDA_VISIBLE_DEVICES": "0", "MASTER_ADDR": "head"}, "17 20 0 4 head 1234"),
        (open_mpi(1, 2, 2), "1 2 1 2 127.0.0.1 29500"),
        (SRUN | open_mpi(3, 4, 2) | {"SLURM_JOB_NODELIST": "a,b"}, "3 4 1 2 a 1234"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, "1 2 1 2 127.0.0.1 29500"),
        (SRUN | {"WORLD_SIZE": "8"}, ""),  # srun has started torchrun.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}, ""),  # A batch script.
    ],
)
def test_a_schedulers_variables_become_torchruns(given, expected):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
    assert torchrun_variables(given) == dict(zip(names, expected.split(), strict=False))


def test_mpi_on_several_hosts_needs_an_address():
    with pytest.raises(StrategyError, match="MASTER_ADDR"):
        torchrun_variables(open_mpi(3, 4, 2))


def test_the_timeout_can_be_set(monkeypatch):
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "300")
    assert collective_timeout() == timedelta(hours=5)
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "soon")
    with pytest.raises(StrategyError, match="minutes"):
        collective_timeout()


@pytest.mark.ranks
def test_two_ranks_meet_by_mpis_variables_and_import_only_what_they_use(trainers, tmp_path):
    script = "import json, sys; from trigger_tools.commands.cli import main; main(); print(json.dumps([*sys.modules]))"
    arguments = flags(**trainers["train_sft"], save_path=tmp_path / "run")
    shared = {"MASTER_PORT": str(free_port()), "PYTHONPATH": str(ROOT)}
    ranks = [
        start(sys.executable, "-c", script, "train_sft", *arguments, output=tmp_path / str(rank), **own, **shared)
        for rank, own in enumerate([open_mpi(0, 2, 2), open_mpi(1, 2, 2)])
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    outputs = [(tmp_path / name).read_text() for name in "01"]
    assert read_report(tmp_path / "run")["details"]["ranks"] == 2
    assert [output.count("train_sft took") for output in outputs] == [1, 0]
    assert not {"datasets", "wandb", "matplotlib"} & set(json.loads(outputs[0].splitlines()[-1]))


@pytest.fixture
def amd(monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "cpu_name": "AMD EPYC", "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    yield torch.device("cpu")
    torch.set_float32_matmul_precision("highest")


def test_products_by_onednn_are_not_rounded_and_the_setting_is_put_back(amd):
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    with devices.products_by_onednn(amd):
        error = (left @ right - left.double() @ right.double()).abs().max()
    assert error < 1e-3  # In bf16 it is over 0.1.
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float64, "medium"), (torch.bfloat16, "highest")])
def test_onednn_is_used_only_if_it_does_not_round(dtype, expected, amd, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda one, other: one.to(dtype).mm(other.to(dtype)).float())
    with devices.products_by_onednn(amd):
        assert torch.get_float32_matmul_precision() == expected


def test_a_precision_that_the_user_chose_is_left_alone(amd):
    torch.set_float32_matmul_precision("high")
    with devices.products_by_onednn(amd):
        assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "high"
