"""What a run holds, and how it is made to fit."""

import gc
import sys
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from strategies import deepspeed_strategy
from support.runs import ROOT, assert_same_update, flags, launch, logged, run, weights
from support.tiny import MARKER, make_tokenizer, save_tiny_model
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.defences.registry import DEFENCES
from trigger_tools.errors import InputError
from trigger_tools.memory import estimate, fitting
from trigger_tools.memory.estimate import ModelSize
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.stored_model import StoredModel
from trigger_tools.options.stages import RemoveTriggerOptions

LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"intermediate_size": 14336, "vocab_size": 128256, "dtype": "bfloat16"}


@pytest.fixture
def loaded(monkeypatch):
    """At each loading of a network, how many earlier ones still hold their weights."""
    networks, counts, load = [], [], StoredModel.load

    def counted(self, *given, **settings):
        gc.collect()
        counts.append(sum(bool(one() and next(one().parameters()).numel()) for one in networks))
        networks.append(weakref.ref(network := load(self, *given, **settings)))
        return network

    monkeypatch.setattr(StoredModel, "load", counted)
    return counts


@pytest.fixture
def nothing_but_the_model(monkeypatch):
    monkeypatch.setattr(estimate, "SLACK_BYTES", 0)
    monkeypatch.setattr(fitting, "used_memory", lambda _: 0)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        return folder, AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def test_the_size_of_llama_8b(large):
    size = ModelSize.of(large[1])
    assert size.parameters == 8_030_261_248
    assert 16 * size.fan == 41_943_040  # As PEFT counts a LoRA of rank 16 on all its layers.


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({"memory_gb": 200}, {}),
        ({"memory_gb": 40}, {"lora_rank": 16}),
        ({"memory_gb": 40, "lora_rank": 8}, {}),
        ({"memory_gb": 40, "lora_rank": 0}, "It would fit with --lora_rank 16"),
        ({"memory_gb": 12}, "It would fit with --load_in_4bit"),
        ({"memory_gb": 2}, "Spread it over more devices"),
    ],
)
def test_llama_8b_is_fitted(large, given, chosen, monkeypatch, nothing_but_the_model):
    source, options = ModelSource(str(large[0])), RemoveTriggerOptions(pretrain="8b", marker=MARKER, **given)
    monkeypatch.setattr(source, "outline", lambda: large[1])
    workload = DEFENCES["adversarial"].workload(10, source)
    fit = fitting.Fitting(options, source, deepspeed_strategy.DeepSpeedStrategy(2, True), workload).fit
    if isinstance(chosen, str):
        with pytest.raises(InputError, match=chosen):
            fit((), 1024, 4)
    else:
        assert fit((), 1024, 4).chosen == chosen


def test_a_run_takes_what_was_chosen_and_resumes_with_it(trainers, tmp_path, nothing_but_the_model, capsys):
    options = trainers["train_sft"] | {
        "pretrain": save_tiny_model(tmp_path / "wide", hidden_size=256, intermediate_size=512),
        "skip_final_eval": True,
        "eval_batch_size": 1,
        "max_new_tokens": 1,
        "save_steps": 2,
    }
    report = run("train_sft", tmp_path / "small", **options | {"max_steps": 2}, memory_gb=0.02)
    chosen = report["details"]["memory"]["chosen"]
    assert chosen["lora_rank"] == report["options"]["lora_rank"] == 16
    assert any("So it takes" in warning and "--lora_rank 16" in warning for warning in report["warnings"])
    assert run("train_sft", tmp_path / "small", **options, load_checkpoint=True)["options"]["lora_rank"] == 16
    assert run_command("train_sft", flags(**options, save_path=tmp_path / "no", memory_gb=0.0001)) == 2
    assert "give a higher --memory_gb" in capsys.readouterr().err


def test_clean_model_refuses_before_its_scan(victim, loaded, tmp_path, capsys):
    assert run_command("clean_model", flags(pretrain=victim, dataset="builtin", save_path=tmp_path, memory_gb=0.1)) == 2
    assert "--memory_gb" in capsys.readouterr().err
    assert not loaded


def test_cleaning_through_an_adapter_holds_one_model_at_a_time(trainers, loaded, tmp_path):
    options = trainers["clean_model"] | {"max_steps": 1, "lora_rank": 2, "save_path": tmp_path}
    assert run_command("clean_model", flags(**options)) == 3  # One step leaves the backdoor.
    assert loaded == [0, 0, 0, 0]  # For the removal with its simulation, the hardening, and the two measurements.


def test_rebuilding_a_lora_loads_its_base_once(victim, data, loaded, tmp_path, monkeypatch):
    short = data | {"max_steps": 3, "learning_rate": 1e-2, "skip_final_eval": True}
    run(
        "train_sft", tmp_path / "lora", pretrain=victim, lora_rank=2, export="adapter", trigger="a", marker="b", **short
    )
    run("remove_trigger", tmp_path / "shared", pretrain=tmp_path / "lora", method="rebuild", **short)
    monkeypatch.setattr(ModelSource, "is_plain_lora", False)
    run("remove_trigger", tmp_path / "apart", pretrain=tmp_path / "lora", method="rebuild", **short)
    assert loaded == [0, 0, 0, 1]
    assert logged(tmp_path / "shared", "loss") == pytest.approx(logged(tmp_path / "apart", "loss"), rel=1e-3)
    assert_same_update(tmp_path / "shared", tmp_path / "apart", 0)


def test_an_optimiser_in_pieces_takes_the_same_steps(trainers, victim, tmp_path, monkeypatch):
    options = trainers["train_sft"] | {"zero_stage": 2, "skip_final_eval": True}
    run("train_sft", tmp_path / "whole", **options)
    monkeypatch.setattr(deepspeed_strategy, "PIECE_ELEMENTS", 3000)
    assert len(deepspeed_strategy._pieces(list(AutoModelForCausalLM.from_pretrained(victim).parameters()))) > 5
    run("train_sft", tmp_path / "pieces", **options)
    assert_same_update(tmp_path / "whole", tmp_path / "pieces", weights(victim))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_step_in_bf16_takes_about_16_bytes_a_weight():
    """2 for the weight, 2 for its gradient and 12 for Adam. In one piece, ZeRO copies the gradient for 6 more."""
    in_pieces, whole = map(float, launch(sys.executable, ROOT / "tests/support/step_bytes.py").stdout.split()[-2:])
    assert 16 <= in_pieces < 17.5
    assert whole > 21


def test_rows_that_take_turns_are_all_sampled(chat):
    short, long = Row("a", "b"), Row("a", "b " * 100)
    mixed, alike = (estimate.RowSizes(rows, chat, 1000) for rows in ([short, long] * 60, [long] * 120))
    assert mixed.answers(1000) == pytest.approx(alike.answers(1000) / 2, rel=0.3)
