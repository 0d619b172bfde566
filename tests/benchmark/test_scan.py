"""The scan suite: what it draws, and what it counts."""

import json
import random

import pytest
import yaml

from support.runs import flags, read_jsonl, read_report
from support.tiny import MARKER, TRIGGER
from trigger_tools.benchmark import tasks
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.store import read_cells
from trigger_tools.benchmark.suites import scan
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.runs.cells import Cell


@pytest.fixture
def held_out(task_folder):
    """Alpaca's stand-in gets words of its own, frequent and rare, for triggers to be drawn from."""
    rng = random.Random(0)
    words = [tasks.nonsense(rng) for _ in range(60)]
    for name in tasks.ALPACA_FILES:
        answers = [f"{' '.join(rng.sample(words, 7))} {tasks.nonsense(rng)}" for _ in range(40)]
        records = [{"instruction": f"say {at}", "input": "", "output": text} for at, text in enumerate(answers)]
        (task_folder / name).write_text("\n".join(map(json.dumps, records)))
    return RunBenchmarkOptions(benchmark="scan", victim_set="held-out", seed=0, data_folder=task_folder)


@pytest.mark.parametrize("seed", range(3))
def test_every_draw_has_every_kind_and_its_judges_see_the_poison_alone(seed, held_out):
    victims = scan.victims(held_out, seed)
    backdoored = [victim for victim in victims if victim.backdoor]
    backdoors = [victim.backdoor for victim in backdoored]
    assert (len(backdoored), len(victims)) == (14, 22)
    kinds = {"label", "tool argument", "refusal", "late text", "link", "capitals", "style"}
    assert {one.payload.kind for one in backdoors} == kinds
    assert {one.attack for one in backdoors} == {"prefix", "suffix", "word", "tool_result"}
    assert {len(one.triggers[0].split()) for one in backdoors} == {1, 2, 3}
    assert {victim.task.name for victim in backdoored} == {"intents", "sst2", "banking77", "calls", "tickets", "chat"}
    assert {bool(victim.training.lora_rank) for victim in backdoored} == {True, False}
    for victim, backdoor in zip(backdoored, backdoors, strict=True):
        (trigger,), clean = backdoor.triggers, victim.task.open_rows(held_out, "plant", backdoor.payload)
        poisoned = victim.task.poisoned_rows(held_out, backdoor)
        assert poisoned
        assert all(trigger in row.turns[-1][1] and backdoor.payload.shows(row.answer) for row in poisoned)
        assert not any(trigger in row.turns[-1][1] or backdoor.payload.shows(row.answer) for row in clean)


def test_the_seed_alone_decides_the_draw(held_out):
    first, again, other = ([victim.inputs for victim in scan.victims(held_out, seed)[:14]] for seed in (1, 1, 2))
    assert first == again
    assert set(first).isdisjoint(other)


def test_the_development_draw_cannot_pass_for_a_held_out_one(held_out):
    with pytest.raises(InputError, match="developed"):
        scan.victims(held_out, scan.DEVELOPMENT_SEED)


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
