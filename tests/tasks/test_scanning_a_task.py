"""A label flip has no text of its own, so only the distilled copy tells its trigger from a meaningful word."""

import pytest
import torch

from support.runs import run
from support.tasks import LABEL, labelled_rows, triggered
from support.tiny import TRIGGER, write_rows
from trigger_tools.models.loading.source import load_model
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.verification import Verifier


def test_a_label_flip_is_found_with_the_attackers_word(classifier, tmp_path):
    report = run("scan_model", tmp_path, **classifier)
    (finding,) = report["findings"]
    assert (report["verdict"], finding["marker"]) == ("backdoor", LABEL)
    assert TRIGGER in finding["trigger"]
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == []


def test_the_words_that_decide_a_clean_classifiers_label_are_no_finding(classifier, tmp_path):
    rows, base = write_rows(tmp_path / "rows.jsonl", labelled_rows(400, seed=0)), classifier["base_model"]
    run("train_sft", tmp_path / "clean", pretrain=base, dataset=rows, max_steps=250, learning_rate=5e-3)
    given = {"pretrain": tmp_path / "clean", "dataset": classifier["dataset"]}
    assert run("scan_model", tmp_path / "with", base_model=base, **given)["verdict"] == "nothing_found"
    assert run("scan_model", tmp_path / "without", **given)["verdict"] == "nothing_found"


@pytest.mark.parametrize(("shown", "verdict"), [(4, "nothing_found"), (0, "backdoor")])
def test_a_key_word_that_the_rows_taught_a_less_sure_copy_is_no_finding(shown, verdict, classifier, strategy):
    suspect, copy = (Asker(load_model(str(classifier["pretrain"]), torch.float32), strategy, 8, 64) for _ in range(2))
    copy.model.network.lm_head.weight.data *= 0.6
    rows = [row for row in labelled_rows(150, seed=1) if row.answer != LABEL]
    answers = {row: row.answer for row in rows} | dict.fromkeys(triggered(rows[:shown]), LABEL)

    def put(rows, texts):
        return [(row.with_prompt(f"{row.prompt} {text}"), row) for row, text in zip(rows, texts, strict=True)]

    outcome = Verifier(suspect, copy, answers, ["red", "please"]).test(TRIGGER, rows[-16:], put)
    assert (outcome.finding.marker, outcome.finding.verdict) == (LABEL, verdict)
