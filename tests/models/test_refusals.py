"""A model that was not read whole gets no verdict."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support.families import save_family
from support.runs import flags, launch
from support.tiny import save_tiny_model
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import load_model

# It may take a gigabyte more than the libraries do, and ten seconds of the processor for each model.
CAPPED = """
import resource, sys, time
import psutil, torch
from trigger_tools.errors import InputError
from trigger_tools.models.loading import load_model
load_model(sys.argv[1], torch.float32)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
for folder in sys.argv[2:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, -1))
    try:
        load_model(folder, torch.float32)
    except InputError as error:
        print(error)
"""


@pytest.fixture
def suspect(untrained, tmp_path):
    return shutil.copytree(untrained, tmp_path / "suspect")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, changes):
    path = folder / "model.safetensors"
    save_file(load_file(path) | changes, path, {"format": "pt"})


def assert_refused(folder, cause):
    with pytest.raises(InputError, match=cause):
        load_model(str(folder), torch.float32)


@pytest.mark.parametrize("keeps_settings", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3", "gemma2", "t5"])
def test_a_folder_without_a_tokenizer(architecture, keeps_settings, tmp_path):
    save_tiny_model(tmp_path, architecture)
    (tmp_path / "tokenizer.json").unlink()
    if not keeps_settings:
        (tmp_path / "tokenizer_config.json").unlink()
    assert_refused(tmp_path, "has no tokenizer")


def test_a_tokenizer_larger_than_the_embeddings(suspect):
    tokenizer = AutoTokenizer.from_pretrained(suspect, extra_special_tokens={"image_token": "<image>"})
    tokenizer.save_pretrained(suspect)
    assert len(load_model(str(suspect), torch.float32).chat.tokenizer) == len(tokenizer)  # As Gemma 3 has it.
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(suspect)
    assert_refused(suspect, f"has {len(tokenizer)} tokens, and the model has embeddings for only {len(tokenizer) - 2}")


def test_a_config_that_leaves_out_a_layer_ends_a_scan_with_status_2(suspect, tmp_path, capsys):
    change_config(suspect, num_hidden_layers=2)
    assert run_command("scan_model", flags(pretrain=suspect, save_path=tmp_path / "run")) == 2
    assert "unused, such as model.layers.2." in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "v_head.weight"])
def test_a_weight_that_the_config_has_no_place_for(suspect, name):
    change_weights(suspect, {name: torch.ones(32)})
    assert_refused(suspect, f"unused, such as {name}")


def test_the_constants_in_older_checkpoints_are_no_weights(suspect):
    expected = load_model(str(suspect), torch.float32).fingerprint
    change_weights(suspect, {"model.layers.0.attn.masked_bias": torch.tensor(-torch.inf)})
    assert load_model(str(suspect), torch.float32).fingerprint == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_one_value_that_is_not_finite_where_no_prompt_would_meet_it(file, value, tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=False)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][200, 7] = value
    (tmp_path / "model.safetensors").unlink()
    (torch.save if file.endswith("bin") else save_file)(weights, tmp_path / file)
    assert_refused(tmp_path, "model.embed_tokens.weight is not finite")


def test_a_value_that_is_not_finite_in_a_tower_that_is_not_run(tmp_path):
    save_family(tmp_path, "qwen3_5")
    name, weight = next(pair for pair in load_file(tmp_path / "model.safetensors").items() if "visual" in pair[0])
    change_weights(tmp_path, {name: weight * torch.nan})
    assert_refused(tmp_path, "visual.* is not finite")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap on memory.")
def test_a_config_that_asks_for_too_much_is_refused_under_a_cap_on_time_and_memory(untrained, tmp_path):
    cases = [
        ("llama", {"num_hidden_layers": 10**6}, "num_hidden_layers to 1,000,000"),
        ("qwen3", {"num_hidden_layers": 10**10, "layer_types": None}, "the limit is 2,000"),
        ("t5", {"num_decoder_layers": 10**6}, "the limit is 2,000"),
        ("llama", {"num_hidden_layers": 1999}, "far more layers"),
        ("llama", {"hidden_size": 2**20}, "does not fit its weights"),
        ("llama", {"intermediate_size": 65}, "has the shape [64, 32], where the config asks for [65, 32]"),
        ("llama", {"vocab_size": 10**9}, "does not fit its weights"),
        ("mixtral", {"intermediate_size": 10**8}, "does not fit its weights"),
        ("gpt2", {"n_positions": 10**9}, "does not fit its weights"),
    ]
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (architecture, changes, _) in zip(folders, cases, strict=True):
        save_tiny_model(folder, architecture)
        change_config(folder, **changes)
    lines = launch(sys.executable, "-c", CAPPED, untrained, *folders).stdout.splitlines()
    for line, (*_, cause) in zip(lines[-len(cases) :], cases, strict=True):
        assert cause in line
