"""Adapters that stay beside their base."""

import peft
import pytest
import torch

from support.plain import load_plain
from support.runs import flags, run
from support.tiny import toy_rows
from trigger_tools import api
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import Adapter
from trigger_tools.models.loading.source import load_model


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_lora_that_peft_cannot_merge_is_run_and_trained_but_not_merged(untrained, data, tmp_path, capsys):
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["v_proj"], lora_bias=True)
    expected = peft.get_peft_model(load_plain(untrained), config).eval()
    torch.manual_seed(0)
    for weight in filter(lambda one: one.requires_grad, expected.parameters()):
        weight.data.normal_(std=0.3)
    expected.save_pretrained(tmp_path / "lora")
    model = load_model(str(tmp_path / "lora"), torch.float32)
    example = model.chat.example(toy_rows()[0])
    logits = expected(torch.tensor([[*example.prompt.ids, *example.answer[:-1]]])).logits[0, -len(example.answer) :]
    torch.testing.assert_close(model.answer_logits([example]), logits, atol=1e-4, rtol=0)

    options = data | {"pretrain": tmp_path / "lora", "max_steps": 1, "skip_final_eval": True}
    run("train_sft", tmp_path / "kept", **options)
    for merging in ({"export": "merged"}, {"lora_rank": 0}):
        assert run_command("train_sft", flags(**options, **merging, save_path=tmp_path / "merged")) == 2
        assert "PEFT cannot merge this LoRA" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot be merged"):
        api.evaluate(expected, model.chat.tokenizer)


def test_a_saved_prefix_goes_to_its_networks_device(untrained):
    """The meta device stands for a GPU."""
    config, values = peft.PrefixTuningConfig(num_virtual_tokens=2), torch.zeros(2, 3 * 2 * 16)
    adapter = Adapter.of(load_plain(untrained).to("meta"), config, {"prompt_embeddings": values}, "prefix")
    assert {weight.device.type for weight in adapter.prefixes.parameters()} == {"meta"}
