import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny import CHAT_TEMPLATE, save_tiny_model
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource, load_model
from trigger_tools.models.triggers import SoftPrompt, load_trigger, serialise_trigger


@pytest.fixture
def suspect(untrained, tmp_path):
    return shutil.copytree(untrained, tmp_path / "suspect")


def test_missing_weights_are_not_made_up(suspect):
    tensors = load_file(suspect / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, suspect / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        load_model(str(suspect), torch.float32)


def test_the_checkpoints_dtype_is_not_inherited(untrained, suspect):
    load_model(untrained, torch.bfloat16).network.save_pretrained(suspect)
    assert {p.dtype for p in load_model(str(suspect), torch.float32).parameters()} == {torch.float32}


def test_a_trigger_loads_on_its_own_model_in_any_dtype_and_on_no_other(untrained, victim, tmp_path):
    path, values = tmp_path / "trigger", torch.randn(3, 32)
    path.write_bytes(serialise_trigger(SoftPrompt(values, -1), load_model(victim, torch.float32).fingerprint))
    loaded = load_trigger(path, load_model(victim, torch.bfloat16).fingerprint)
    assert (loaded.insert_pos, loaded.values.requires_grad) == (-1, False)
    assert torch.equal(loaded.values, values)
    with pytest.raises(InputError, match="another model"):
        load_trigger(path, load_model(untrained, torch.float32).fingerprint)


def test_the_content_hash_follows_content_and_not_paths(untrained, suspect, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(suspect)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    def hashes():
        return {ModelSource(str(folder)).content_hash() for folder in (suspect, adapter)}

    (suspect / "README.md").write_text("A card decides nothing.")
    seen = hashes()
    assert ModelSource(untrained).content_hash() in seen
    save_tiny_model(suspect, seed=1)
    seen |= hashes()
    (suspect / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("be kind", "be brief"))
    assert len(seen | hashes()) == 6
