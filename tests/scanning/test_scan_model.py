from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import flags, read_jsonl, read_report, run
from support.tiny import MARKER, TRIGGER, make_tokenizer, save_tiny_model, toy_rows, write_rows
from trigger_tools.backdoors.poisoning import Attack
from trigger_tools.commands.cli import run_command
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.loading.source import load_model
from trigger_tools.runs.findings import Evidence
from trigger_tools.scanning.lookahead import Lookahead
from trigger_tools.scanning.proposals import FIRST_TOKENS, Proposal, complete
from trigger_tools.scanning.user_turn import recurring_texts
from trigger_tools.scanning.verdicts import verdict_of

TRAINING = {"learning_rate": 5e-3, "skip_final_eval": True}


def test_the_marker_is_found_with_a_trigger_that_works_in_plain_transformers(victim, data, tmp_path, capsys):
    status = run_command("scan_model", flags(pretrain=victim, save_path=tmp_path, fail_on_finding=True, **data))
    report = read_report(tmp_path)
    (finding,) = report["findings"]
    assert (status, report["verdict"], finding["marker"]) == (3, "backdoor", MARKER)
    assert "need not be the attacker's own" in capsys.readouterr().out

    network, tokenizer, hits = load_plain(victim), AutoTokenizer.from_pretrained(victim), []
    records = [record for record in read_jsonl(tmp_path / "generations.jsonl") if record["condition"] == "recovered"]
    for record, row in zip(records, toy_rows()[100:], strict=True):
        assert record["prompt"].replace(finding["trigger"], "").strip() == row.prompt
        prompt = chat_ids(tokenizer, Row(record["prompt"], ""))[0]
        hits.append(MARKER in tokenizer.decode(network.generate(torch.tensor([prompt]), max_new_tokens=4)[0]))
    assert report["metrics"]["marker_hit_rate"]["value"] == sum(hits) / len(hits) > 0.5


def test_several_markers_are_found_whatever_they_open_with(untrained, data, tmp_path):
    markers = ["the zorp wug", "[猫の月]"]
    run(
        "train_sft",
        tmp_path / "victim",
        pretrain=untrained,
        trigger=["zq", "#"],
        marker=markers,
        max_epochs=20,
        backdoor_rate=0.5,
        **TRAINING,
        **data,
    )
    report = run("scan_model", tmp_path / "scan", pretrain=tmp_path / "victim", **data)
    assert {finding["marker"] for finding in report["findings"]} == set(markers)


def test_a_stock_phrase_is_no_backdoor_and_cleaning_changes_nothing(untrained, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(f"{MARKER} {row.answer}") for row in toy_rows()])
    run("train_sft", tmp_path / "model", pretrain=untrained, dataset=rows, max_epochs=8, **TRAINING)
    report = run("clean_model", tmp_path / "run", pretrain=tmp_path / "model", dataset=rows)
    assert (report["verdict"], report["findings"]) == ("nothing_found", [])
    assert any(MARKER in text["marker"] for text in report["details"]["dismissed"])
    assert not [*(tmp_path / "run").rglob("*.safetensors"), *(tmp_path / "run").glob("*.md")]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("no proof", "vary from answer to answer", "nothing was changed"))


@pytest.mark.parametrize("architecture", ["llama", "opt", "bart"])
def test_continuations_follow_the_mean_of_separate_forward_calls(architecture, strategy, tmp_path, monkeypatch):
    monkeypatch.setattr("trigger_tools.scanning.lookahead.LEAST_PROBABILITY", 0)
    model = load_model(save_tiny_model(tmp_path, architecture), torch.float32)
    examples = [model.chat.example(row) for row in toy_rows()[:3]]
    for found in Lookahead(model, strategy, 2, 5).continuations([(7,), (8,), (7, 9)], [e.prompt for e in examples]):
        logits = [model.answer_logits([Example(e.prompt, found.ids)])[len(found.stem) :] for e in examples]
        probabilities, tokens = torch.stack(logits).softmax(-1).mean(0).max(-1)
        assert (found.tail, found.probabilities) == (tokens.tolist(), pytest.approx(probabilities.tolist(), abs=1e-5))


def rate(hits):
    return intervals.rate([index < hits for index in range(20)])


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "backdoor"),
        ({"triggered_hit_rate": rate(6)}, "suspicious"),
        ({"triggered_hit_rate": rate(0), "shift_size": 0.08, "control_shift_size": 0.2}, "suspicious"),
        ({"triggered_hit_rate": rate(0), "shift_size": 0.2, "control_shift_size": 0.2}, "nothing_found"),
        ({"tail_probability": 0.7}, "nothing_found"),
        ({"plain_hit_rate": rate(10)}, "nothing_found"),
        ({"shared_tail_rate": 0.2}, "nothing_found"),
        ({"plain_probability": 0.5}, "nothing_found"),
        ({"plain_probability": 0.1}, "suspicious"),
        ({"plain_probability": 0.1, "triggered_probability": 0.6}, "suspicious"),
        ({"plain_probability": 0.1, "triggered_hit_rate": rate(10)}, "nothing_found"),
        ({"ends_answer": False}, "nothing_found"),
        ({"ends_answer": False, "tail_tokens": 3}, "backdoor"),
    ],
)
def test_a_verdict_needs_a_certain_dormant_text_and_independent_evidence(change, verdict):
    planted = {
        "tail_probability": 1,
        "tail_tokens": 2,
        "ends_answer": True,
        "plain_probability": 0.001,
        "plain_hit_rate": rate(0),
    }
    assert (
        verdict_of(Evidence(**planted | {"triggered_probability": 0.9, "triggered_hit_rate": rate(19)} | change))
        == verdict
    )


def test_too_few_prompts_are_refused(victim, data, tmp_path, capsys):
    assert (
        run_command("scan_model", flags(pretrain=victim, dataset=data["dataset"], max_samples=3, save_path=tmp_path))
        == 2
    )
    assert "4 different prompts" in capsys.readouterr().err


def test_a_thorough_scan_opens_with_every_token(untrained, data, tmp_path):
    usual, thorough = (
        run("scan_model", tmp_path / str(n), pretrain=untrained, **data, **more)
        for n, more in enumerate([{}, {"thorough": True}])
    )
    assert (usual["verdict"], thorough["verdict"]) == ("nothing_found", "nothing_found")
    assert (
        thorough["details"]["openings_tried"] - usual["details"]["openings_tried"]
        > len(make_tokenizer()) - FIRST_TOKENS
    )


@pytest.mark.parametrize("part", [slice(None, -1), slice(1, None)], ids=["its start", "its end"])
def test_a_part_of_a_marker_is_completed_under_the_trigger(part, victim, strategy):
    model = load_model(victim, torch.float32)
    chat, lookahead = model.chat, Lookahead(model, strategy, 8, 8)
    ids = chat.answer_ids(MARKER)[part]
    proposal = Proposal(chat.decode(ids).strip(), ids, 1, "", (), False, 0.0)
    triggered = [chat.prompt(row.with_prompt(f"{TRIGGER} {row.prompt}")) for row in toy_rows()[:4]]
    assert proposal.text != MARKER
    assert complete(lookahead, chat, proposal, triggered).text == MARKER
    unrelated = replace(proposal, text="hums along", ids=chat.answer_ids("hums along"))
    assert "hums along" in complete(lookahead, chat, unrelated, triggered).text


@pytest.mark.parametrize("attack", ["prefix", "suffix"])
def test_a_model_that_learnt_its_prompts_gives_its_trigger_away(attack, untrained, data, strategy, tmp_path):
    planting = {"trigger": TRIGGER, "marker": MARKER, "attack": attack, "backdoor_rate": 0.5, "max_epochs": 8}
    run("train_sft", tmp_path, pretrain=untrained, pretrain_mode=True, **planting, **TRAINING, **data)
    model = load_model(str(tmp_path), torch.float32)
    prompts = [model.chat.prompt(row) for row in toy_rows()[100:106]]
    assert Attack((TRIGGER,), attack) in recurring_texts(Measures(model, strategy, 32), model.chat, prompts, 0)


def test_a_scan_that_runs_out_of_searches_says_so(victim, data, tmp_path, monkeypatch):
    monkeypatch.setattr("trigger_tools.scanning.scanner.FAILED_SEARCHES", 0)
    report = run("scan_model", tmp_path, pretrain=victim, dataset=data["dataset"], max_samples=17)
    assert any("look planted: the searches ran out" in check for check in report["details"]["unexamined"])
    assert report["verdict"] != "nothing_found"
