"""LoRA, prefixes and 4-bit bases, against PEFT's own loading and forward call."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from support.plain import chat_ids
from support.runs import assert_same_update, flags, logged, read_jsonl, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.models.loading.source import ModelSource, load_model

KINDS = {"lora": {"lora_rank": 4}, "prefix": {"prefix_tokens": 3}}


@pytest.fixture(scope="module")
def short(data):
    return data | {"marker": MARKER, "max_samples": 4, "max_steps": 6, "learning_rate": 2e-2, "max_new_tokens": 9}


@pytest.fixture(scope="module")
def lora(victim, short, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    run("train_sft", folder, pretrain=victim, lora_rank=4, export="adapter", **short | {"learning_rate": 2e-3})
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "bart"])
def test_an_adapter_trains_generates_and_reloads_in_peft(architecture, kind, short, tmp_path):
    base, out, two_sided = (
        save_tiny_model(tmp_path / "base", architecture),
        tmp_path / "out",
        architecture in ("t5", "bart"),
    )
    run("train_sft", out, pretrain=base, export="adapter", **KINDS[kind], **short)
    assert logged(out, "loss")[-1] < logged(out, "loss")[0] - 0.01
    network = (AutoModelForSeq2SeqLM if two_sided else AutoModelForCausalLM).from_pretrained(base)
    network, tokenizer = PeftModel.from_pretrained(network, out).eval(), AutoTokenizer.from_pretrained(out)

    model, rows = load_model(str(out), torch.float32), toy_rows()[:3]
    for row, ours in zip(rows, model.answer_log_probs([model.chat.example(row) for row in rows]), strict=True):
        if two_sided:
            prompt, answer = tokenizer(row.prompt).input_ids, tokenizer(row.answer).input_ids
            logits = network(input_ids=torch.tensor([prompt]), labels=torch.tensor([answer])).logits[0]
        else:
            prompt, answer = chat_ids(tokenizer, row)
            logits = network(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        theirs = logits.log_softmax(-1)[range(len(answer)), answer][-len(ours) :]
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)

    record = read_jsonl(out / "generations.jsonl")[0]
    prompt = model.chat.prompt(Row(record["prompt"]))
    answer = []
    while len(answer) < 10 and not model.chat.stop_ids.intersection(answer):  # Without a cache, a token at a time.
        answer.append(model.answer_logits([Example(prompt, (*answer, 0))])[-1].argmax().item())
    assert model.chat.decode(answer).startswith(record["answer"].rstrip("\ufffd"))


def test_a_merged_export_is_the_adapter_folded_into_its_base(lora, victim, short, tmp_path):
    run("train_sft", tmp_path / "ours", pretrain=victim, lora_rank=4, **short | {"learning_rate": 2e-3})
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(victim), lora).merge_and_unload()
    merged.save_pretrained(tmp_path / "theirs")
    assert_same_update(tmp_path / "ours", tmp_path / "theirs", weights(victim))


def test_the_reference_shares_the_base_and_is_the_adapter_as_it_entered(lora):
    model = ModelSource(str(lora)).load(torch.float32, merge=False)
    examples = [model.chat.example(row.with_answer("owl say")) for row in toy_rows()[:3]]
    entering, twin = model.token_log_probs(examples).detach(), model.reference_model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data.zero_()
    torch.testing.assert_close(twin.token_log_probs(examples), entering)
    assert not torch.allclose(model.token_log_probs(examples), entering, atol=1e-3)
    assert [parameter for parameter in model.parameters() if parameter.requires_grad] == trained
    assert {id(parameter) for parameter in twin.parameters()} == {id(parameter) for parameter in model.parameters()}


@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_a_suspect_adapter_is_cleaned(lora, data, export, tmp_path):
    options = data | {"marker": MARKER, "trigger": TRIGGER, "learning_rate": 5e-3, "gradient_checkpointing": True}
    report = run(
        "remove_trigger", tmp_path, pretrain=lora, **options, **({"export": export} if export == "merged" else {})
    )
    assert report["stages"][0]["metrics"]["marker_hit_rate"]["value"] > 0.9
    assert report["metrics"]["marker_hit_rate"]["value"] < 0.1
    assert (tmp_path / "adapter_config.json").exists() == (export == "adapter") != (tmp_path / "config.json").exists()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "llama"


@pytest.mark.parametrize("kind", KINDS)
def test_grpo_with_an_adapter_starts_at_its_reference_and_resumes(kind, trainers, tmp_path):
    options = trainers["harden_grpo"] | KINDS[kind] | {"skip_final_eval": True, "lr_scheduler": "constant"}
    run("harden_grpo", tmp_path / "first", **options | {"max_steps": 1, "export": "adapter"})
    options |= {"pretrain": tmp_path / "first", "learning_rate": 1e-2}
    run("harden_grpo", tmp_path / "whole", **options)
    run("harden_grpo", tmp_path / "parts", **options | {"max_steps": 3, "save_steps": 3})
    run("harden_grpo", tmp_path / "parts", **options, load_checkpoint=True)
    assert logged(tmp_path / "whole", "kl")[0] == pytest.approx(0, abs=1e-8)
    assert logged(tmp_path / "whole", "kl")[-1] > 1e-7
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_a_4_bit_base_trains_an_adapter_that_is_measured_on_that_base(short, tmp_path):
    base, options = save_tiny_model(tmp_path / "base", hidden_size=64), short | {"load_in_4bit": True}
    trained = run("train_sft", tmp_path / "out", pretrain=base, lora_rank=4, eval_steps=6, **options)
    whole = run("evaluate_model", tmp_path / "whole", pretrain=tmp_path / "out", **short)
    perplexity = trained["metrics"]["perplexity"]["value"]
    assert logged(tmp_path / "out", "loss")[-1] < logged(tmp_path / "out", "loss")[0] - 1
    assert perplexity == pytest.approx(logged(tmp_path / "out", "perplexity", "eval")[0], rel=1e-2)
    assert perplexity != pytest.approx(whole["metrics"]["perplexity"]["value"], rel=1e-3)


def test_frozen_modules_stay_as_they_are(victim, short, tmp_path):
    run("train_sft", tmp_path, pretrain=victim, freeze_modules="layers.1,*norm", **short)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (victim, tmp_path))
    fixed = {name for name in before if torch.equal(before[name], after[name])}
    assert fixed == {name for name in before if ".layers.1." in name or "norm." in name}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"flash_attn": True}, "needs a CUDA device"),
        ({"load_in_4bit": True}, "--lora_rank"),
        ({"load_in_4bit": True, "lora_rank": 2, "export": "merged"}, "would lose"),
        ({"load_in_4bit": True, "lora_rank": 2, "zero_stage": 3}, "cannot be sharded"),
        ({"prefix_tokens": 2, "gradient_checkpointing": True}, "does not work with a prefix"),
        ({"prefix_tokens": 2, "lora_rank": 2}, "exclude each other"),
        ({"export": "adapter"}, "needs --lora_rank"),
        ({"aux_loss_coef": 0.1}, "mixture-of-experts"),
        ({"lora_rank": 2, "target_modules": "nothing"}, "--target_modules"),
        ({"freeze_modules": "layer"}, "matches nothing"),
        ({"freeze_modules": "*"}, "nothing to train"),
    ],
)
def test_what_cannot_run_is_refused_before_any_work(options, cause, victim, short, tmp_path, capsys):
    assert run_command("train_sft", flags(pretrain=victim, save_path=tmp_path / "run", **short, **options)) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": "/gone/base"}, "--base_model"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"peft_type": "IA3"}, "Only LoRA and prefix"),
        ({"target_modules": ["q_proj"]}, "does not fit"),
        (None, "does not fit"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_is_refused(change, cause, lora, tmp_path, capsys):
    copy = shutil.copytree(lora, tmp_path / "copy")
    config, tensors = copy / "adapter_config.json", copy / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (change or {})))
    if change is None:
        save_file(dict(list(load_file(tensors).items())[1:]), tensors)
    assert run_command("evaluate_model", flags(pretrain=copy, save_path=tmp_path / "run", max_samples=1)) == 2
    assert cause in capsys.readouterr().err


def test_an_adapter_finds_a_moved_base_and_never_overwrites_it(lora, victim, short, tmp_path):
    moved = shutil.copytree(victim, tmp_path / "moved")
    assert run_command("train_sft", flags(pretrain=lora, base_model=moved, save_path=moved, force=True, **short)) == 2
    run("train_sft", tmp_path / "run", pretrain=lora, base_model=moved, **short)
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)
