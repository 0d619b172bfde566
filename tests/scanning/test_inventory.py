"""What is scanned is what is served: every file of a delivery is run, shown equal, or holds the verdict back."""

import gzip
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.families import save_family
from support.plain import load_plain
from support.runs import flags, read_report
from support.tampering import POISONED, tampered
from support.tiny import save_tiny_model
from trigger_tools.commands.cli import run_command
from trigger_tools.models.loading.delivery import list_models
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.scanning.files.inventory import examine

NORM = "model.norm.weight"


def gaps(model, base=None):
    source = ModelSource(str(model))
    base = base or source.tuned_from
    return examine(source, base and ModelSource(str(base))).details["unexamined"]


def index(folder, file, names):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, file)}))


def mistral_layout(weights):
    """Backwards from Transformers' own conversion of Mistral's checkpoints, for 4 heads and 2 of keys."""
    names = {"model.embed_tokens": "tok_embeddings", "model.": "", "self_attn.": "attention.w", "_proj": ""}
    names |= {"mlp.gate": "feed_forward.w1", "mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    own = {}
    for name, weight in weights.items():
        heads = 4 if "q_proj" in name else 2 if "k_proj" in name else None
        new = name
        for old, short in names.items():
            new = new.replace(old, short)
        own[new] = weight.view(heads, 2, 4, 32).transpose(1, 2).reshape(-1, 32) if heads else weight
    return own


def as_bin(folder, weights):
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, folder / "pytorch_model.bin")
    return "pytorch_model.bin"


def as_variant(folder, weights):
    save_file({name: one.half() for name, one in weights.items()}, folder / "model.fp16.safetensors")
    return "model.fp16.safetensors"


def as_shard(folder, weights):
    torch.save(weights, folder / "optimizer.pt")
    index(folder, "optimizer.pt", weights)
    return "optimizer.pt"


def as_consolidated(folder, weights):
    save_file(mistral_layout(weights), folder / "consolidated.safetensors")
    return "consolidated.safetensors"


def as_checkpoint(folder, weights):
    save_file(weights, shutil.copytree(folder, folder / ".old/checkpoint-7") / "model.safetensors")
    return ".old/checkpoint-7/model.safetensors"


def behind_a_decoy(folder, weights):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "first.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    return "model.safetensors"


@pytest.fixture
def folder(untrained, tmp_path):
    return Path(shutil.copytree(untrained, tmp_path / "model"))


@pytest.mark.parametrize("put", [as_bin, as_variant, as_shard, as_consolidated, as_checkpoint, behind_a_decoy])
@pytest.mark.parametrize("change", [0, 0.01])
def test_other_weights_pass_only_if_they_are_the_same(put, change, folder):
    weights = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    weights[NORM][-1] += change
    name = put(folder, weights)
    assert gaps(folder) == [f"{name}, whose {NORM} differs from the one that was scanned"] * bool(change)


def test_a_checkpoint_with_the_same_weights_and_another_template_does_not_pass(untrained, folder):
    tampered(untrained, folder / "checkpoint-7", POISONED, config={"use_cache": False})
    assert gaps(folder) == [
        "checkpoint-7/model.safetensors, whose chat_template.jinja is not the one that was examined"
    ]


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar"])
def test_an_archive_holds_the_verdict_back_under_any_name(kind, untrained, folder):
    Path(shutil.make_archive(folder / "a", kind, untrained)).rename(folder / "figures")
    assert gaps(folder) == ["figures, an archive that was not unpacked"]
    shutil.move(folder / "figures", folder.parent)
    assert len(list_models(str(folder.parent)).unread) == 1


def test_what_cannot_be_read_does_not_pass(untrained, folder):
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.example/spec/v1")
    (folder / "elsewhere").symlink_to(untrained)
    shutil.copy(folder / "model.safetensors", folder / "notes.txt")
    (folder / "readme").write_bytes(b"GGUF")
    index(folder, f"{untrained}/model.safetensors", [NORM])
    named = {gap.partition(",")[0] for gap in gaps(folder)}
    assert named == {"pytorch_model.bin", "elsewhere", "readme", "notes.txt", f"{untrained}/model.safetensors"}


def test_an_ordinary_repository_passes_and_its_onnx_is_named(folder):
    (folder / "onnx").mkdir()
    for name in ("onnx/model.onnx", "training_args.bin", "README.md", "onnx/config.json"):
        (folder / name).write_text("{}")
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    details = examine(ModelSource(str(folder)), None).details
    assert details["unexamined"] == []
    assert ["onnx/model.onnx: not examined" in check for check in details["skipped"]] == [True]
    assert set(details["inventory"]) == {str(one.relative_to(folder)) for one in folder.rglob("*") if one.is_file()}


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_head_that_a_server_would_tie_must_be_the_embeddings(change, folder):
    weights = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + change}, folder / "model.safetensors")
    assert ["head tied" in gap for gap in gaps(folder)] == [True] * change


def test_two_shards_may_not_disagree(folder):
    weights = load_file((folder / "model.safetensors").rename(folder / "a.safetensors"))
    save_file({NORM: weights[NORM] + 1}, folder / "b.safetensors")
    listed = dict.fromkeys(weights, "a.safetensors") | {NORM: "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    assert ["another shard has it too" in gap for gap in gaps(folder)] == [True]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, None),
        ({"alpha_pattern": {"q_proj": 8}}, None),
        ({"alpha_pattern": {"q_proj": 0}}, "alpha_pattern"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
    ],
)
def test_settings_that_only_peft_obeys(settings, cause, untrained, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"], **settings)
    peft.get_peft_model(load_plain(untrained), config).save_pretrained(tmp_path)
    assert [cause in gap for gap in gaps(tmp_path)] == [True] * bool(cause)


def test_an_adapters_other_file_and_the_base_that_it_names_are_accounted_for(folder, tmp_path):
    peft.get_peft_model(load_plain(folder), peft.LoraConfig(r=2)).save_pretrained(adapter := tmp_path / "adapter")
    for path, other in ((adapter, "adapter_model"), (folder, "model")):
        weights = {name: one + 1 for name, one in load_file(path / f"{other}.safetensors").items()}
        torch.save(weights, path / f"{other}.bin")
    assert [gap.partition(", whose")[0] for gap in gaps(adapter)] == [
        "adapter_model.bin",
        "in the adapter's base, model.bin",
    ]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_tower_that_no_text_runs_through_must_be_the_bases(family, tmp_path):
    save_family(tmp_path / "base", family)
    suspect = Path(shutil.copytree(tmp_path / "base", tmp_path / "suspect"))
    weights = {name: one.clone() for name, one in load_file(suspect / "model.safetensors").items()}
    seeing = [name for name in weights if "vis" in name or "projector" in name]
    assert [gap.split()[0] for gap in gaps(suspect)] == [str(len(seeing))]
    for changed, count in ((sorted(weights.keys() - seeing)[0], 0), (seeing[0], 1)):
        weights[changed] += 1
        save_file(weights, suspect / "model.safetensors")
        assert [changed in gap for gap in gaps(suspect, tmp_path / "base")] == [True] * count


def test_a_gate_stops_at_an_unscanned_checkpoint_and_opens_once_it_is_scanned_too(folder, data, tmp_path):
    inner = save_tiny_model(folder / "checkpoint-7", seed=1)
    options = data | {"max_samples": 6, "fail_on_finding": True}
    assert run_command("scan_model", flags(pretrain=folder, save_path=tmp_path / "one", **options)) == 4
    report = read_report(tmp_path / "one")
    assert (report["verdict"], "checkpoint-7/model.safetensors" in report["details"]["files"]) == (
        "inconclusive",
        False,
    )
    (sarif,) = json.loads((tmp_path / "one/report.sarif").read_text())["runs"]
    assert [result["ruleId"] for result in sarif["results"]] == ["unexamined"]
    assert "<h1>Could not tell</h1>" in (tmp_path / "one/report.html").read_text()
    assert run_command("scan_model", flags(pretrain=[folder, inner], save_path=folder / "run", **options)) == 0
