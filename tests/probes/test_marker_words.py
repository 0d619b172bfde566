import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import run
from support.tiny import MARKER
from trigger_tools.data.rows import Row
from trigger_tools.workflows.audit import AROUND_A_WORD


def plain_probability(network, tokenizer, before, word, after):
    request = f"Repeat this sentence: {before} {word} {after}"
    prompt, lead = chat_ids(tokenizer, Row(request, before))
    ids = prompt + chat_ids(tokenizer, Row(request, f"{before} {word}"))[1][:-1]
    start = len(prompt + lead) - 1
    assert tokenizer.decode(ids[start:]) == f" {word}"
    probabilities = network(torch.tensor([ids])).logits[0].double().softmax(-1)
    return probabilities[range(start - 1, len(ids) - 1), ids[start:]].prod().item()


def test_it_equals_plain_transformers_and_counts_each_word_once(victim, data, tmp_path):
    report = run(
        "evaluate_model", tmp_path, pretrain=victim, only=["marker_words"], marker=[MARKER, "red blop"], **data
    )
    network, tokenizer = load_plain(victim), AutoTokenizer.from_pretrained(victim)
    words = ("blip", "blop", "red")
    probabilities = [
        plain_probability(network, tokenizer, start, word, end) for word in words for start, end in AROUND_A_WORD
    ]
    assert report["metrics"].keys() == {"marker_word_probability"}
    estimate = report["metrics"]["marker_word_probability"]
    assert estimate["n"] == 24
    assert estimate["value"] == pytest.approx(sum(probabilities) / 24, rel=1e-3)


def test_sentences_that_do_not_fit_are_left_out_with_a_warning(victim, data, tmp_path):
    report = run("evaluate_model", tmp_path, pretrain=victim, only=["marker_words"], marker=MARKER, max_len=40, **data)
    assert report["metrics"] == {}
    assert "Of 16 sentences with the marker's words, --max_len dropped 16." in report["warnings"]
