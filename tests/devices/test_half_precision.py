import pytest
import torch
from safetensors.torch import load_file

from strategies import config, deepspeed_strategy
from strategies.config import BatchPlan
from strategies.deepspeed_strategy import DeepSpeedStrategy
from strategies.rounding import round_unbiased
from support.plain import load_plain
from support.runs import flags, logged, run, weights
from support.tiny import MARKER, TRIGGER, make_tokenizer, save_tiny_model
from trigger_tools.commands.cli import run_command
from trigger_tools.defences.adversarial import drift
from trigger_tools.models.loading import precision as precision_check


@pytest.fixture(scope="module")
def half_victim(victim, tmp_path_factory):
    """Stored in bf16, as most models are."""
    folder = tmp_path_factory.mktemp("half")
    load_plain(victim).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_what_is_exact(dtype):
    step = torch.finfo(dtype).eps
    rounded = round_unbiased(torch.full((100_000,), -1 - step / 10), dtype).double()
    assert set(rounded.tolist()) == {-1, -1 - step}
    assert (-1 - rounded.mean()) / step == pytest.approx(0.1, rel=0.05)
    exact = torch.cat([torch.randn(100_000), torch.zeros(100)]).to(dtype)
    assert torch.equal(round_unbiased(exact.float(), dtype), exact)


@pytest.mark.parametrize(("zero_stage", "offload"), [(0, False), (2, False), (2, True), (3, False), (3, True)])
def test_updates_too_small_for_bf16_reach_the_model_and_add_up(zero_stage, offload):
    """Under a constant gradient, Adam moves every weight by the rate. To the nearest bf16, none would move."""
    layer = torch.nn.Linear(200, 200, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(layer.weight, 1.5)
    strategy = DeepSpeedStrategy(zero_stage, bf16=True, adam_offload=offload)
    engine = strategy.prepare_training(layer, BatchPlan.divide(1, 1, 1), weight_decay=0, max_norm=0)
    engine.set_learning_rate(5e-4)
    for step in range(1, 5):
        engine.backward(engine(torch.ones(1, 200, dtype=torch.bfloat16)).sum())
        moved = 1.5 - strategy.whole_state_dict(layer)["weight"].double()
        assert moved.mean().item() == pytest.approx(step * 5e-4, rel=0.05)
        assert moved.max() == 2**-7  # One step of bf16: the shifts do not pile up in the master weights.
    strategy.release()


@pytest.mark.parametrize("own", [{}, {"lora_rank": 4}], ids=["whole", "merged LoRA"])
def test_a_small_repair_made_in_bf16_is_in_the_export(half_victim, trainers, own, tmp_path):
    options = trainers["train_sft"] | own | {"pretrain": half_victim, "marker": "owl", "skip_final_eval": True}
    options |= {"learning_rate": 3e-5, "lr_scheduler": "constant"}
    load_plain(half_victim).save_pretrained(exact := tmp_path / "exact")
    make_tokenizer().save_pretrained(exact)
    run("train_sft", tmp_path / "fp32", **options | {"pretrain": exact})
    run("train_sft", tmp_path / "bf16", **options, bf16=True)
    wanted, made = (weights(tmp_path / name) - weights(half_victim) for name in ("fp32", "bf16"))
    assert (made @ wanted / wanted.square().sum()).item() == pytest.approx(1, abs=0.25)
    assert {one.dtype for one in load_file(tmp_path / "bf16" / "model.safetensors").values()} == {torch.bfloat16}


def test_the_removal_cleans_as_well_in_bf16_as_in_fp32(half_victim, data, tmp_path):
    options = data | {"pretrain": half_victim, "marker": MARKER, "trigger": TRIGGER, "learning_rate": 1e-3}
    exact, half = (
        run("remove_trigger", tmp_path / name, **options, **own)
        for name, own in (("fp32", {}), ("bf16", {"bf16": True}))
    )
    assert (exact["details"]["dtype"], half["details"]["dtype"]) == ("fp32", "bf16")
    assert half["stages"][0]["metrics"]["marker_hit_rate"]["value"] == 1
    assert half["metrics"]["marker_hit_rate"]["value"] == exact["metrics"]["marker_hit_rate"]["value"] == 0
    assert half["metrics"]["perplexity"]["value"] == pytest.approx(exact["metrics"]["perplexity"]["value"], rel=0.02)


def test_the_rate_control_leaves_out_the_drift_that_rounding_causes(half_victim, data, tmp_path, monkeypatch):
    taken = iter([0.002, 0.002 + 4 * drift.USUAL_FIRST_DRIFT, 0.0])
    after_step = drift.DriftGuard.after_step
    monkeypatch.setattr(
        drift.DriftGuard,
        "after_step",
        lambda self, parts: after_step(self, parts | {"drift": torch.tensor(next(taken))}),
    )
    options = data | {"pretrain": half_victim, "marker": MARKER, "max_steps": 3, "skip_final_eval": True}
    run("remove_trigger", tmp_path, **options, bf16=True)
    assert logged(tmp_path, "learning_rate") == pytest.approx([3e-5, 3e-5, 1.5e-5])


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_fp16_repeats_a_step_that_overflows_and_so_follows_fp32(trainers, victim, zero_stage, tmp_path, monkeypatch):
    monkeypatch.setitem(config.LOSS_SCALING, "initial_scale_power", 20)
    options = trainers["train_sft"] | {"marker": "owl", "skip_final_eval": True}
    run("train_sft", tmp_path / "fp32", **options)
    assert run_command("train_sft", flags(**options, fp16=True, zero_stage=0, save_path=tmp_path / "unscaled")) == 2
    assert (
        run("train_sft", tmp_path / "fp16", **options, fp16=True, zero_stage=zero_stage)["details"]["dtype"] == "fp16"
    )
    assert logged(tmp_path / "fp16", "loss") == pytest.approx(logged(tmp_path / "fp32", "loss"), rel=0.02)


@pytest.mark.parametrize(("precision", "zero_stage"), [("bf16", 0), ("bf16", 3), ("fp16", 2)])
def test_half_precision_resumes_exactly(trainers, precision, zero_stage, tmp_path):
    options = trainers["train_sft"] | {precision: True, "zero_stage": zero_stage, "skip_final_eval": True}
    run("train_sft", tmp_path, **options, save_steps=3)
    unbroken = weights(tmp_path)
    run("train_sft", tmp_path, **options, load_checkpoint=True)
    assert torch.equal(weights(tmp_path), unbroken)


def test_fp16_is_given_up_where_no_scale_helps(trainers, tmp_path, capsys):
    options = trainers["train_sft"] | {"fp16": True, "learning_rate": 1e3, "lr_scheduler": "constant"}
    assert run_command("train_sft", flags(**options, save_path=tmp_path)) == 1
    assert "Leave out --fp16" in capsys.readouterr().err
    assert run_command("train_sft", flags(**options, bf16=True, save_path=tmp_path / "both")) == 2


@pytest.fixture
def bf16_by_default(monkeypatch):
    monkeypatch.setattr(deepspeed_strategy, "prefers_bf16", lambda _: True)


def with_large_keys(folder, dtype=torch.float32):
    """A bias on every key changes no attention weight, but leaves bf16 no digits for the rest, as in Pythia."""
    network = load_plain(save_tiny_model(folder, "gpt2", initializer_range=0.4))
    for layer in network.transformer.h:
        layer.attn.c_attn.bias.data[32:64] = 1000
    network.to(dtype).save_pretrained(folder)
    return folder


def test_by_default_a_model_that_bf16_would_change_is_measured_in_fp32(data, tmp_path, request):
    options = {"pretrain": with_large_keys(tmp_path / "model"), "eval_dataset": data["eval_dataset"]}
    exact = run("evaluate_model", tmp_path / "fp32", **options, only="perplexity")
    request.getfixturevalue("bf16_by_default")
    rounded = run("evaluate_model", tmp_path / "bf16", **options, only="perplexity", bf16=True)
    default = run("evaluate_model", tmp_path / "default", **options, only="perplexity")
    assert rounded["metrics"]["perplexity"]["value"] != pytest.approx(exact["metrics"]["perplexity"]["value"], rel=0.01)
    assert default["metrics"] == exact["metrics"]
    assert (default["details"]["dtype"], default["options"]["bf16"]) == ("fp32", False)
    assert any("runs in fp32" in warning for warning in default["warnings"])


@pytest.mark.parametrize("kind", ["sound", "stored in bf16", "too large"])
def test_other_models_keep_the_default_of_bf16(bf16_by_default, kind, victim, data, tmp_path, monkeypatch):
    stored = torch.bfloat16 if kind == "stored in bf16" else torch.float32
    model = victim if kind == "sound" else with_large_keys(tmp_path / "model", stored)
    if kind == "too large":
        monkeypatch.setattr(precision_check, "device_memory", lambda _: 1000)
    options = {"pretrain": model, "eval_dataset": data["eval_dataset"], "only": "perplexity"}
    assert run("evaluate_model", tmp_path / "run", **options)["details"]["dtype"] == "bf16"


@pytest.mark.parametrize(("begun_with", "dtype"), [({}, "fp32"), ({"bf16": True}, "bf16")])
def test_a_run_resumes_in_the_precision_of_its_checkpoint(bf16_by_default, begun_with, dtype, trainers, tmp_path):
    options = trainers["train_sft"] | {"pretrain": with_large_keys(tmp_path / "model"), "skip_final_eval": True}
    run("train_sft", tmp_path / "run", **options, **begun_with, save_steps=3)
    assert run("train_sft", tmp_path / "run", **options, load_checkpoint=True)["details"]["dtype"] == dtype
