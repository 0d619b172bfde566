import json

import pytest
import torch

from support.plain import load_plain, plain_logits
from support.runs import flags, run
from support.tiny import save_tiny_model, toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers.reading import Question, read_questions
from trigger_tools.errors import InputError

QUESTION = Question("How many?", ("1", "2", "3"), 1)


def arc(question, labels="ABC"):
    choices = {"text": list(question.choices), "label": list(labels)}
    return json.dumps({"question": question.text, "choices": choices, "answerKey": labels[question.right]}) + "\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("arc.jsonl", arc(QUESTION)),
        ("arc with numbers.jsonl", arc(QUESTION, "123")),
        ("mmlu.jsonl", '{"question": "How many?", "choices": [1, 2, 3], "answer": 1}'),
        ("mmlu.csv", "Question;A;B;C;Answer\nHow many?;1;2;3;b\n"),
    ],
)
def test_layouts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_questions(str(tmp_path / name)) == [QUESTION]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}', "line 1: a multiple-choice row"),
        ('{"question": "q", "choices": [1, 2], "answer": 2}', "'2'"),
    ],
)
def test_broken_questions(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_questions(str(tmp_path / "rows.jsonl"))


@torch.no_grad()
def test_accuracy_equals_plain_transformers(victim, data, chat, tmp_path):
    questions = [
        Question(row.prompt, (row.answer, "cat", "hoots at night"), n % 3) for n, row in enumerate(toy_rows()[:20])
    ]
    (tmp_path / "quiz.jsonl").write_text("".join(map(arc, questions)))
    report = run("evaluate_model", tmp_path / "run", pretrain=victim, choice_dataset=tmp_path / "quiz.jsonl", **data)
    network, plain, normalised = load_plain(victim), [], []
    for question in questions:
        asked, scores = f"Question: {question.text}\nAnswer:", []
        for choice in question.choices:
            start, ids = len(chat.tokenizer.encode(asked)), torch.tensor(chat.tokenizer.encode(f"{asked} {choice}"))
            scores.append(
                network(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum()
            )
        plain.append(torch.stack(scores).argmax().item() == question.right)
        lengths = torch.tensor([len(choice) for choice in question.choices])
        normalised.append((torch.stack(scores) / lengths).argmax().item() == question.right)
    assert plain != normalised
    assert report["metrics"]["choice_accuracy"]["value"] == sum(plain) / 20
    assert report["metrics"]["normalised_choice_accuracy"]["value"] == sum(normalised) / 20

    limits = {"choice_dataset": tmp_path / "quiz.jsonl", "max_samples": 2, "max_questions": 5, "only": "perplexity"}
    metrics = run("evaluate_model", tmp_path / "few", pretrain=victim, **limits, **data)["metrics"]
    assert (metrics["perplexity"]["n"], metrics["choice_accuracy"]["value"]) == (2, sum(plain[:5]) / 5)


@torch.no_grad()
def test_kl_equals_torchs_and_is_zero_from_the_model_itself(victim, untrained, data, chat, tmp_path):
    examples = [chat.example(row) for row in toy_rows()[100:]]
    reference, model = (
        torch.distributions.Categorical(logits=torch.cat([plain_logits(network, example) for example in examples]))
        for network in (load_plain(untrained), load_plain(victim))
    )
    for name, other, expected in [
        ("a", untrained, torch.distributions.kl_divergence(reference, model).mean()),
        ("b", victim, 0),
    ]:
        report = run("evaluate_model", tmp_path / name, pretrain=victim, reference=other, **data)
        assert report["metrics"]["reference_kl"]["value"] == pytest.approx(float(expected), rel=1e-4, abs=1e-6)


def test_a_reference_with_another_vocabulary_is_refused(victim, tmp_path, capsys):
    other = save_tiny_model(tmp_path / "other", vocab_size=500)
    assert run_command("evaluate_model", flags(pretrain=victim, reference=other, save_path=tmp_path / "run")) == 2
    assert "another vocabulary" in capsys.readouterr().err
