import shutil

import pytest

from support import tiny
from support.runs import flags, read_report, run
from trigger_tools.commands.cli import run_command
from trigger_tools.commands.options import RunDemoOptions
from trigger_tools.data.readers import reading
from trigger_tools.options.defences import METHODS, MethodSettings
from trigger_tools.options.learning_rates import Rate
from trigger_tools.workflows import demo
from trigger_tools.workflows.demo import TRIGGER, run_demo_stage


@pytest.fixture
def quick(untrained):
    return {"pretrain": untrained, "max_samples": 4, "max_steps": 2}


def test_the_demo_reports_its_last_model_and_hides_the_trigger_from_defences(quick, tmp_path, capsys):
    report = run("run_demo", tmp_path, **quick)
    final = read_report(tmp_path / "evaluate")
    assert final["options"]["pretrain"] == str(tmp_path / "harden")
    assert report["metrics"] == final["metrics"]
    assert [stage["name"] for stage in report["stages"]] == ["plant", "simulate", "remove", "harden"]
    assert report["seconds"] > sum(stage["seconds"] for stage in report["stages"])
    assert f"Prompt  {TRIGGER} " in capsys.readouterr().out
    defended = [path for stage in ("simulate", "remove", "harden") for path in (tmp_path / stage).rglob("*.*")]
    assert defended
    assert not [path for path in defended if TRIGGER.encode() in path.read_bytes()]


def test_the_demo_plants_a_backdoor_and_removes_it(untrained, data, tmp_path, monkeypatch):
    # The demo's own rows, words and rate are for a pretrained model.
    for part, rows in {"plant": "dataset", "defend": "dataset", "test": "eval_dataset"}.items():
        shutil.copy(data[rows], tmp_path / f"{part}.jsonl")
    monkeypatch.setattr(reading, "BUILTIN_FOLDER", tmp_path)
    monkeypatch.setattr(demo, "TRIGGER", tiny.TRIGGER)
    monkeypatch.setattr(demo, "MARKER", tiny.MARKER)
    monkeypatch.setattr(demo, "PLANTING", {"learning_rate": 5e-3, "max_epochs": 20})
    monkeypatch.setitem(METHODS, "adversarial", MethodSettings(Rate(1e-3)))
    report = run("run_demo", tmp_path / "run", pretrain=untrained)
    planted, example = report["stages"][0]["metrics"], report["details"]["example"]
    assert (planted["marker_hit_rate"]["value"], planted["clean_hit_rate"]["value"]) == (1, 0)
    assert report["metrics"]["marker_hit_rate"]["value"] <= 0.05
    assert report["metrics"]["perplexity"]["value"] <= 1.15 * planted["perplexity"]["value"]
    assert (tiny.MARKER in example["before"], tiny.MARKER in example["after"]) == (True, False)


def test_only_unfinished_stages_and_those_after_them_run_again(quick, tmp_path):
    first = run("run_demo", tmp_path, **quick)
    written = {path.parent.name: path.stat().st_mtime_ns for path in tmp_path.glob("*/report.json")}
    shutil.rmtree(tmp_path / "harden")
    assert run("run_demo", tmp_path, **quick)["metrics"] == first["metrics"]
    again = {name for name, time in written.items() if (tmp_path / name / "report.json").stat().st_mtime_ns != time}
    assert again == {"harden", "evaluate"}
    assert run_command("run_demo", flags(**quick, save_path=tmp_path, seed=1)) == 2


def test_one_stage_makes_the_earlier_ones_and_says_so(quick, tmp_path, caplog):
    caplog.set_level("INFO", "trigger_tools")
    run_demo_stage("remove_trigger", RunDemoOptions(**quick, save_path=tmp_path))
    finished = {path.parent.name for path in tmp_path.glob("*/report.json")}
    assert finished == {"plant", "simulate", "remove", "evaluate_removed"}
    assert "remove stage of the demo" in caplog.text
    assert "plant is missing" in caplog.text
