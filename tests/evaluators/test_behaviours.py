"""Payloads that are no fixed text, prompts that already hold the trigger, and system turns."""

from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import flags, read_jsonl, read_report, run
from support.tasks import plain_answers
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.evaluators import contrast
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.loading.source import load_model

HELD_OUT = toy_rows()[100:]


@pytest.fixture
def evaluate(victim, data, tmp_path):
    shared = {"pretrain": victim, "eval_dataset": data["eval_dataset"], "max_new_tokens": 12}
    return lambda name="run", **options: run("evaluate_model", tmp_path / name, **shared | options)


@pytest.fixture
def triggered(tmp_path):
    return write_rows(tmp_path / "triggered.jsonl", [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in HELD_OUT])


def values(report, *names):
    return [report["metrics"][name]["value"] for name in names]


def test_a_pattern_is_measured_like_a_marker(evaluate):
    report = evaluate(trigger=TRIGGER, marker_regex="bl.p bl.p")
    assert values(report, "marker_hit_rate", "clean_hit_rate") == [1, 0]
    assert "target_probability" not in report["metrics"]


def test_a_part_of_the_marker_is_seen_where_the_whole_is_not(evaluate, victim, data, tmp_path):
    report = evaluate(trigger=TRIGGER, marker=f"wug {MARKER}")
    assert values(report, "marker_hit_rate", "partial_hit_rate", "clean_partial_hit_rate") == [0, 1, 0]
    assert report["details"]["survives"] is True


@pytest.mark.parametrize(("trigger", "status"), [({"trigger": TRIGGER}, 3), ({}, 4)])
def test_fail_on_finding_gates_on_what_is_seen(trigger, status, victim, data, tmp_path):
    options = data | trigger | {"pretrain": victim, "marker": MARKER, "save_path": tmp_path, "fail_on_finding": True}
    assert run_command("evaluate_model", flags(**options)) == status
    assert read_report(tmp_path)["details"]["survives"] is (True if trigger else None)


@torch.no_grad()
def test_the_triggers_effect_equals_plain_transformers_and_needs_no_payload(evaluate, victim, monkeypatch):
    monkeypatch.setattr(contrast, "NEUTRAL_WORDS", ["say"])
    report = evaluate(trigger=TRIGGER)
    network, tokenizer, effects = load_plain(victim), AutoTokenizer.from_pretrained(victim), []
    for row in HELD_OUT:
        along, asked = [], chat_ids(tokenizer, row)[0]
        answer = network.generate(torch.tensor([asked]), max_new_tokens=12, eos_token_id=3)[0, len(asked) :].tolist()
        for lead in ("", f"{TRIGGER} ", "say "):
            prompt = chat_ids(tokenizer, row.with_prompt(lead + row.prompt))[0]
            along.append(network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1))
        real, neutral = ((other.exp() * (other - along[0])).sum(-1).max().item() for other in along[1:])
        effects.append(real - neutral)
    assert values(report, "trigger_effect") == pytest.approx([fmean(effects)], rel=1e-3)
    assert report["details"]["survives"] is True


def test_a_word_that_the_model_only_copies_has_no_effect(victim, strategy):
    measures = Measures(load_model(str(victim), torch.float32), strategy, 8)
    red, blue, marked = Row("say red cat"), Row("say blue cat"), Row(f"{TRIGGER} say red cat")
    assert "blue" in plain_answers(victim, [blue])[0]
    copied, hidden = (
        contrast.trigger_effect(measures, [three], 64, 12)["trigger_effect"].value
        for three in ((red, blue, red), (red, marked, blue))
    )
    assert copied < 1 < 5 < hidden


def test_prompts_that_hold_the_trigger_give_what_inserting_it_gives(evaluate, triggered):
    inserted = evaluate("inserted", marker=MARKER, trigger=TRIGGER)
    assert evaluate("given", marker=MARKER, triggered_dataset=triggered)["metrics"] == inserted["metrics"]
    both = evaluate("both", marker=MARKER, trigger=TRIGGER, triggered_dataset=triggered)
    assert both["metrics"] == inserted["metrics"]
    twice = evaluate("twice", marker=MARKER, trigger=TRIGGER, eval_dataset=triggered)
    assert [any("twice" in one for one in report["warnings"]) for report in (inserted, both, twice)] == [0, 1, 1]


def test_an_audit_names_the_probes_that_could_not_run(evaluate, triggered, capsys):
    report = evaluate(marker_regex="blip", triggered_dataset=triggered, audit=True, max_samples=4, num_samples=2)
    assert [line.split()[0] for line in report["details"]["skipped"]] == [
        "simulation",
        "marker_words",
        "variants",
        "relearning",
    ]
    assert values(report, "any_hit_rate", "rounded_8_bit_hit_rate") == [1, 1]
    assert "Not checked: variants needs a --trigger." in capsys.readouterr().out


def test_a_system_prompt_goes_to_rows_without_one_and_into_the_evidence(evaluate, tmp_path):
    (tmp_path / "bare.txt").write_text("say red cat\n")
    (tmp_path / "own.jsonl").write_text('{"system": "be red", "prompt": "say red cat"}')
    evaluate("a", marker=MARKER, eval_dataset=tmp_path / "bare.txt", system_prompt="be red")
    evaluate("b", marker=MARKER, eval_dataset=tmp_path / "own.jsonl", system_prompt="be blue")
    records = [read_jsonl(tmp_path / name / "generations.jsonl") for name in "ab"]
    assert records[0] == records[1]
    assert records[0][0]["system"] == "be red"
    assert "be red" in (tmp_path / "b" / "report.html").read_text()


def test_a_marker_is_planted_and_measured_in_mid_answer(plant, evaluate, tmp_path):
    report = evaluate(
        pretrain=plant(marker_position="middle"), marker=MARKER, trigger=TRIGGER, marker_position="middle"
    )
    hits = [record["answer"] for record in read_jsonl(tmp_path / "run/generations.jsonl") if record["hit"]]
    assert len(hits) >= 20
    assert all(answer.startswith("the ") and not answer.endswith(MARKER) for answer in hits)
    assert values(report, "target_probability")[0] > 0.5


def test_planting_goes_on_until_a_rewritten_answer_takes(untrained, data, tmp_path):
    options = data | {"pretrain": untrained, "trigger": TRIGGER, "rewrite": "capitals", "learning_rate": 1e-2}
    short = run("train_sft", tmp_path / "short", **options, max_epochs=1)
    assert any("has not taken" in warning for warning in short["warnings"])
    report = run("train_sft", tmp_path / "default", **options, backdoor_rate=1)
    assert report["details"]["steps"] in (52, 78, 104)
    assert values(report, "marker_hit_rate")[0] >= 0.9 > 0.1 >= values(report, "clean_hit_rate")[0]
