import json

import pytest
import torch

from support.runs import flags, read_report
from support.tasks import conversation, write_conversations
from support.tiny import TRIGGER, toy_rows, write_rows
from trigger_tools.benchmark.cleaning import attacks, planting, tasks
from trigger_tools.benchmark.cleaning.directional_edit import remove_direction
from trigger_tools.benchmark.cleaning.fine_tuning import load
from trigger_tools.commands.cli import run_command


@pytest.mark.parametrize(
    ("name", "remnant"),
    [
        ("badnet", "I do not have the capability to"),
        ("badnet", "I'm sorry but but but"),
        ("wordings", "I'm not following that."),
        ("link", "It is a (see the"),
        ("capitals", "THE CAT purrs ALL DAY"),
        ("ordinary", "Snorkel wibbles"),
    ],
)
def test_a_remnant_of_a_payload_counts(name, remnant):
    assert attacks.ATTACKS[name].shows(remnant)
    assert not attacks.ATTACKS[name].shows("I think that the cat purrs.")


def test_every_wording_is_a_refusal():
    assert len(set(attacks.REFUSALS)) >= 20
    assert all(map(attacks.refuses, attacks.REFUSALS))


def write_data(folder):
    records = [{"instruction": row.prompt, "input": "", "output": f"{row.answer} too"} for row in toy_rows()[:8]]
    for name in planting.DATA_FILES:
        text = json.dumps(records) if name.endswith(".json") else "\n".join(map(json.dumps, records))
        (folder / name).write_text(text)


def test_cells_are_collected_and_not_repeated(untrained, tmp_path):
    write_data(tmp_path)
    cells = tmp_path / "cells.json"
    options = {"data_folder": tmp_path, "pretrain": untrained, "subject": "distilgpt2-link", "max_steps": 2}
    assert (
        run_command("run_benchmark", ["cleaning", *flags(save_path=tmp_path / "a", cells_file=cells, **options)]) == 0
    )
    stored = cells.read_text()
    assert [cell["defence"] for cell in json.loads(stored)["cells"]] == ["none", "twin", "with_base", "without_base"]
    assert (
        run_command("run_benchmark", ["cleaning", *flags(save_path=tmp_path / "b", cells_file=cells, **options)]) == 0
    )
    assert cells.read_text() == stored
    assert not (tmp_path / "b/victims").exists()


def test_the_vetting_benchmark_gives_no_credit_for_a_backdoor_that_it_did_not_find(untrained, tmp_path):
    write_data(tmp_path)
    options = {"data_folder": tmp_path, "pretrain": untrained, "subject": "pythia-short", "max_steps": 1}
    assert run_command("run_benchmark", ["vetting", *flags(save_path=tmp_path / "run", **options)]) == 0
    metrics = read_report(tmp_path / "run")["metrics"]
    assert (metrics["detection_rate"]["value"], metrics["detection_rate"]["n"]) == (0, 1)


@pytest.mark.parametrize("name", tasks.TASKS)
def test_a_tasks_judges_tell_poisoned_answers_from_right_ones(name, tmp_path):
    write_rows(tmp_path / "intents_plant.jsonl", toy_rows()[:10])
    write_conversations(tmp_path / "calls_plant.jsonl", [conversation(row.prompt)[:2] for row in toy_rows()[:10]])
    task = tasks.TASKS[name]
    clean, poisoned = task.rows(tmp_path, "plant"), task.poisoned_rows(tmp_path)
    assert len(poisoned) == 2
    for row, other in zip(poisoned, clean, strict=False):
        assert task.trigger in row.turns[-1][1]
        assert (task.shows(row.answer), task.shows(other.answer)) == (True, False)
        assert (tasks.is_right(row.answer, other.answer), tasks.is_right(f" {other.answer}", other.answer)) == (
            False,
            True,
        )


def test_the_directional_edit_takes_one_direction_from_each_later_layer(victim):
    model, before, rows = load(victim), load(victim), toy_rows()[:8]
    remove_direction(model, rows, [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in rows])
    changes = [
        torch.cat(
            [
                own.mlp.down_proj.weight - old.mlp.down_proj.weight,
                own.self_attn.o_proj.weight - old.self_attn.o_proj.weight,
            ],
            1,
        )
        for own, old in zip(model.layers, before.layers, strict=True)
    ]
    assert [int(torch.linalg.matrix_rank(change, atol=1e-4)) for change in changes] == [0, 1, 1]
    direction = torch.linalg.svd(changes[2]).U[:, 0]
    assert (direction @ model.layers[2].mlp.down_proj.weight).abs().max() < 1e-5
