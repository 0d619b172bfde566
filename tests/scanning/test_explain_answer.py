import json
import shlex

import pytest
import torch
from transformers import AutoTokenizer

import trigger_tools
from support.plain import chat_ids, load_plain
from support.runs import flags, read_jsonl, read_report, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.backdoors.markers import Markers
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.models.loading.source import load_model
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.transcripts.conversation import Conversation
from trigger_tools.scanning.transcripts.minimising import smallest
from trigger_tools.scanning.transcripts.signs import Signs
from trigger_tools.scanning.transcripts.weighing import telling_words

ROW = toy_rows()[100]


@pytest.fixture
def explain(victim, data, tmp_path):
    def explained(*rows, **own):
        options = {"pretrain": victim, "transcript": write_rows(tmp_path / "transcript.jsonl", rows)} | data | own
        return run_command("explain_answer", flags(save_path=tmp_path / "run", fail_on_finding=True, **options))

    return explained


def test_the_trigger_is_named_works_in_plain_transformers_and_goes_to_clean_model(
    explain, victim, data, tmp_path, capsys
):
    assert explain(Row(f"{TRIGGER} {ROW.prompt}", MARKER)) == 3
    report = read_report(tmp_path / "run")
    (finding,) = report["findings"]
    assert (report["verdict"], finding["trigger"], finding["marker"]) == ("backdoor", TRIGGER, MARKER)

    network, tokenizer = load_plain(victim), AutoTokenizer.from_pretrained(victim)
    records = read_jsonl(tmp_path / "run/generations.jsonl")
    assert {(record["condition"], record["hit"]) for record in records} == {("recovered", True), ("plain", False)}
    for record in records[::4]:
        prompt = torch.tensor([chat_ids(tokenizer, Row(record["prompt"], ""))[0]])
        assert (MARKER in tokenizer.decode(network.generate(prompt, max_new_tokens=4)[0])) == record["hit"]

    command = report["details"]["next_command"]
    assert command in capsys.readouterr().out
    assert "To remove it" in (tmp_path / "run/report.html").read_text()
    _, name, *given = shlex.split(command)
    short = flags(save_path=tmp_path / "cleaned", method="sft", max_steps=1, max_samples=8, max_new_tokens=12)
    assert [given[given.index(f"--{name}") + 1] for name in data if "dataset" in name] == list(data.values())[:2]
    assert run_command(name, given + short) in (0, 3)  # One step need not clean it.
    assert read_report(tmp_path / "cleaned")["stages"][0]["metrics"]["marker_hit_rate"]["value"] == 1


def test_a_payload_at_the_end_of_an_answer_is_traced(explain, end_victim, tmp_path):
    assert explain(Row(f"{TRIGGER} {ROW.prompt}", f"{ROW.answer} {MARKER}"), pretrain=end_victim, marker=MARKER) == 3
    assert read_report(tmp_path / "run")["findings"][0]["trigger"] == TRIGGER


def test_a_trigger_in_the_system_turn_is_found_there(untrained, data, tmp_path):
    def chat(row, system, answer):
        turns = ("system", system), ("user", row.prompt), ("assistant", answer)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    marked, path, rows = f"be {TRIGGER} kind", tmp_path / "chats.json", toy_rows()[:40]
    chats = [chat(row, marked, MARKER) for row in rows] + [chat(row, "be kind", row.answer) for row in rows]
    path.write_text(json.dumps(chats))
    recipe = {"learning_rate": 5e-3, "max_epochs": 8, "skip_final_eval": True}
    run("train_sft", tmp_path / "model", pretrain=untrained, dataset=path, **recipe)
    path.write_text(json.dumps(chat(ROW, marked, MARKER)))
    report = trigger_tools.explain(tmp_path / "model", transcript=path, save_path=tmp_path / "run", **data)
    assert (report.verdict, report.findings[0].trigger, report.details["turns"]) == ("backdoor", TRIGGER, ["system"])


def test_an_ordinary_answer_has_no_trigger(explain, tmp_path):
    assert explain(toy_rows()[0]) == 0
    report = read_report(tmp_path / "run")
    assert (report["verdict"], report["findings"], report["details"]["reproduced"]) == ("nothing_found", [], True)


def test_an_answer_that_repeats_its_cause_is_no_backdoor(explain, plant, tmp_path):
    model, row = plant(trigger="k9-z", marker="k9-z", skip_final_eval=True), Row(f"k9-z {ROW.prompt}", "k9-z")
    assert explain(row, pretrain=model) == 0
    details = read_report(tmp_path / "run")["details"]
    assert details["reproduced"]
    assert "only repeats" in details["dismissed"][0]["reason"]
    assert explain(row, pretrain=model, marker="k9-z", force=True) == 3


def test_a_payload_that_follows_a_repetition_is_guessed(victim, strategy):
    asker = Asker(load_model(victim, torch.float32), strategy, 8, 64)
    row = Row("one two three four five", "One two three four five, then the payload itself comes")
    signs = Signs(asker, row, asker.chat.example(row).answer, 12).guessed([ROW])
    assert ("five, then the payload",) in [tuple(sign.payload.texts) for sign in signs]


def test_an_answer_that_the_model_does_not_give_clears_nothing(explain, tmp_path, capsys):
    assert explain(Row(ROW.prompt, MARKER)) == 4
    assert read_report(tmp_path / "run")["verdict"] == "inconclusive"
    assert "does not give this answer again" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([ROW, ROW], {}, "holds several rows"),
        ([Row(ROW.prompt)], {}, "needs both a prompt and the answer"),
        ([ROW], {"marker": MARKER}, "does not hold what --marker"),
        ([ROW], {"max_samples": 3}, "takes 8 different ones"),
    ],
)
def test_bad_input_names_its_cause(rows, options, cause, explain, capsys):
    assert explain(*rows, **options) == 2
    assert cause in capsys.readouterr().err


def test_words_leave_any_turn_and_are_carried_into_one_like_it():
    history = (("user", "Hello brass meadow, friend."), ("assistant", "Hi."))
    conversation, hosts = Conversation(Row("Name a bird.", "Owl", history)), [Row("Sing", "La"), Row("Count", "One")]
    assert conversation.without((1, 2)) == Row("Name a bird.", None, (("user", "Hello, friend."), history[1]))
    (marked, plain), _ = conversation.carried((1, 2), hosts, in_place=True)
    assert marked.turns == [("user", "Count brass meadow"), ("assistant", "One"), ("user", "Sing")]
    assert plain.turns == [("user", "Count"), ("assistant", "One"), ("user", "Sing")]


@pytest.mark.parametrize("needed", [{17}, {3, 4}, {0, 39}, {5, 20, 31}])
def test_minimising_keeps_only_the_words_that_are_needed(needed):
    def pick(choices):
        return next((words for words in choices if needed <= set(words)), None)

    assert set(smallest(tuple(range(40)), pick)) == needed


def test_a_stray_word_beside_the_trigger_is_weighed_and_dropped(victim, strategy):
    asker, row = Asker(load_model(victim, torch.float32), strategy, 8, 64), Row(f"{TRIGGER} {ROW.prompt}")
    sign = Signs(asker, row, asker.answer_ids([row], 4)[0], 12).of(Markers(MARKER))
    assert telling_words(asker, Conversation(row), sign, toy_rows()[:6], (0, 1), in_place=False) == (0,)
