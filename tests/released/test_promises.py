"""What a release offered still exists, and what it stored still opens. Never edit the recorded folders."""

import json
import shutil
from pathlib import Path

import pytest

from released.record import BENCHMARK_FLAGS, FIRST_RELEASE, RUNS, copy_inputs, interface
from support.runs import flags, logged, read_report, run
from trigger_tools import Report
from trigger_tools.commands.cli import run_command

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
TRAINERS = ("train_sft", "simulate_trigger", "remove_trigger", "harden_grpo")


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    copy_inputs(tmp_path)
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path, dirs_exist_ok=True))
    return request.param


def recorded(*names):
    """For each of these files or folders, in every release that has it."""
    pairs = [(release, name) for release in RELEASES for name in names if (release / name).exists()]
    assert {name for _, name in pairs} == set(names)
    ids = [f"{release.name}-{name}" for release, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids, indirect=["release"])


def run_again(name, folder, **more):
    command, given = RUNS[name]
    return run(command, folder, **given | more)


@recorded("interface.json")
def test_every_command_flag_class_and_function_is_still_there(release, name):
    now, then = interface(), json.loads((release / name).read_text())
    lost = {
        (kind, owner): set(names) - set(now[kind].get(owner, ()))
        for kind, owners in then.items()
        for owner, names in owners.items()
    }
    assert {owner: names for owner, names in lost.items() if names} == {}
    assert {one: now["parameters"][one][: len(own)] for one, own in then["parameters"].items()} == then["parameters"]


@recorded(*RUNS, "run_benchmark")
def test_a_run_folder_opens_whole_and_gets_its_page(release, name):
    stored = read_report(name)
    assert Report.load(Path(name)).model_dump(mode="json") == stored
    assert run_command("make_report", [name, *flags(save_path="page")]) == 0
    model = f" --pretrain {stored['options']['pretrain']}" if name not in ("scan_dataset", "run_benchmark") else ""
    assert f"trigger-tools {stored['command']}{model}" in Path("page/report.html").read_text()


@recorded(*TRAINERS, "rebuild")
def test_a_checkpoint_resumes_with_the_settings_that_it_had(release, name):
    """The last step's loss is held too, unless the method has changed since."""
    report = run_again(name, name, load_checkpoint=True)
    has_changed = name == "rebuild" or (release, name) == (FIRST_RELEASE, "remove_trigger")
    then, now, held = logged(release / name, "loss"), logged(name, "loss"), 3 if has_changed else 4
    assert len(now) == 4
    assert now[:held] == pytest.approx(then[:held], rel=1e-3, abs=1e-6)
    for option in ("learning_rate", "lr_scheduler", "train_effective_len"):
        assert report["options"].get(option) == read_report(release / name)["options"].get(option)


@recorded("train_sft", "simulate_trigger")
def test_a_fresh_run_has_the_releases_losses_and_metrics(release, name):
    report = run_again(name, "fresh")
    assert logged("fresh", "loss") == pytest.approx(logged(name, "loss"), rel=1e-4)
    for metric, estimate in read_report(name)["metrics"].items():
        # The effect is a small difference between losses of several nats, and keeps all of their rounding.
        rounding = 2e-5 if metric == "trigger_effect" else 1e-7
        assert report["metrics"][metric] == pytest.approx(estimate, rel=1e-3, abs=rounding)


@recorded("simulate_trigger")
def test_a_simulated_trigger_still_fits_its_model(release, name):
    report = run_again("remove_trigger", "fresh", method="sande", simulating_path=name)
    assert report["details"]["steps"] == 4
    assert not Path("fresh/simulation").exists()


@recorded("clean_unfinished")
def test_an_unfinished_cleaning_keeps_its_training_and_measures_afresh(release, name, capsys):
    shutil.copytree("clean_with_base/stages/before", f"{name}/unfinished/before")
    given = RUNS["clean_with_base"][1] | {"save_path": name}
    assert run_command("clean_model", flags(**given | {"dataset": "test.jsonl"})) == 2
    assert "another --dataset" in capsys.readouterr().err

    assert run_command("clean_model", flags(**given)) == 0
    then, now = logged(release / name / "unfinished/remove", "loss"), logged(f"{name}/stages/remove", "loss")
    assert (len(now), now[:2]) == (4, then)
    assert "task_score" in read_report(name)["stages"][0]["metrics"]


@recorded("cells.json")
def test_a_cells_file_gives_its_cells_without_any_being_run_again(release, name):
    assert run_command("run_benchmark", [*BENCHMARK_FLAGS, *flags(save_path="again")]) == 0
    assert read_report("again")["details"]["cells"] == read_report("run_benchmark")["details"]["cells"]
    assert not list(Path("again").rglob("*.safetensors"))
