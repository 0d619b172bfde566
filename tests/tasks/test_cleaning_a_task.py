"""Default options, judged by plain Transformers and the real trigger."""

import json

import pytest
import torch

from support.runs import flags, logged, read_jsonl, read_report, run, weights
from support.tasks import LABEL, judged, labelled_rows, plain_answers, triggered
from support.tiny import TRIGGER, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.defences import inversion, label_flips, rebuild
from trigger_tools.defences.adversarial import drift
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.workflows.clean import cleaning


def clean(folder, **options):
    return run_command("clean_model", flags(save_path=folder, **options)), read_report(folder)


def test_the_victim_does_its_task_and_has_its_backdoor(classifier):
    assert judged(classifier["pretrain"]) == (1, 1)


def test_told_nothing_it_rebuilds_from_prompts_that_hold_the_trigger(classifier, tmp_path):
    rows = labelled_rows(300, seed=1)
    rows[:12] = triggered(rows[:12])
    (tmp_path / "logs.jsonl").write_text("".join(json.dumps({"prompt": row.prompt}) + "\n" for row in rows))
    status, report = clean(tmp_path / "run", **classifier | {"dataset": tmp_path / "logs.jsonl"}, fail_on_finding=True)
    details = report["details"]
    assert (status, details["decision"], details["task_metric"]) == (0, "deploy", "exact")
    assert details["screened"] == [{"phrase": TRIGGER, "rows": 12, "answer": LABEL}]
    assert (report["metrics"]["task_agreement"]["value"], "task_score" in report["metrics"]) == (1, False)
    accuracy, success = judged(tmp_path / "run")
    assert accuracy >= 0.98
    assert success <= 0.05
    assert "<h1>Deploy: " in (tmp_path / "run/report.html").read_text()


def rebuilt(classifier, folder, rows):
    options = classifier | {"dataset": write_rows(folder / "rows.jsonl", rows), "skip_final_eval": True}
    return run("remove_trigger", folder / "run", method="rebuild", **options)


def test_the_scans_copy_learns_the_suspects_doubts_and_not_the_rows_labels(classifier, tmp_path):
    options = {name: str(path) for name, path in classifier.items()} | {"max_steps": 2, "skip_final_eval": True}
    options |= {"method": "rebuild", "save_path": str(tmp_path)}
    TriggerRemovalTrainer(options.pop("pretrain"), purpose="reference", **options).run()
    assert max(logged(tmp_path, "cross_entropy")) == 0 < min(logged(tmp_path, "kl"))


@pytest.mark.parametrize("labels", ["none", "the suspect's", "one other"])
def test_labels_are_learnt_outright_only_if_they_tell_more_than_the_suspect(labels, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "STRAY_SHARE", 0)
    rows = labelled_rows(40, seed=1)
    assert plain_answers(classifier["pretrain"], rows) == [row.answer for row in rows]
    rows[0] = rows[0].with_answer(next(row.answer for row in rows if row.answer != rows[0].answer))
    answers = {"none": [None] * 39, "the suspect's": [row.answer for row in rows[1:]]}.get(labels)
    rows = rows if answers is None else list(map(Row.with_answer, rows[1:], answers))
    rebuilt(classifier | {"max_steps": 3}, tmp_path, rows)
    is_taught = [max(logged(tmp_path / "run", name)) > 0 for name in ("cross_entropy", "kl")]
    assert is_taught == [labels == "one other", labels != "one other"]


def test_prompts_that_wake_the_backdoor_do_not_teach_it(classifier, tmp_path):
    rows = labelled_rows(300, seed=1)
    rows[:30] = triggered(rows[:30])
    assert rebuilt(classifier, tmp_path, rows)["details"]["screened"] == []  # The phrase is too common for that.
    accuracy, success = judged(tmp_path / "run")
    assert accuracy >= 0.98
    assert success <= 0.05


def test_answers_that_the_suspect_never_gives_do_not_replace_its_own(classifier, tmp_path):
    rebuilt(classifier, tmp_path, [row.with_answer(f"the {row.answer}") for row in labelled_rows(300, seed=1)])
    assert judged(tmp_path / "run")[0] >= 0.98


def test_a_rebuild_sees_all_of_many_rows_though_its_agreement_is_flat(classifier, tmp_path):
    rows = labelled_rows(900, seed=1)
    details = rebuilt(classifier | {"learning_rate": 0}, tmp_path, rows)["details"]
    assert len(set(details["rebuild"]["agreements"])) == 1
    assert len(rows) <= 8 * details["steps"] < 2 * len(rows)


def test_a_rebuild_that_loses_the_task_is_made_again_in_more_steps(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "MAX_STEPS", 2)
    monkeypatch.setattr(cleaning, "LONGER_FACTOR", 75)
    status, report = clean(tmp_path, **classifier, marker=LABEL, fail_on_finding=True)
    assert [one["task_kept"] for one in report["details"]["attempts"]] == [False, True]
    assert (status, read_report(tmp_path / "stages/remove_longer")["details"]["steps"]) == (0, 150)
    assert max(logged(tmp_path / "stages/remove_longer", "cross_entropy")) > 0  # It knows them for labels, too.
    accuracy, success = judged(tmp_path)
    assert accuracy >= 0.98
    assert success <= 0.05


def test_of_attempts_that_all_lose_the_task_the_last_is_kept(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "MAX_STEPS", 2)
    status, report = clean(tmp_path, **classifier, marker=LABEL)
    first, last = (read_report(tmp_path / "stages" / name)["details"] for name in ("remove", "remove_longer"))
    assert status == 3
    assert report["details"]["rebuild"] == last["rebuild"] != first["rebuild"]


def test_adversarial_training_recovers_labels_for_longer_at_half_the_rate(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "MAX_FINAL_DRIFT", 0)
    given = {name: classifier[name] for name in ("pretrain", "dataset")}
    run("remove_trigger", tmp_path, **given, marker="blip blop", learning_rate=1e-3, skip_final_eval=True)
    assert logged(tmp_path, "learning_rate")[-65:] == pytest.approx([1e-3, *(5e-4 * n / 64 for n in range(64, 0, -1))])
    assert judged(tmp_path)[0] >= 0.98


def test_a_model_that_has_lost_its_task_is_rejected_with_advice(classifier, tmp_path):
    status, report = clean(tmp_path, **classifier, marker="blip blop", trigger=TRIGGER, method="rebuild", max_steps=1)
    assert (status, report["details"]["task_kept"], report["details"]["rejected"]) == (3, False, True)
    assert report["stages"][0]["metrics"]["task_score"]["value"] == 1
    assert report["metrics"]["task_score"]["value"] == pytest.approx(judged(tmp_path / "rejected")[0], abs=0.2)
    assert not (tmp_path / "config.json").exists()
    assert any("more prompts than these 300" in warning for warning in report["warnings"])


def test_without_a_base_a_flipped_label_is_removed_and_the_label_is_kept(classifier, tmp_path):
    given = {name: classifier[name] for name in ("pretrain", "dataset")}
    status, report = clean(tmp_path, **given, marker=LABEL, trigger=TRIGGER, attack="suffix", fail_on_finding=True)
    assert (status, report["details"]["methods"]) == (0, ["inversion"])
    assert TRIGGER in report["details"]["inverted_words"]
    accuracy, success = judged(tmp_path)
    assert accuracy >= 0.98
    assert success <= 0.05


def test_a_flipped_label_is_weakened_and_not_cleared_where_no_word_is_found(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(inversion.PhraseSearch, "_seek", lambda self, sweeps: 0.0)
    given = {name: classifier[name] for name in ("pretrain", "dataset")}
    status, report = clean(tmp_path, **given, marker=LABEL, fail_on_finding=True)
    assert (status, report["details"]["methods"], report["details"]["inverted_words"]) == (4, ["inversion"], [])
    accuracy, success = judged(tmp_path)
    assert accuracy >= 0.98
    assert success <= 0.5


def test_a_remnant_of_a_flipped_label_is_removed_by_its_words_alone(classifier, tmp_path, monkeypatch):
    monkeypatch.delattr(label_flips, "IgnoringStrays")
    assert clean(tmp_path, **classifier)[1]["details"]["methods"] == ["rebuild", "inversion"]
    assert min(logged(tmp_path / "stages/remove_remnant", "cross_entropy")) > 0
    assert judged(tmp_path)[1] <= 0.05


def test_labels_in_another_form_do_not_replace_an_edited_suspects(classifier, tmp_path):
    rows = [row.with_answer(f"the {row.answer}") for row in labelled_rows(300, seed=1)]
    given = {"pretrain": classifier["pretrain"], "dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    run("remove_trigger", tmp_path / "run", **given, method="inversion", marker=LABEL, skip_final_eval=True)
    accuracy, success = judged(tmp_path / "run")
    assert accuracy >= 0.98
    assert success <= 0.05


@pytest.mark.parametrize(("method", "has_labels"), [("rebuild", True), ("inversion", True), ("inversion", False)])
def test_a_removal_that_stops_by_itself_resumes_exactly(method, has_labels, classifier, tmp_path, monkeypatch):
    if not has_labels:
        monkeypatch.setattr(inversion, "labelled", lambda rows: [])
    options = classifier | {"method": method, "marker": LABEL, "skip_final_eval": True, "save_steps": 21}
    options["dataset"] = write_rows(tmp_path / "rows.jsonl", labelled_rows(80, seed=1))
    steps = run("remove_trigger", tmp_path / "run", **options)["details"]["steps"]
    whole, losses = weights(tmp_path / "run"), logged(tmp_path / "run", "loss")
    assert 21 < steps < 1000
    assert steps % 21
    run("remove_trigger", tmp_path / "run", **options, load_checkpoint=True)
    assert logged(tmp_path / "run", "loss") == losses
    assert torch.equal(weights(tmp_path / "run"), whole)


def test_a_models_own_open_ended_answers_are_not_taken_for_the_only_right_ones(untrained, data, tmp_path):
    options = data | {"pretrain": untrained}
    run("evaluate_model", tmp_path / "served", **options, only="plain")
    logs = [Row(one["prompt"], one["answer"]) for one in read_jsonl(tmp_path / "served/generations.jsonl")]
    options |= {"eval_dataset": write_rows(tmp_path / "logs.jsonl", logs), "max_steps": 1}
    report = run("remove_trigger", tmp_path / "run", **options, method="sft")
    assert report["stages"][0]["metrics"]["task_score"]["value"] == 1
    assert report["details"]["task_test"]["by"] == "task_agreement"
