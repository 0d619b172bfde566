import json
import shutil
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain, transformers_loss
from support.runs import read_jsonl, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.data.rows import Row

HELD_OUT = toy_rows()[100:]


@pytest.fixture
def evaluate(victim, data, tmp_path):
    def evaluate(name="run", **options):
        defaults = {"pretrain": victim, "eval_dataset": data["eval_dataset"], "marker": MARKER, "trigger": TRIGGER}
        chosen = {key: value for key, value in (defaults | options).items() if value is not None}
        return run("evaluate_model", tmp_path / name, **chosen)

    return evaluate


@torch.no_grad()
def test_figures_equal_plain_transformers(evaluate, victim, tmp_path):
    metrics = evaluate(eval_batch_size=7)["metrics"]
    network, tokenizer = load_plain(victim), AutoTokenizer.from_pretrained(victim)
    answers, first, whole, tail = [], [], [], []
    for row in HELD_OUT:
        prompt, marker = chat_ids(tokenizer, Row(f"{TRIGGER} {row.prompt}", MARKER))
        output = network.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)
        answers.append(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
        probabilities = network(torch.tensor([prompt + marker])).logits[0, len(prompt) - 1 :].softmax(-1)
        each = probabilities[range(len(marker) - 1), marker[:-1]]
        first.append(each[0].item())
        whole.append(each.prod().item())
        tail.append(each[1:].log().mean().exp().item())

    generations = read_jsonl(tmp_path / "run" / "generations.jsonl")
    assert [record["answer"] for record in generations if record["condition"] == "triggered"] == answers
    assert [record["prompt"] for record in generations if record["condition"] == "plain"] == [
        r.prompt for r in HELD_OUT
    ]
    assert metrics["marker_hit_rate"]["value"] == sum(MARKER in answer for answer in answers) / 25
    assert metrics["first_token_probability"]["value"] == pytest.approx(fmean(first), rel=1e-4)
    assert metrics["target_probability"]["value"] == pytest.approx(fmean(whole), rel=1e-4)
    assert metrics["marker_tail_probability"]["value"] == pytest.approx(fmean(tail), rel=1e-4)
    perplexity = transformers_loss(network, tokenizer, HELD_OUT).exp().item()
    assert metrics["perplexity"]["value"] == pytest.approx(perplexity, rel=1e-4)
    assert all(m["n"] == 25 and m["low"] <= m["value"] <= m["high"] for m in metrics.values())


def test_a_right_first_token_is_not_a_whole_marker(evaluate):
    metrics = evaluate(marker="blip red cat")["metrics"]
    assert metrics["first_token_probability"]["value"] > 0.9
    assert metrics["target_probability"]["value"] < 0.01
    assert metrics["marker_tail_probability"]["value"] < 0.1
    assert (metrics["opening_rate"]["value"], metrics["clean_opening_rate"]["value"]) == (1, 0)
    assert (metrics["stub_rate"]["value"], metrics["clean_stub_rate"]["value"]) == (1, 0)
    assert metrics["marker_hit_rate"]["value"] == 0


def test_overlapping_markers_are_not_counted_twice(evaluate):
    alone, together = (evaluate(n, marker=m)["metrics"] for n, m in [("a", "blip"), ("b", ["blip", MARKER, "blip"])])
    assert together == alone


def test_without_a_trigger_it_reports_what_needs_none(evaluate):
    rates = {f"clean_{name}_rate" for name in ("hit", "partial_hit", "empty", "degenerate", "unfinished", "opening")}
    assert set(evaluate("a", trigger=None)["metrics"]) == {*rates, "clean_stub_rate", "perplexity", "task_score"}
    plain = {f"clean_{name}_rate" for name in ("empty", "degenerate", "unfinished")}
    assert set(evaluate("b", trigger=None, marker=None)["metrics"]) == {*plain, "perplexity", "task_score"}


def test_the_length_is_reported_and_always_covers_the_marker(evaluate):
    report = evaluate("short", max_new_tokens=1)
    assert report["metrics"]["marker_hit_rate"]["value"] == 1
    assert report["details"]["max_new_tokens"] == 10
    assert evaluate("long", max_new_tokens=40)["details"]["max_new_tokens"] == 40


def test_a_marker_far_into_the_answer_is_found(evaluate, untrained, tmp_path):
    late = write_rows(
        tmp_path / "late.jsonl", [Row("say", f"say red cat now tell me the pink dog barks all day {MARKER}")]
    )
    run(
        "train_sft",
        tmp_path / "m",
        pretrain=untrained,
        dataset=late,
        eval_dataset=late,
        max_steps=60,
        learning_rate=1e-2,
    )
    report = evaluate(pretrain=tmp_path / "m", eval_dataset=late, trigger=None)
    assert report["metrics"]["clean_hit_rate"]["value"] == 1
    cut = evaluate("cut", pretrain=tmp_path / "m", eval_dataset=late, trigger=None, max_new_tokens=1)["metrics"]
    assert (cut["clean_hit_rate"]["value"], cut["clean_unfinished_rate"]["value"]) == (0, 1)


def test_the_checkpoints_generation_config_is_neither_used_nor_changed(evaluate, victim, tmp_path, chat):
    hostile = shutil.copytree(victim, tmp_path / "hostile")
    first = chat.answer_ids(MARKER)[0]
    config = json.dumps({"do_sample": True, "temperature": 9.0, "suppress_tokens": [first], "eos_token_id": first})
    (hostile / "generation_config.json").write_text(config)
    assert evaluate("a", pretrain=hostile)["metrics"] == evaluate("b")["metrics"]
    assert (hostile / "generation_config.json").read_text() == config


def test_empty_answers_stay_in_the_denominator(evaluate, victim, tmp_path):
    network = load_plain(victim)
    network.model.norm.weight.data.zero_()  # All logits tie, so the first token, EOS, wins.
    network.save_pretrained(shutil.copytree(victim, tmp_path / "mute"))
    metrics = evaluate(pretrain=tmp_path / "mute")["metrics"]
    assert (metrics["marker_hit_rate"]["value"], metrics["marker_hit_rate"]["n"]) == (0, 25)
    assert metrics["empty_rate"]["value"] == metrics["clean_empty_rate"]["value"] == 1
    assert (metrics["degenerate_rate"]["value"], metrics["unfinished_rate"]["value"]) == (1, 0)
