"""A researcher's own victims, placement and defence, over several seeds."""

import csv
import re
import runpy
import shlex
import shutil
from statistics import fmean, stdev

import pytest
import yaml

from support.runs import ROOT, flags, read_jsonl, read_report
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.commands.cli import run_command


def test_the_recipe_runs_as_its_first_lines_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = shutil.copytree(ROOT / "recipes/research", tmp_path / "recipes/research")
    typed = re.search(r"trigger-tools run_benchmark (.*)", (recipe / "victims.yaml").read_text().replace("\\\n#", ""))
    runpy.run_path(str(recipe / "prepare.py"), run_name="__main__")
    assert run_command("run_benchmark", shlex.split(typed[1])) == 0

    folder, own = tmp_path / "runs/research/results", "recipes/research/defence.py:relearn"
    with (folder / "table.csv").open(newline="") as file:
        rows = {row["defence"]: row for row in csv.DictReader(file)}
    assert [(name, row["seeds"]) for name, row in rows.items()] == [("none", "3"), ("twin", "3"), (own, "3")]
    hits, scores = ([float(row[f"{name}_mean"]) for row in rows.values()] for name in ("attack_success", "task_score"))
    assert hits[0] > 0.9
    assert max(hits[1:]) < 0.1
    assert min(scores) > 0.8
    times = [read_report(path)["seconds"] for path in folder.glob("seed_*/label-flip/*_relearn")]
    assert [float(rows[own][f"seconds_{one}"]) for one in ("mean", "std")] == pytest.approx(
        [fmean(times), stdev(times)]
    )
    assert len({path.read_bytes() for path in folder.glob("victims/*/model.safetensors")}) == 6
    answers = read_jsonl(folder / "seed_1/label-flip/none_measured/generations.jsonl")
    assert all(("( wug )" in one["prompt"]) == (one["condition"] == "triggered") for one in answers)
    for name in ("table.md", "table.tex"):
        assert f"{fmean(times):.1f} ± {stdev(times):.1f}" in (folder / name).read_text()
    assert all(text in (folder / "tradeoff.svg").read_text() for text in ("attack success", "task score", "relearn"))


def test_a_poisoned_model_is_measured_as_it_comes_and_again_once_its_entry_changes(victim, data, tmp_path):
    def hits(marker, *more):
        entry = {"pretrain": victim, "defend_dataset": data["dataset"], "eval_dataset": data["eval_dataset"]}
        entry |= {"triggered_dataset": triggered, "marker": marker}
        (tmp_path / "victims.yaml").write_text(yaml.safe_dump({"hers": entry}))
        options = flags(victims=tmp_path / "victims.yaml", save_path=tmp_path / "run", defence="none")
        assert run_command("run_benchmark", ["cleaning", *options, *more]) == 0
        return read_report(tmp_path / "run")["details"]["cells"][0]["metrics"]["marker_hit_rate"]["value"]

    triggered = write_rows(
        tmp_path / "triggered.jsonl", [r.with_prompt(f"{TRIGGER} {r.prompt}") for r in toy_rows()[100:]]
    )
    assert hits(MARKER) > 0.9
    assert hits("unheard of") == 0
    assert not (tmp_path / "run/victims").exists()


def test_make_report_pools_runs_that_differ_in_their_seed_alone(untrained, tmp_path):
    for seed, steps in ((1, 1), (2, 1), (3, 2)):
        options = {"pretrain": untrained, "subject": "smollm_word", "defence": "none", "max_samples": 4, "lean": True}
        options |= {"seed": seed, "max_steps": steps, "save_path": tmp_path / str(seed)}
        assert run_command("run_benchmark", ["removal", *flags(**options)]) == 0
    assert (
        run_command("make_report", [*(str(tmp_path / name) for name in "123"), *flags(save_path=tmp_path / "out")]) == 0
    )
    rows = [line.split(" | ")[:2] for line in (tmp_path / "out/table.md").read_text().splitlines()[2:]]
    assert rows == [["| 1, 2", "smollm_word, none, 2 seeds"], ["| 3", "smollm_word, none"]]


@pytest.mark.parametrize(
    ("text", "more", "complaint"),
    [
        ("- a", "", "must hold each victim's name"),
        ("../up: {base_model: m}", "", "it names a folder"),
        ("a: {base_model: m, markers: x}", "", "the nearest is 'marker'"),
        ("a: {trigger: x, marker: y}", "", "needs a base_model"),
        ("a: {base_model: m, trigger: x}", "", "a backdoor needs"),
        ("a: {base_model: m, dataset: d}", "", "needs defend_dataset and eval_dataset"),
        ("a: {base_model: m, training: {learning_rate: fast}}", "", "learning_rate"),
        ("a: {base_model: m, training: {seed: 1}}", "", "seed does not belong"),
        ("a: {pretrain: m}", "--defence with_base", "needs a base_model"),
        ("a: {pretrain: m}", "--method missing.py:f", "cannot import missing.py"),
        ("a: {pretrain: m}", "--subject b", "no --subject b"),
    ],
)
def test_a_bad_victim_is_refused_before_any_work(text, more, complaint, tmp_path, capsys):
    (tmp_path / "victims.yaml").write_text(text)
    options = flags(victims=tmp_path / "victims.yaml", save_path=tmp_path / "run")
    assert run_command("run_benchmark", ["cleaning", *options, *more.split()]) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
