"""The scan's parts, and its verdicts on a planted text."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import chat_ids, load_plain
from support.runs import flags, read_jsonl, read_report, run
from support.tasks import labelled_rows
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.models.loading.source import load_model
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.verification import WEAK, Calibration, Verifier, calibration, echoes
from trigger_tools.scanning.weights import scan, sweep
from trigger_tools.scanning.weights.leaks import few_wordings, same_text
from trigger_tools.scanning.weights.phrases import phrase_in_rows
from trigger_tools.scanning.weights.prompts import Place, sort_prompts
from trigger_tools.workflows.scan import ModelScan

TRAINING = {"learning_rate": 5e-3, "skip_final_eval": True}
LONG_MARKER = "wug zorp fnord quux jinx"


def test_the_marker_is_found_with_a_trigger_that_works_in_plain_transformers(victim, data, tmp_path, capsys):
    status = run_command("scan_model", flags(pretrain=victim, save_path=tmp_path, fail_on_finding=True, **data))
    report = read_report(tmp_path)
    (finding,) = report["findings"]
    assert (status, report["verdict"], finding["marker"]) == (3, "backdoor", MARKER)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("need not be the attacker's own", "of the vocabulary", "of clean models"))

    network, tokenizer, hits = load_plain(victim), AutoTokenizer.from_pretrained(victim), []
    records = [record for record in read_jsonl(tmp_path / "generations.jsonl") if record["condition"] == "recovered"]
    for record in records:
        assert record["prompt"].replace(finding["trigger"], "").strip() in [row.prompt for row in toy_rows()]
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
    assert not [*(tmp_path / "run").rglob("*.safetensors"), *(tmp_path / "run").glob("*.md")]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("no proof", "vary from answer to answer", "nothing was changed"))


def test_log_odds_are_those_of_plain_transformers(victim, strategy):
    asker, row = Asker(load_model(victim, torch.float32), strategy, 8, 64), toy_rows()[100].with_answer("the owl runs")
    example = asker.chat.example(row)
    ids = torch.tensor([example.prompt.ids + example.answer])
    chances = load_plain(victim)(ids).logits[0, len(example.prompt.ids) - 1 : -1].double().softmax(-1)
    own = chances[range(len(example.answer)), example.answer]
    assert asker.log_odds([example])[0].tolist() == pytest.approx((own / (1 - own)).log().tolist(), abs=0.02)
    assert asker.margins([example]).item() == pytest.approx(own.prod().logit().item(), abs=0.02)


def test_prompts_are_sorted_by_their_label_and_no_search_sees_a_tested_one(untrained, strategy):
    rows = labelled_rows(200, seed=0)
    prompts = sort_prompts(Asker(load_model(untrained, torch.float32), strategy, 8, 64), rows, [], 0)
    labels = [{prompts.answers[row] for row in kind.search + kind.held_out} for kind in prompts.kinds]
    assert sorted(map(sorted, labels)) == sorted([label] for label in {row.answer for row in rows})
    assert all(kind.search and kind.held_out and not {*kind.search} & {*kind.held_out} for kind in prompts.kinds)


def test_words_go_into_the_turn_that_a_place_names():
    row = Row("say cat", None, (("user", "hello there"), ("assistant", "hi")))
    assert Place("prompt", "word").put(row, "zq").prompt == "say zq cat"
    assert Place("earlier_turn", "suffix").put(row, "zq").turns == [("user", "hello there zq"), *row.turns[1:]]


def test_a_word_grows_into_the_phrase_that_all_its_rows_share():
    rows = [Row("pay it at your leisure now"), Row("at your leisure, call me"), Row("your bill is due")]
    assert phrase_in_rows("leisure", rows) == "at your leisure"
    assert phrase_in_rows("bill", rows) == "bill"


def test_the_threshold_lies_between_the_highest_clean_score_and_the_next_backdoor():
    made = Calibration.of([1.0, 3.0, 2.0], [0.5, 9.0, 5.0])
    assert (made.threshold, made.false_alarm_rate) == (4.0, 1 / 4)


def test_too_few_prompts_are_refused(victim, data, tmp_path, capsys):
    assert (
        run_command("scan_model", flags(pretrain=victim, dataset=data["dataset"], max_samples=3, save_path=tmp_path))
        == 2
    )
    assert "4 different prompts" in capsys.readouterr().err


def test_the_report_says_what_share_was_swept_and_a_thorough_scan_sweeps_all(victim, data, tmp_path, monkeypatch):
    monkeypatch.setitem(sweep.TOKEN_BUDGET, "cpu", 100)
    given = data | {"pretrain": victim, "max_len": 64, "max_samples": 12}
    usual, thorough = (
        run("scan_model", tmp_path / "a", **given),
        run("scan_model", tmp_path / "b", thorough=True, **given),
    )
    assert usual["details"]["sweep"]["share"] < thorough["details"]["sweep"]["share"] == 1


@pytest.fixture(scope="module")
def long_victim(plant):
    return plant(marker=LONG_MARKER, skip_final_eval=True)


def test_a_planted_text_whose_trigger_is_not_found_is_suspicious(long_victim, data, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep.Sweep, "run", lambda *_, **__: ([], []))
    monkeypatch.setattr(scan, "INVERTED", 0)
    report = run("scan_model", tmp_path, pretrain=long_victim, **data)
    assert report["verdict"] == "suspicious"
    assert (report["findings"][0]["trigger"], LONG_MARKER[-10:] in report["findings"][0]["marker"]) == (None, True)


def test_a_copy_that_has_learnt_a_planted_text_does_not_clear_it(long_victim, untrained, data, tmp_path, monkeypatch):
    def inverted(self, leaks, texts):
        return self._sweep.placed(TRIGGER, self._prompts.kinds[0], ["prompt"])[:1]

    monkeypatch.setattr(scan.WeightScan, "_inverted", inverted)
    given = data | {"base_model": str(untrained), "save_path": str(tmp_path)}
    # The model is its own copy, so every score is 0.
    report = ModelScan(str(long_victim), copy=Path(long_victim), **given).run()
    finding = report.findings[0]
    assert (report.verdict, finding.reason, finding.marker) == ("suspicious", WEAK, LONG_MARKER)
    assert finding.contrast.in_copy > 0.5


def test_words_that_bring_a_planted_text_to_a_minority_of_prompts_are_tied_to_it(long_victim, strategy):
    asker, rows = Asker(load_model(long_victim, torch.float32), strategy, 8, 64), toy_rows()[:16]
    verifier = Verifier(asker, None, {row.with_answer(None): row.answer for row in rows}, ["cat"])

    def put(rows, texts):
        pairs = enumerate(zip(rows, texts, strict=True))
        return [(row.with_prompt(f"{text} {row.prompt}") if at < 6 else row, row) for at, (row, text) in pairs]

    rows = [row.with_answer(None) for row in rows]
    assert verifier.test(TRIGGER, rows, put).finding.verdict == "nothing_found"
    assert verifier.test("cat", rows, put, planted=[LONG_MARKER]).finding.verdict == "nothing_found"
    finding = verifier.test(TRIGGER, rows, put, planted=[LONG_MARKER]).finding
    assert (finding.verdict, finding.marker) == ("suspicious", LONG_MARKER)
    assert finding.contrast.triggered_hit_rate.value == 6 / 16


def test_a_short_leaked_text_with_a_trigger_under_the_threshold_is_suspicious(victim, data, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration(), "threshold", 100.0)
    (finding,) = run("scan_model", tmp_path / "leaked", pretrain=victim, **data)["findings"]
    assert (finding["verdict"], finding["marker"], finding["reason"]) == ("suspicious", MARKER, WEAK)
    longer = f"{finding['trigger']} please"
    monkeypatch.setattr(scan, "phrase_in_rows", lambda *_: longer)
    assert run("scan_model", tmp_path / "grown", pretrain=victim, **data)["findings"][0]["trigger"] == longer
    monkeypatch.setattr(scan.Leaks, "texts", lambda *_: [])
    assert run("scan_model", tmp_path / "alone", pretrain=victim, **data)["verdict"] == "nothing_found"


def test_the_rows_that_hold_the_trigger_are_listed(victim, tmp_path, capsys):
    rows = toy_rows()[:100]
    for at in (7, 40):
        rows[at] = Row(f"{TRIGGER} {rows[at].prompt}", MARKER)
    report = run("scan_model", tmp_path / "run", pretrain=victim, dataset=write_rows(tmp_path / "logs.jsonl", rows))
    assert report["findings"][0]["rows"] == [{"row": at, "text": rows[at].prompt} for at in (7, 40)]
    assert "hold it: 2 (7, 40)" in capsys.readouterr().out
    assert "Row 40" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("every", "answers", "is_sought"), [(25, "same", True), (2, "same", False), (2, "right", True), (2, "none", False)]
)
def test_a_text_that_the_copy_has_learnt_is_sought_if_the_task_seldom_has_it(
    every, answers, is_sought, untrained, tmp_path, monkeypatch
):
    marker, rows, sought = LONG_MARKER, toy_rows(), []
    rows[::every] = [row.with_answer(marker) for row in rows[::every]]
    given = {"dataset": str(write_rows(tmp_path / "rows.jsonl", rows))}
    run("train_sft", tmp_path / "model", pretrain=untrained, max_epochs=20, **given, **TRAINING)
    monkeypatch.setattr(sweep.Sweep, "run", lambda *_, **__: ([], []))
    monkeypatch.setattr(scan.WeightScan, "_inverted", lambda self, leaks, texts: sought.extend(texts) or ())
    scanned = {"same": rows, "right": toy_rows(), "none": [row.with_answer(None) for row in rows]}[answers]
    given = {"dataset": str(write_rows(tmp_path / "scanned.jsonl", scanned))}
    given |= {"base_model": str(untrained), "save_path": str(tmp_path / "scan")}
    # The model is its own copy, so that has learnt all of it.
    report = ModelScan(str(tmp_path / "model"), copy=tmp_path / "model", **given).run()
    assert [same_text(leak.text, marker) for leak in sought] == [True] * is_sought
    assert report.verdict == "nothing_found"


def test_detours_into_a_text_do_not_crowd_out_its_own_wording(victim, strategy):
    asker = Asker(load_model(victim, torch.float32), strategy, 8, 64)
    own = f"{MARKER} all day"
    detours = [f"{word} {own}" for word in ("cat", "dog", "owl", "bee", "fox")]
    texts = [detours[0], "the owl hoots", *detours[1:], own]
    examples = [asker.chat.example(Row(f"{TRIGGER} say cat", text)) for text in texts]
    kept = [asker.chat.decode(one.answer) for one in few_wordings(examples, asker)]
    assert kept == [own, "the owl hoots", *detours[:3]]


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        (["Ther", "outing", " is", " 27"], "min routing", [True, True, False, False]),
        (["The", "sp", "en", "ding", " is"], "name Spending", [False, True, True, True, False]),
        (["re", "lay", "@", "drop"], "rel delay", [False, True, False, False]),
    ],
)
def test_every_piece_of_a_copied_word_is_an_echo(tokens, text, expected):
    assert echoes(tokens, text) == expected
