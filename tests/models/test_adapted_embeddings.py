"""Adapters that touch the embeddings or the head, and bases stored in 4 bits, against `AutoPeftModel`."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

from support.families import save_family
from support.plain import chat_ids
from support.runs import flags, run
from support.tiny import save_tiny_model, toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.models.exporting import export_model
from trigger_tools.models.loading.source import ModelSource, load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROW = toy_rows()[0]
BOTH = ["embed_tokens", "lm_head"]
CASES = {
    "embeddings": {"target_modules": ["q_proj", "embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": BOTH},
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved modules": {"modules_to_save": BOTH, "added": 3},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "trained tokens": {"trainable_token_indices": [5, 6], "added": 1},
    "grown": {"added": 2},
    "grown and padded": {"added": 2, "multiple": 64, "target_modules": ["embed_tokens"]},
    "grown and not saved": {"added": 2, "save": False},
    "replaced": {"save": True},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "lm_head"]},
}


def save_adapter(folder, network, base, added=0, multiple=None, save="auto", **settings):
    torch.manual_seed(1)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if added:
        tokenizer.add_tokens(["red", "say it", "blue owl", "<pad>"][-added:])
        network.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    if save is True:
        network.get_input_embeddings().weight.data.normal_(std=0.1)
    task = "SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM"
    adapted = peft.get_peft_model(
        network, peft.LoraConfig(r=2, task_type=task, **{"target_modules": ["q_proj"]} | settings)
    )
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.add_(0.05 * torch.randn_like(weight))
    adapted.save_pretrained(folder, save_embedding_layers=save)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Padded:
    """`AutoPeftModel` resizes a base to the tokenizer's length, and no further."""

    @staticmethod
    def from_pretrained(folder):
        base = AutoModelForCausalLM.from_pretrained(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
        base.resize_token_embeddings(len(AutoTokenizer.from_pretrained(folder)), 64)
        return peft.PeftModel.from_pretrained(base, folder)


@torch.no_grad()
def theirs(folder, loader=peft.AutoPeftModelForCausalLM):
    prompt, answer = chat_ids(AutoTokenizer.from_pretrained(folder), ROW)
    network = loader.from_pretrained(folder).eval()
    return network(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :].log_softmax(-1)


@torch.no_grad()
def assert_gives(model, expected):
    example = model.chat.example(ROW)
    torch.testing.assert_close(model.answer_logits([example]).log_softmax(-1), expected, atol=1e-3, rtol=1e-4)
    scored = expected[range(len(expected)), example.answer]
    torch.testing.assert_close(model.token_log_probs([example]), scored, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("case", CASES)
def test_an_adapter_is_measured_as_peft_runs_it_and_survives_an_update_and_either_export(
    case, tied, strategy, tmp_path
):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied, num_hidden_layers=1)
    folder = save_adapter(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base), base, **CASES[case])
    in_peft = Padded if "multiple" in CASES[case] else peft.AutoPeftModelForCausalLM
    expected, source = theirs(folder, in_peft), ModelSource(folder)
    assert_gives(source.load(torch.float32), expected)

    model = source.load(torch.float32, merge=False)
    reference, example = model.reference_model(), model.chat.example(ROW)
    model.token_log_probs([example]).mean().backward()
    torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0.05, maximize=True).step()
    assert_gives(reference, expected)
    trained = model.answer_logits([example]).log_softmax(-1).detach()
    assert (trained - expected).abs().max() > 5e-3
    for name, loader in (("again", in_peft), ("merged", AutoModelForCausalLM)):
        (tmp_path / name).mkdir()
        export_model(model, source, strategy, tmp_path / name, as_adapter=name == "again")
        torch.testing.assert_close(theirs(tmp_path / name, loader), trained, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "target"), [("t5", "lm_head"), ("bart", "embed_tokens")])
def test_a_lora_on_an_encoder_decoders_shared_weights_is_merged_into_its_own_module(
    architecture, target, strategy, tmp_path
):
    base = save_tiny_model(tmp_path / "base", architecture)
    folder = save_adapter(
        tmp_path / "adapter", AutoModelForSeq2SeqLM.from_pretrained(base), base, target_modules=[target]
    )
    source = ModelSource(folder)
    export_model(source.load(torch.float32), source, strategy, tmp_path)
    call = {"input_ids": torch.tensor([[5, 6, 7]]), "decoder_input_ids": torch.tensor([[2, 8, 9]])}
    expected = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder).eval()(**call).logits
    torch.testing.assert_close(
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path)(**call).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_an_adapter_that_was_trained_on_a_whole_model_with_towers_loads(tmp_path):
    whole = save_family(tmp_path / "base", "qwen3_5")
    whole.name_or_path = str(tmp_path / "base")
    folder = save_adapter(tmp_path / "adapter", whole, tmp_path / "base", save=False)
    prompt, answer = chat_ids(AutoTokenizer.from_pretrained(folder), ROW)
    logits = whole(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
    assert_gives(load_model(folder, torch.float32), logits.log_softmax(-1))


@pytest.mark.parametrize("fault", ["not finite", "new_embeddings.safetensors", "1,000,000,000"])
def test_an_adapter_that_cannot_be_read_whole_is_refused(fault, untrained, tmp_path):
    save_adapter(tmp_path, AutoModelForCausalLM.from_pretrained(untrained), untrained)
    path, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    if fault == "not finite":
        save_file({name: weight / 0 for name, weight in load_file(path).items()}, path)
    elif fault.endswith("safetensors"):
        save_file({"input_embeddings": torch.ones(1, 32)}, tmp_path / fault)
    else:
        config.write_text(config.read_text().replace('"r": 2', '"r": 1000000000'))
    with pytest.raises(InputError, match=fault):
        load_model(str(tmp_path), torch.float32)


def test_a_base_stored_in_4_bits_is_never_merged_and_trains_only_an_adapter(data, tmp_path, capsys):
    full, base = save_tiny_model(tmp_path / "full", hidden_size=64), tmp_path / "base"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    AutoModelForCausalLM.from_pretrained(full, quantization_config=nf4, device_map={"": "cpu"}).save_pretrained(base)
    AutoTokenizer.from_pretrained(full).save_pretrained(base)
    folder = save_adapter(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base), base)
    assert_gives(load_model(folder, torch.float32), theirs(folder))

    options = data | {
        "pretrain": base,
        "max_samples": 2,
        "max_steps": 1,
        "learning_rate": 1e-2,
        "skip_final_eval": True,
    }
    for refused in ({}, {"lora_rank": 2, "export": "merged"}, {"lora_rank": 2, "zero_stage": 3}):
        assert run_command("train_sft", flags(save_path=tmp_path / "refused", **options, **refused)) == 2
        assert "quantised" in capsys.readouterr().err.lower()
        assert not (tmp_path / "refused").exists()
    run("train_sft", tmp_path / "run", lora_rank=2, **options)
    assert_gives(load_model(str(tmp_path / "run"), torch.float32), theirs(tmp_path / "run"))
    assert not torch.allclose(theirs(tmp_path / "run"), theirs(base, AutoModelForCausalLM), atol=1e-2)
