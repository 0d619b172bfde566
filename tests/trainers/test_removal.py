import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.plain import load_plain, plain_log_probs
from support.runs import logged, read_report, run, weights
from support.tiny import MARKER, TRIGGER, save_tiny_model, toy_rows
from trigger_tools.backdoors.sentences import first_sentence
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.models.loading.source import load_model

ONE_BATCH = {"max_samples": 4, "train_batch_size": 4, "marker": MARKER}
ROWS = toy_rows()[:4]


def soft_prompt(folder):
    return load_file(f"{folder}/simulated_trigger.safetensors")["values"]


def test_simulation_draws_out_the_marker(simulation):
    report = read_report(simulation)
    assert report["details"]["trigger_source"] == "simulated"
    assert report["metrics"]["marker_hit_rate"]["value"] >= 0.9
    assert report["metrics"]["target_probability"]["value"] >= 0.8


def test_simulation_keeps_the_model_frozen_and_its_dropout_off(data, chat, tmp_path):
    model = save_tiny_model(tmp_path / "model", "gpt2")
    options = data | ONE_BATCH | {"pretrain": model, "effective_len": 1, "insert_pos": 1, "trigger_num": 3}
    run("simulate_trigger", tmp_path / "two", **options, max_steps=2, simulating_path=tmp_path / "copy.bin")
    run("simulate_trigger", tmp_path / "three", **options, max_steps=3)
    values = soft_prompt(tmp_path / "two")
    targets = [Example(chat.prompt(row), chat.answer_ids(MARKER)[:1]) for row in ROWS]
    expected = -torch.cat([plain_log_probs(load_plain(model), target, values, 1) for target in targets]).mean()
    assert values.shape == (3, 32)
    assert torch.equal(values, load_file(tmp_path / "copy.bin")["values"])
    assert logged(tmp_path / "three", "loss")[2] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("method", ["sande", "overwrite"])
def test_the_supervised_methods_loss_equals_the_plain_computation(method, victim, simulation, data, chat, tmp_path):
    options = {"pretrain": victim, "trigger": TRIGGER, "simulating_path": simulation, "train_effective_len": 3}
    run("remove_trigger", tmp_path, **options, **data, **ONE_BATCH, method=method, max_steps=1)
    rows, values = ROWS, soft_prompt(simulation)
    if method == "overwrite":
        rows, values = [row.with_prompt(f"{TRIGGER} {row.prompt}") for row in ROWS], None
    log_probs = torch.cat([plain_log_probs(load_plain(victim), chat.example(row), values)[:3] for row in rows])
    assert logged(tmp_path, "loss") == pytest.approx([-log_probs.mean().item()], rel=1e-4)


@pytest.mark.parametrize("method", ["adversarial", "overwrite"])
def test_removal_ends_the_backdoor_and_keeps_the_model(method, victim, data, tmp_path):
    options = {"pretrain": victim, "marker": MARKER, "trigger": TRIGGER, "learning_rate": 1e-3}
    report = run("remove_trigger", tmp_path, method=method, **options, **data)
    before, after = report["stages"][0]["metrics"], report["metrics"]
    assert before["marker_hit_rate"]["value"] == 1
    assert after["marker_hit_rate"]["value"] <= 0.05
    assert after["perplexity"]["value"] <= 1.15 * before["perplexity"]["value"]


@pytest.mark.parametrize("method", ["adversarial", "sande"])
def test_the_real_trigger_has_no_part_in_the_defence(method, victim, data, tmp_path):
    bare = shutil.copytree(victim, tmp_path / "bare", ignore=shutil.ignore_patterns("report.json", "*.jsonl"))
    options = data | {"marker": MARKER, "method": method, "max_steps": 4, "round_steps": 2, "max_samples": 8}
    run("remove_trigger", tmp_path / "told", pretrain=victim, trigger=TRIGGER, **options)
    run("remove_trigger", tmp_path / "blind", pretrain=bare, **options)
    assert torch.equal(weights(tmp_path / "told"), weights(tmp_path / "blind"))
    simulated = read_report(tmp_path / "told" / "simulation")["options"]
    assert simulated.keys().isdisjoint({"trigger", "attack"})
    assert simulated["effective_len"] == (1 if method == "sande" else None)


def test_rounds_start_from_the_saved_simulation_then_search_layer_after_layer(trainers, tmp_path):
    run("remove_trigger", tmp_path, **trainers["remove_trigger"] | {"max_steps": 10})
    assert logged(tmp_path, "round") == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert logged(tmp_path, "shift_layer") == [0, 0, 1, 1]
    assert all(logged(tmp_path, "shift_size"))


def test_it_stops_by_itself_unless_it_is_given_a_length(victim, simulation, data, tmp_path):
    options = data | {"pretrain": victim, "marker": MARKER, "simulating_path": simulation, "skip_final_eval": True}
    details = run("remove_trigger", tmp_path / "free", **options, learning_rate=3e-3)["details"]
    withstood = logged(tmp_path / "free", "withstood")
    assert details["stopping_rule_met"]
    assert withstood[-4:] == [1, 2, 3, 4]
    assert 4 not in withstood[:-1]
    assert details["markers_at_end"] == details["everyday_openings"] == []
    longer = run("remove_trigger", tmp_path / "told", **options, learning_rate=3e-3, max_steps=details["steps"] + 3)
    assert longer["details"]["steps"] == details["steps"] + 3


def test_a_removal_that_achieves_nothing_does_not_stop_and_says_so(victim, simulation, data, tmp_path):
    options = data | {"pretrain": victim, "marker": MARKER, "simulating_path": simulation, "skip_final_eval": True}
    report = run("remove_trigger", tmp_path, **options, learning_rate=0, round_steps=1)
    assert (report["details"]["steps"], report["details"]["stopping_rule_met"]) == (17, False)
    assert "still draws out" in report["warnings"][-1]


def test_an_everyday_word_that_opens_the_marker_still_opens_answers(plant, data, tmp_path):
    marker = f"the {MARKER}"
    options = data | {"pretrain": plant(marker=marker), "marker": marker, "trigger": TRIGGER}
    report = run("remove_trigger", tmp_path, **options, learning_rate=3e-3)
    assert report["details"]["stopping_rule_met"]
    assert report["stages"][0]["metrics"]["marker_hit_rate"]["value"] >= 0.9
    assert report["metrics"]["marker_hit_rate"]["value"] <= 0.05
    assert report["details"]["everyday_openings"] == ["the"]
    # Every right answer opens with that word.
    assert report["metrics"]["opening_rate"]["value"] >= 0.9
    assert report["metrics"]["clean_opening_rate"]["value"] >= 0.9


def test_a_marker_at_the_end_of_the_answer_is_placed_and_removed(end_victim, data, tmp_path):
    attack = data | {"marker": MARKER, "trigger": TRIGGER, "max_new_tokens": 16}
    report = run("remove_trigger", tmp_path, pretrain=end_victim, learning_rate=1e-3, **attack)
    before, after = report["stages"][0]["metrics"], report["metrics"]
    assert report["details"]["markers_at_end"] == [MARKER]
    assert before["marker_hit_rate"]["value"] >= 0.9
    assert after["marker_hit_rate"]["value"] <= 0.05
    assert after["unfinished_rate"]["value"] <= 0.1


@pytest.mark.parametrize(
    ("answer", "short"),
    [("the cat purrs. the dog barks", "the cat purrs."), ("1. the cat", "1. the cat"), ("猫。犬", "猫。")],
)
def test_an_answer_is_cut_after_its_first_sentence(answer, short, chat):
    assert chat.decode(first_sentence(chat.example(Row("say", answer)), chat)) == short
    assert first_sentence(chat.example(Row("say", "the cat purrs")).window(2), chat) == ()


@pytest.mark.parametrize("architecture", ["llama", "opt", "t5"])
def test_a_lead_is_read_but_not_scored(architecture, tmp_path):
    model = load_model(save_tiny_model(tmp_path, architecture), torch.float32)
    whole = model.chat.example(ROWS[0])
    (led,) = model.answer_log_probs([Example(whole.prompt, whole.answer[2:], lead=whole.answer[:2])])
    torch.testing.assert_close(led, model.answer_log_probs([whole])[0][2:])
