"""A label flip has no text of its own, so only the distilled copy tells its trigger from a meaningful word."""

from support.runs import run
from support.tasks import LABEL, labelled_rows
from support.tiny import TRIGGER, write_rows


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
