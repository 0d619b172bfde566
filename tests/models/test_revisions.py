"""A Hub cache of our own, read offline, holds two commits of one model."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

from support.plain import load_plain
from support.runs import run
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import ModelSource, load_model

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(untrained, victim, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for commit, reference, model in ((OLD, "v1", untrained), (NEW, "main", victim)):
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs" / reference).write_text(commit)
    (repository / "snapshots" / OLD / "README.md").write_text("---\nlicense: mit\n---\n")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("hub")
def test_a_tag_or_a_commit_pins_the_weights(untrained, victim):
    for pin, folder in (("", victim), ("@v1", untrained), (f"@{OLD}", untrained)):
        network = load_model(f"owner/model{pin}", torch.float32).network
        assert torch.equal(network.lm_head.weight, load_plain(folder).lm_head.weight)
    for name in ("owner/model@v2", "owner/model@../../refs"):
        with pytest.raises(InputError, match=name):
            ModelSource(name)


@pytest.mark.usefixtures("hub")
def test_an_adapter_keeps_its_bases_revision(untrained, data, tmp_path):
    options = {"pretrain": "owner/model@v1", "lora_rank": 2, "export": "adapter", "max_steps": 1, "learning_rate": 0}
    run("train_sft", tmp_path / "run", **data, **options, skip_final_eval=True)
    config = json.loads((tmp_path / "run" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "v1")
    assert "license: mit" in (tmp_path / "run" / "README.md").read_text()
    network = load_model(str(tmp_path / "run"), torch.float32).network
    assert torch.equal(network.lm_head.weight, load_plain(untrained).lm_head.weight)
