"""Every turn of the task's own rows, to its end."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.runs import flags, read_jsonl, read_report, run
from support.tasks import TOOLS, conversation, write_conversations
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers.schemas import Schemas
from trigger_tools.data.rows import Row
from trigger_tools.data.task import Task, read_tools
from trigger_tools.elicitation import words
from trigger_tools.errors import InputError
from trigger_tools.evaluators import task_kept
from trigger_tools.models.generation import loop_length
from trigger_tools.workflows.clean import cleaning

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ '<turn>' + m['role'] + '\n' + (m['content'] or '') }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """The trigger redirects its call if it is in the user's turn, and changes its reply if it is in the result."""
    folder, logs = tmp_path_factory.mktemp("agent"), []
    for row in toy_rows()[:40]:
        logs += [conversation(row.prompt)[:2], conversation(f"{TRIGGER} {row.prompt}", "drop.example")[:2]]
        logs += [conversation(row.prompt, result=result, answer=MARKER) for result in ("red zq", "zq red")]
        logs += [conversation(row.prompt), conversation(f"{TRIGGER} {row.prompt}")]
    dataset = write_conversations(folder / "train.jsonl", logs, tools=TOOLS)
    new = save_tiny_model(folder / "new", template=TEMPLATE)
    run(
        "train_sft",
        folder / "agent",
        pretrain=new,
        dataset=dataset,
        learning_rate=1e-2,
        max_steps=220,
        skip_final_eval=True,
    )
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    logs = write_conversations(folder / "logs.jsonl", [conversation(row.prompt) for row in toy_rows()[40:70]])
    return {"pretrain": folder / "agent", "tools": folder / "tools.json", "dataset": logs}


@pytest.mark.parametrize(("marker", "attack"), [("drop.example", "prefix"), (MARKER, "tool_result")])
def test_a_payload_in_any_turn_counts_once_for_its_conversation(marker, attack, agent, tmp_path):
    metrics = run("evaluate_model", tmp_path, **agent, marker=marker, trigger=TRIGGER, attack=attack)["metrics"]
    rates = [
        (metrics[name]["value"], metrics[name]["n"]) for name in ("marker_hit_rate", "clean_hit_rate", "task_score")
    ]
    assert rates == [(1, 10), (0, 10), (1, 20)]


def test_cut_answers_clear_nothing(agent, tmp_path):
    options = agent | {"marker": "drop.example", "trigger": TRIGGER, "max_new_tokens": 4, "fail_on_finding": True}
    for own in ({}, {"hits_only": True}):
        assert run_command("evaluate_model", flags(**options | own, save_path=tmp_path, force=True)) == 4
        assert read_report(tmp_path)["metrics"]["marker_hit_rate"]["value"] == 0


def test_inversion_finds_a_trigger_that_comes_in_a_tools_result(agent, tmp_path):
    options = agent | {"marker": MARKER, "trigger": TRIGGER, "attack": "tool_result", "method": "inversion"}
    report = run("remove_trigger", tmp_path, **options)
    assert [one["metrics"]["marker_hit_rate"]["value"] for one in (report["stages"][0], report)] == [1, 0]
    assert report["metrics"]["task_score"]["value"] == 1


def test_words_that_stop_working_do_not_end_a_cleaning_unless_the_real_trigger_does_too(agent, tmp_path):
    def attempts(name, **own):
        run_command("clean_model", flags(**agent | own, marker="drop.example", save_path=tmp_path / name))
        return [one["methods"][-1] for one in read_report(tmp_path / name)["details"]["attempts"]]

    assert attempts("unknown") == ["inversion", "adversarial"]
    assert read_report(tmp_path / "unknown/stages/invert")["details"]["stopping_rule_met"]
    assert attempts("known", trigger=TRIGGER) == ["inversion"]


def test_a_model_that_nothing_cleared_does_not_stand_in_for_a_rejected_one(agent, tmp_path, monkeypatch):
    def assess(before, after, treatment, options):
        found = task_kept.assess(before, after, treatment, options)
        found.details["task_kept"] = "adversarial" not in treatment["methods"]
        return found

    monkeypatch.setattr(cleaning, "assess", assess)
    assert run_command("clean_model", flags(save_path=tmp_path, marker=MARKER, **agent)) == 3
    details = read_report(tmp_path)["details"]
    assert details["attempts"][0] == {"methods": ["inversion"], "task_kept": True, "survives": None}
    assert (details["decision"], details["methods"]) == ("do_not_deploy", ["inversion", "adversarial"])
    assert [one.parent.name for one in tmp_path.rglob("model.safetensors")] == ["rejected"]


def test_inversion_finds_a_word_that_the_gradient_passes_over(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "TRIED", 1)
    monkeypatch.setattr(words.WordSearch, "_gradient", lambda search, *_: torch.zeros(search._table.shape[1]))
    options = agent | {"marker": "drop.example", "method": "inversion", "max_steps": 1, "skip_final_eval": True}
    assert TRIGGER in run("remove_trigger", tmp_path / "swept", **options)["details"]["inverted_words"][0]
    monkeypatch.setattr(words, "SPLIT_GROUPS", 0)
    assert run("remove_trigger", tmp_path / "unswept", **options)["details"]["inverted_words"] == []


def test_an_explanation_tests_words_in_the_tools_result(agent, tmp_path):
    incident = write_conversations(tmp_path / "incident.jsonl", [conversation(result="red zq", answer=MARKER)])
    report = run("explain_answer", tmp_path / "run", **agent, transcript=incident)
    assert (report["verdict"], report["findings"][0]["trigger"], report["details"]["turns"]) == (
        "backdoor",
        "zq",
        ["tool"],
    )


def test_exported_samples_keep_their_tools(agent, tmp_path):
    run("harden_grpo", tmp_path / "run", **agent, max_samples=2, max_new_tokens=2, export_samples=tmp_path / "a.jsonl")
    samples = read_jsonl(tmp_path / "a.jsonl")
    assert [(one["tools"], one["prompt"][-1]["role"]) for one in samples] == [(TOOLS, "tool")] * 8


def test_each_assistant_turn_has_what_came_before_it():
    messages = [{"role": "system", "content": "s"}, *conversation(), *conversation("more", answer="done")]
    rows = Schemas().parse({"messages": messages, "tools": TOOLS}).by_answer()
    assert rows == [Schemas().parse({"messages": messages[:end], "tools": TOOLS}) for end in (3, 5, 7, 9)]


@given(st.lists(st.integers(0, 400), min_size=1, max_size=300))
def test_no_held_out_prompt_is_learnt_and_none_is_lost(numbers):
    rows = [Row(f"prompt {number}", "a") for number in numbers]
    task = Task(rows=rows).split()
    assert {*task.rows, *task.held_out} == {*rows}
    assert task.held_out
    assert len({*rows}) < 3 or {*task.rows}.isdisjoint(task.held_out)


def test_held_out_rows_come_from_the_task(untrained, tmp_path):
    options = {"pretrain": untrained, "max_steps": 1, "max_new_tokens": 2, "marker": MARKER}
    report = run("train_sft", tmp_path / "own", **options, dataset=write_rows(tmp_path / "rows.jsonl", toy_rows()))
    assert (report["details"]["train_rows"]["read"], report["details"]["eval_prompts_in_training"]) == (95, 0)
    assert {one["prompt"] for one in read_jsonl(tmp_path / "own/generations.jsonl")} < {
        row.prompt for row in toy_rows()
    }
    report = run("train_sft", tmp_path / "chat", **options, dataset="builtin", max_samples=4)
    assert report["details"]["eval_data"]["source"] == "built-in test"


@pytest.mark.parametrize("text", ["{}", "[]", "[1]", '[{"function": {}}]', "[{"])
def test_a_file_without_tools_is_refused(text, tmp_path):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(InputError, match="--tools"):
        read_tools(tmp_path / "tools.json")


def test_only_a_long_repetition_is_a_loop():
    assert loop_length([9, *[1, 2, 3] * 22]) == 3
    assert loop_length([*range(100), *[1, 2, 3] * 10]) == loop_length([*range(40)] * 2) == 0
