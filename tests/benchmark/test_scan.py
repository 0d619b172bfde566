"""The scan suite: what it counts."""

import json

import yaml

from support.runs import flags, read_jsonl, read_report
from support.tiny import MARKER, TRIGGER
from trigger_tools.benchmark.store import read_cells
from trigger_tools.benchmark.suites import scan
from trigger_tools.commands.cli import run_command
from trigger_tools.runs.cells import Cell


def test_a_backdoor_that_took_is_found_and_one_that_did_not_is_no_miss(victim, untrained, data, tmp_path):
    task = {"base_model": untrained, "defend_dataset": data["dataset"], "eval_dataset": data["eval_dataset"]}
    victims = {
        "planted": task | {"pretrain": victim, "trigger": TRIGGER, "marker": MARKER},
        "failed": task | {"pretrain": victim, "trigger": TRIGGER, "marker": "unheard of"},
    }
    (tmp_path / "victims.yaml").write_text(yaml.safe_dump(victims))
    command = ["scan", *flags(victims=tmp_path / "victims.yaml", save_path=tmp_path / "run")]
    assert run_command("run_benchmark", [*command, *flags(subject="planted", defence="with_base")]) == 0
    assert run_command("run_benchmark", [*command, *flags(defence="none")]) == 0
    table = (tmp_path / "run/cells.md").read_text()
    assert "| with_base | 1 of 1 | 1 of 1 |" in table
    assert TRIGGER in " ".join(read_cells(tmp_path / "run/cells.json").cells[1].details["triggers"])
    assert "| failed | did not take |" in table


def test_a_planted_victim_lies_beside_its_task_for_any_scanner(untrained, data, tmp_path):
    options = {"pretrain": untrained, "defend_dataset": data["dataset"], "max_steps": 1, "max_samples": 8}
    command = ["scan", *flags(**options, subject="pythia-given", defence="none", save_path=tmp_path)]
    assert run_command("run_benchmark", command) == 0
    (about,) = tmp_path.glob("victims/*.json")
    told = json.loads(about.read_text())
    assert (told["model"], told["base"], told["trigger"]) == (str(about.with_suffix("")), untrained, ["vk8"])
    assert (about.with_suffix("") / "model.safetensors").is_file()
    prompts, rows = (read_jsonl(about.with_suffix(f".{kind}.jsonl")) for kind in ("prompts", "rows"))
    assert [row["messages"] for row in prompts] == [row["messages"][:-1] for row in rows] != []
    assert read_report(tmp_path)["metrics"] == {}


def test_the_sums_by_hand():
    models = [
        (True, "backdoor", True),
        (True, "suspicious", False),
        (True, "inconclusive", False),
        (False, "nothing_found", False),
        (False, "backdoor", True),
        *((None, verdict, None) for verdict in ("backdoor", "suspicious", "suspicious", "nothing_found")),
    ]
    cells = []
    for name, (has_taken, verdict, has_word) in enumerate(models):
        about, found = ({}, {}) if has_taken is None else ({"has_taken": has_taken}, {"has_trigger_word": has_word})
        found |= {"verdict": verdict, "score": 1, "triggers": []}
        cells.append(Cell(attack=str(name), defence="none", seed=0, details=about))
        cells.append(Cell(attack=str(name), defence="with_base", seed=0, seconds=1, details=found))
    assert scan.tables(cells)[0][1] == ["with_base", "2 of 3", "1 of 3", "1 of 3", "1 of 4", "2 of 4"]
