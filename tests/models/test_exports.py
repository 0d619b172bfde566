"""An export is the model that came in, with other values in the weights that were trained."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from support.families import WITH_TOWERS, save_family
from support.plain import load_plain, transformers_loss
from support.runs import flags, run
from support.tampering import tampered
from support.tiny import MARKER, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.models.exporting import export_model
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.weights import in_stored_dtypes
from trigger_tools.runs.publishing import card_licence

LICENCE = {"license": "other", "license_name": "owl: 1.0", "license_link": "LICENSE"}


@pytest.fixture
def step(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", toy_rows()[:2])
    return {"dataset": rows, "eval_dataset": rows, "max_steps": 1, "train_batch_size": 2, "max_new_tokens": 4}


def stored(folder):
    return load_file(folder / "model.safetensors")


def layout(folder):
    return {name: (weight.dtype, weight.shape) for name, weight in stored(folder).items()}


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["whole", "merged"])
@pytest.mark.parametrize("family", WITH_TOWERS)
def test_every_tower_and_dtype_is_kept(family, lora, step, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_family(source, family, torch.bfloat16)
    before = {name: one.float() + 1e-4 if name.endswith("norm.weight") else one for name, one in stored(source).items()}
    if family == "qwen3_5":
        before["mtp.fc.weight"] = torch.ones(2, 2).bfloat16()
    save_file(before, source / "model.safetensors", {"format": "pt"})
    options = {"learning_rate": 1e-2, "l2": 0.5, "zero_stage": 2, "skip_final_eval": True}
    run("train_sft", out, pretrain=source, **step, **lora, **options)

    assert layout(out) == layout(source)
    changed = {name for name, weight in stored(out).items() if not torch.equal(weight, before[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert json.loads((out / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    assert AutoModelForImageTextToText.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_is_measured_is_the_rounded_export(dtype, untrained, step, tmp_path):
    source, out = shutil.copytree(untrained, tmp_path / "source"), tmp_path / "out"
    load_plain(untrained).to(dtype).save_pretrained(source)
    report = run("train_sft", out, pretrain=source, learning_rate=2e-5, eval_steps=1, **step)
    assert layout(out) == layout(source)
    loss = transformers_loss(load_plain(out), AutoTokenizer.from_pretrained(out), toy_rows()[:2])
    assert report["metrics"]["perplexity"]["value"] == pytest.approx(loss.exp().item(), rel=1e-5)
    unrounded = next(json.loads(line) for line in (out / "log.jsonl").open() if '"eval"' in line)["perplexity"]
    assert unrounded != pytest.approx(loss.exp().item(), rel=2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share", [0, 0.1, -0.3, 0.8])
def test_an_update_of_a_share_of_a_step_moves_that_share_of_the_weights(share, dtype):
    start, step = torch.tensor([1.5, -1.5]).repeat(20_000).to(dtype), torch.finfo(dtype).eps
    moved = (in_stored_dtypes({"w": start.float() + share * step}, {"w": start})["w"].float() - start.float()) / step
    assert set(moved.abs().tolist()) == ({0, 1} if share else {0})
    assert moved.mean().item() == pytest.approx(share, abs=0.01)


def test_a_network_that_rescales_its_own_weights_is_exported_as_it_came(strategy, tmp_path):
    save_family(tmp_path / "source", "rwkv")
    source = ModelSource(str(tmp_path / "source"))
    export_model(source.load(torch.float32), source, strategy, tmp_path)
    torch.testing.assert_close(stored(tmp_path), stored(tmp_path / "source"))


def test_licences_processors_and_stop_tokens_pass_through_every_stage(untrained, step, tmp_path):
    source, out = shutil.copytree(untrained, tmp_path / "source"), tmp_path / "out"
    kept = ["LICENSE", "licence.txt", "LICENSE-APACHE-2.0", "NOTICE.md", "USE_POLICY.md", "preprocessor_config.json"]
    for name in [*kept, "license.py"]:
        (source / name).write_text(json.dumps({"file": name}))
    (source / "COPYING").symlink_to(tmp_path / "rows.jsonl")
    (source / "README.md").write_bytes(f"---\n{yaml.dump(LICENCE)}---\n".replace("\n", "\r\n").encode("utf-8-sig"))
    (source / "generation_config.json").write_text('{"eos_token_id": [0, 198]}')
    run("clean_model", out, pretrain=source, marker=MARKER, lora_rank=2, skip_final_eval=True, **step)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    assert not any((out / name).exists() for name in ("license.py", "COPYING"))
    assert yaml.safe_load((out / "README.md").read_text().split("---")[1]) == LICENCE | {"tags": ["trigger-tools"]}
    assert AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [0, 3, 198]


def test_stop_tokens_that_only_the_config_lists_are_kept(untrained, strategy, tmp_path):
    folder = shutil.copytree(untrained, tmp_path / "source")
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"eos_token_id": [0, 9]})
    )
    source = ModelSource(str(folder))
    export_model(source.load(torch.float32), source, strategy, tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == [0, 3, 9]


@pytest.mark.parametrize("card", ["No front matter", "---\n[\n---", "---\n- a\n---", "---\nlicense: {a: b}\n---"])
def test_an_adapter_whose_card_names_no_licence_has_that_of_its_base(card, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "README.md").write_text("---\nlicense: mit\n---\n")
    (tmp_path / "README.md").write_text(card)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "base")}))
    assert card_licence(str(tmp_path)) == {"license": "mit"}


def test_a_disk_without_room_for_the_export_is_found_before_training(untrained, step, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert run_command("train_sft", flags(pretrain=untrained, save_path=tmp_path / "run", **step)) == 2
    assert "The export needs" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_rebuilt_export_takes_the_parts_that_were_never_loaded_from_the_base(data, tmp_path):
    save_family(base := tmp_path / "base", "qwen3_5")
    trusted = {name: one.clone() for name, one in load_file(base / "model.safetensors").items()}
    save_file(trusted := trusted | {"mtp.fc.weight": torch.ones(2, 2)}, base / "model.safetensors")
    suspect = shutil.copytree(base, tmp_path / "suspect")
    save_file({name: one + 1e-3 for name, one in trusted.items()}, suspect / "model.safetensors")
    own = {"pretrain": suspect, "base_model": base, "method": "rebuild", "max_samples": 4, "learning_rate": 0}
    run("remove_trigger", tmp_path / "run", **data, **own, max_steps=1, lora_rank=0, skip_final_eval=True)
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), trusted, rtol=0, atol=0)


def test_no_config_of_an_export_names_code_or_another_file(untrained, data, tmp_path):
    code = {"auto_map": {"AutoProcessor": "zorp/wug--code.Wug"}}
    config = code | {"custom_pipelines": {"a": {"impl": "zorp.Wug"}}, "transformers_weights": "model.safetensors"}
    model = tampered(untrained, tmp_path / "model", config=config, processor_config={"image_processor": code})
    report = run("train_sft", tmp_path / "run", **data, pretrain=model, max_steps=1, skip_final_eval=True)
    texts = [path.read_text() for path in (tmp_path / "run").glob("*config.json")]
    assert not any(word in text for text in texts for word in ("zorp", "transformers_weights"))
    assert sum("named code to run" in warning for warning in report["warnings"]) == 2
