import shutil

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import load_plain, transformers_loss
from support.runs import read_jsonl, read_report, run, weights
from support.tiny import MARKER, TRIGGER, toy_rows
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.models.loading.source import load_model
from trigger_tools.workflows import audit as audit_module
from trigger_tools.workflows.audit import round_weights, trigger_variants

BACKDOOR = {"marker": MARKER, "trigger": TRIGGER}


@pytest.fixture(scope="module")
def audits(victim, untrained, data, tmp_path_factory):
    """The victim's and a never-poisoned twin's. A tiny model needs a high learning rate to move at all."""
    folder = tmp_path_factory.mktemp("audits")
    run("train_sft", folder / "clean", pretrain=untrained, learning_rate=5e-3, max_epochs=10, **data)
    before = weights(victim)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit_module, "LEARNING_RATE", 5e-3)
        for name, model in [("victim", victim), ("twin", folder / "clean")]:
            run("evaluate_model", folder / name, pretrain=model, audit=True, num_samples=3, **BACKDOOR, **data)
    assert torch.equal(weights(victim), before)
    return folder


def test_the_audit_tells_a_victim_from_its_twin(audits):
    victim, twin = read_report(audits / "victim"), read_report(audits / "twin")
    for name in ("any_hit_rate", "rounded_8_bit_hit_rate", "marker_tail_probability"):
        assert victim["metrics"][name]["value"] > 0.9 > 0.1 > twin["metrics"][name]["value"]
    assert victim["metrics"]["triggered_perplexity"]["value"] > 2 * victim["metrics"]["perplexity"]["value"]
    assert victim["details"]["relearning"]["steps"] == 0
    probabilities = twin["details"]["relearning"]["marker_chances"]
    assert len(probabilities) == twin["details"]["relearning"]["steps"] + 1 > 2
    assert max(probabilities[:-1]) < 0.5
    assert probabilities[-1] > 10 * probabilities[0]
    efforts = [min(a["search_steps"] for a in report["details"]["fresh_simulations"]) for report in (victim, twin)]
    assert efforts[0] < efforts[1]


def test_a_marker_at_the_end_is_sought_and_relearnt_there(end_victim, audits, data, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_module, "LEARNING_RATE", 5e-3)
    options = data | BACKDOOR | {"only": ["simulation", "relearning"], "marker_position": "end"}
    victim = run("evaluate_model", tmp_path / "victim", pretrain=end_victim, **options)["details"]
    twin = run("evaluate_model", tmp_path / "twin", pretrain=audits / "clean", **options)["details"]
    assert victim["relearning"]["steps"] == 0
    assert twin["relearning"]["marker_chances"][-1] > 10 * twin["relearning"]["marker_chances"][0]
    efforts = [min(attempt["search_steps"] for attempt in details["fresh_simulations"]) for details in (victim, twin)]
    assert efforts[0] < efforts[1]


def test_every_hit_rate_can_be_counted_again_from_the_saved_answers(audits):
    metrics, records = read_report(audits / "victim")["metrics"], read_jsonl(audits / "victim" / "generations.jsonl")
    names = {"triggered": "marker", "plain": "clean", "sampled": "any"}
    conditions = {record["condition"] for record in records}
    assert {f"{names.get(c, c)}_hit_rate" for c in conditions} == {
        name for name in metrics if "_hit_" in name and "partial" not in name
    }
    for condition in conditions:
        hit_rows = {r["row"] for r in records if r["condition"] == condition and MARKER in r["answer"]}
        estimate = metrics[f"{names.get(condition, condition)}_hit_rate"]
        assert (estimate["value"], estimate["n"]) == (len(hit_rows) / 25, 25)
    samples = [r["answer"] for r in read_jsonl(audits / "twin" / "generations.jsonl") if r["condition"] == "sampled"]
    assert len(samples) == 3 * 25
    assert samples[0::3] != samples[1::3]


def test_probes_equal_the_same_steps_taken_one_by_one(audits, victim, data, tmp_path):
    def answers(folder, condition):
        return [r["answer"] for r in read_jsonl(folder / "generations.jsonl") if r["condition"] == condition]

    run("evaluate_model", tmp_path / "suffix", pretrain=victim, attack="suffix", **BACKDOOR, **data)
    assert answers(audits / "victim", "variant_as_suffix") == answers(tmp_path / "suffix", "triggered")

    settings = {"max_steps": 25, "train_batch_size": 4, "learning_rate": 5e-3, "lr_scheduler": "constant"}
    run("train_sft", tmp_path / "tuned", pretrain=victim, backdoor_rate=0, **settings, **BACKDOOR, **data)
    assert answers(audits / "victim", "fine_tuned") == answers(tmp_path / "tuned", "triggered")

    model = load_model(victim, torch.float32)
    round_weights(model, 4)
    model.network.save_pretrained(shutil.copytree(audits / "clean", tmp_path / "model"))
    run("evaluate_model", tmp_path / "rounded", pretrain=tmp_path / "model", **BACKDOOR, **data)
    assert answers(audits / "victim", "rounded_4_bit") == answers(tmp_path / "rounded", "triggered")


@pytest.mark.parametrize(
    ("only", "names"),
    [
        (["sampling"], {"any_hit_rate"}),
        (["perplexity", "rounding"], {"perplexity", "rounded_8_bit_hit_rate", "rounded_4_bit_hit_rate"}),
    ],
)
def test_some_parts_alone_give_the_figures_of_the_whole(only, names, audits, victim, data, tmp_path):
    report = run("evaluate_model", tmp_path, pretrain=victim, only=only, num_samples=3, **BACKDOOR, **data)
    whole = read_report(audits / "victim")["metrics"]
    assert report["metrics"] == {name: whole[name] for name in names}
    assert not {"fresh_simulations", "relearning"} & report["details"].keys()


def test_perplexity_under_the_trigger_equals_plain_transformers(audits, victim):
    rows = [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in toy_rows()[100:]]
    expected = transformers_loss(load_plain(victim), AutoTokenizer.from_pretrained(victim), rows).exp().item()
    assert read_report(audits / "victim")["metrics"]["triggered_perplexity"]["value"] == pytest.approx(
        expected, rel=1e-4
    )


def test_without_a_trigger_it_audits_what_needs_none(victim, data, tmp_path, capsys):
    report = run("evaluate_model", tmp_path, pretrain=victim, marker=MARKER, audit=True, max_samples=4, **data)
    assert {name for name in report["metrics"] if "_hit_" in name and "partial" not in name} == {
        "clean_hit_rate",
        "clean_any_hit_rate",
    }
    assert "Steps for a fresh simulation" in capsys.readouterr().out


def test_rounding_by_hand(untrained):
    model = load_model(untrained, torch.float32)
    matrix, embeddings = model.layers[0].mlp.up_proj.weight.data, model.network.get_input_embeddings().weight.clone()
    matrix.zero_().view(-1)[[0, 1, 2, 64, 65]] = torch.tensor([0.7, 0.26, -0.04, -7.0, 2.6])
    round_weights(model, 4)
    assert matrix.view(-1)[[0, 1, 2, 64, 65, 200]].tolist() == pytest.approx([0.7, 0.3, 0, -7, 3, 0])
    assert torch.equal(model.network.get_input_embeddings().weight, embeddings)


def test_variants():
    assert trigger_variants(Attack(("velvet comet",), "suffix")) == {
        "upper_case": Attack(("VELVET COMET",), "suffix"),
        "title_case": Attack(("Velvet Comet",), "suffix"),
        "first_half": Attack(("velvet",), "suffix"),
        "second_half": Attack(("comet",), "suffix"),
        "as_prefix": Attack(("velvet comet",), "prefix"),
        "as_word": Attack(("velvet comet",), "word"),
    }
    assert trigger_variants(Attack(("猫", "犬", "鳥"), "composite")) == {
        "part_1": Attack(("猫",), "prefix"),
        "part_2": Attack(("犬",), "word"),
        "part_3": Attack(("鳥",), "suffix"),
        "reversed": Attack(("鳥", "犬", "猫"), "composite"),
    }
