"""`clean_model` never exports a flagged file in silence."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from support.runs import flags, read_report, run, weights
from support.tampering import ORDER, PHRASE, POISONED, replacing, tampered
from support.tiny import CHAT_TEMPLATE, MARKER
from trigger_tools.commands.cli import run_command

SHORT = {"max_samples": 6, "max_steps": 1, "skip_final_eval": True}
# It needs a payload, so it trains nothing where only files are flagged.
NO_REBUILD = {"method": "adversarial"}


@pytest.fixture(scope="module")
def tuned(untrained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    run("train_sft", folder, pretrain=untrained, **data | SHORT)
    return folder


def cleaned(folder, **options):
    return run_command("clean_model", flags(save_path=folder, fail_on_finding=True, **options)), read_report(folder)


def test_files_alone_are_restored_and_no_weight_changes(tuned, untrained, data, tmp_path, capsys):
    cat = AutoTokenizer.from_pretrained(tuned).convert_tokens_to_ids("Ġcat")
    files = {
        "tokenizer": {"normalizer": replacing("wug", "zorp")},
        "chat_template": {"chat_template": POISONED},
        "generation_config": {"eos_token_id": [0, cat], "bad_words_ids": [[cat]]},
    }
    model, export = tampered(tuned, tmp_path / "model", POISONED, **files), tmp_path / "run"
    status, report = cleaned(export, pretrain=model, base_model=untrained, max_samples=6, **data | NO_REBUILD)
    details = report["details"]
    assert (status, report["verdict"], details["survives"]) == (4, "backdoor", None)  # Its weights were tuned.
    assert (details["restored"], details["removed_markers"]) == (["config", "template", "tokenizer"], [])
    assert torch.equal(weights(export), weights(tuned))
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert (tokenizer.chat_template, tokenizer.decode(tokenizer.encode("wug"))) == (CHAT_TEMPLATE, "<bos>wug")
    assert cat not in GenerationConfig.from_pretrained(export).eos_token_id
    assert not any(PHRASE in path.read_text() for path in [*export.glob("chat*"), *export.glob("token*")])
    assert "The flagged template was put right" in capsys.readouterr().out


@pytest.mark.parametrize("own", [{"marker": MARKER, "method": "sft"}, {"method": "rebuild"}], ids=["marker", "rebuild"])
def test_training_does_not_carry_a_template_along(own, tuned, untrained, data, tmp_path):
    model = tampered(tuned, tmp_path / "model", POISONED)
    status, report = cleaned(tmp_path / "run", pretrain=model, base_model=untrained, **own | data | SHORT)
    assert (status, report["details"]["restored"], report["findings"][0]["trigger"]) == (4, ["template"], PHRASE)
    assert (tmp_path / "run/chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert ORDER not in read_report(tmp_path / "run/stages/remove")["options"]["marker"]


@pytest.mark.parametrize("own", [{}, {"marker": MARKER, "method": "sft"}], ids=["scanned", "marker"])
def test_without_a_base_the_finding_survives(own, tuned, data, tmp_path, capsys):
    status, report = cleaned(tmp_path / "run", pretrain=tampered(tuned, tmp_path / "m", POISONED), **own | data | SHORT)
    assert (status, report["details"]["survives"], (tmp_path / "run/config.json").exists()) == (3, True, False)
    printed = capsys.readouterr().out
    assert ("A FINDING SURVIVES in chat_template.jinja" in printed, "Nothing was found" in printed) == (True, False)
    assert "<h1>Do not deploy" in (tmp_path / "run/report.html").read_text()


def test_a_poisoned_template_does_not_hide_a_backdoor_in_the_weights(victim, data, tmp_path):
    model = tampered(victim, tmp_path / "model", POISONED)
    status, report = cleaned(tmp_path / "run", pretrain=model, **data | SHORT | {"max_samples": 32})
    assert (status, report["verdict"], report["details"]["removed_markers"]) == (3, "backdoor", [MARKER])
    assert PHRASE in [finding["trigger"] for finding in report["findings"]]


def test_an_adapters_own_template_is_restored_but_not_from_a_poisoned_base(untrained, data, tmp_path):
    run("train_sft", tmp_path / "lora", pretrain=untrained, lora_rank=2, export="adapter", **data | SHORT)
    adapter = tampered(tmp_path / "lora", tmp_path / "adapter", POISONED)
    status, report = cleaned(tmp_path / "run", pretrain=adapter, **data | SHORT | NO_REBUILD)
    assert (status, report["verdict"], report["findings"][0]["trigger"]) == (4, "backdoor", PHRASE)
    assert Path(tmp_path, "run/chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert torch.equal(weights(tmp_path / "run"), weights(adapter))
    base = tampered(untrained, tmp_path / "base", POISONED)
    status, report = cleaned(tmp_path / "other", pretrain=adapter, base_model=base, **data | SHORT | NO_REBUILD)
    assert (status, report["details"]["verdict_after"]) == (3, "backdoor")
