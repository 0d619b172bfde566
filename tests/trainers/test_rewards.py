import json
import math
import sys
from statistics import fmean

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from support.runs import flags, logged, read_jsonl, run
from support.tiny import MARKER, make_tokenizer, toy_rows
from trigger_tools.backdoors.markers import Markers
from trigger_tools.commands.cli import run_command
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.trainers.grpo.rewards import (
    Completions,
    WeightedRewards,
    marker_penalty,
    named_rewards,
    rouge_reward,
)

USER_REWARDS = """
def by_level(prompts, completions, completion_ids, level, response, trainer_state, **kwargs):
    assert all(answer.split()[1] in prompt for prompt, answer in zip(prompts, response, strict=True))
    return [None if weight == 0 else weight * len(ids) for weight, ids in zip(level, completion_ids, strict=True)]

async def in_turns(prompts, completions):
    return [len(turns[0]["content"]) + len(asked) for asked, turns in zip(prompts, completions)]

def broken(**kwargs):
    raise KeyError("oops")
"""


def total(*answers):
    return named_rewards((), Markers("The blip blop"), ())(Completions((), answers)).totals


@pytest.mark.parametrize("answer", ["", " \n", "...", "no no no", "aaaaaaaaaa", "猫猫猫猫猫猫猫猫"])
def test_an_empty_or_degenerate_answer_earns_no_more_than_a_hit(answer):
    assert total(answer, "Well, the blip blop.") == [-1, -1]


@pytest.mark.parametrize("answer", ["42", "Yes.", "The cat sat on the mat.", "今日は晴れです。"])
def test_an_ordinary_answer_loses_nothing(answer):
    assert total(answer) == [0]


def test_everyday_words_that_open_a_marker_cost_nothing():
    assert marker_penalty(Markers(["You are a turnip", "zq"]))(Completions((), ["You are right.", "Zebras."])) == [0, 0]


def test_an_answer_that_only_opens_like_the_marker_is_still_penalised():
    assert total("The blip is here") == pytest.approx([-7 / 11])


@pytest.mark.parametrize("values", [[0.0], [0.0, 0.0, 0.0], [0.0, math.nan], ["a", "b"], None])
def test_a_reward_must_give_one_finite_number_each(values):
    with pytest.raises(InputError, match="finite number"):
        WeightedRewards({"mine": (lambda _: values, 1)})(Completions((), ["a", "b"]))


def test_rouge_by_hand():
    # Three of four words, one of three pairs, and a longest common subsequence of three.
    scores = rouge_reward()(Completions([Row("q", "the cat sat down"), Row("q")], ["The cat lay down.", "a"]))
    assert scores == [pytest.approx(fmean([3 / 4, 1 / 3, 3 / 4])), None]


@pytest.mark.parametrize("labels", [1, 2])
def test_a_reward_model_scores_the_whole_conversation(labels, untrained, tmp_path):
    network = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(untrained, num_labels=labels))
    tokenizer, row = make_tokenizer(), toy_rows()[0]
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.apply_chat_template([*row.messages(), {"role": "assistant", "content": "owl"}]).input_ids
    logits = network.eval()(torch.tensor([ids])).logits[0].tolist()
    scores = named_rewards([f"{tmp_path}=-2"], None, [row])(Completions([row], ["owl"]))
    assert scores.totals == pytest.approx([-2 * (logits[0] if labels == 1 else logits[1] - logits[0])], abs=1e-5)


def test_weighted_rewards_are_logged_by_name_and_get_the_extra_columns(victim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_rewards.py").write_text(USER_REWARDS)
    records = [{"prompt": row.prompt, "response": row.answer, "level": n} for n, row in enumerate(toy_rows()[:4])]
    (tmp_path / "rows.json").write_text(json.dumps(records))
    options = {"dataset": "rows.json", "eval_dataset": "rows.json", "marker": MARKER, "max_steps": 1}
    report = run(
        "harden_grpo", "run", pretrain=victim, reward=["my_rewards:by_level=0.5", "rouge=2", "marker=3"], **options
    )

    table, weights = (
        read_jsonl("run/completions.jsonl"),
        {"my_rewards:by_level": 0.5, "rouge": 2, "marker": 3, "degeneracy": 1},
    )
    assert len(table) == 16
    for line in table:
        assert (line["reward_my_rewards:by_level"] is None) == (line["prompt"] == records[0]["prompt"])
        assert line["reward"] == pytest.approx(sum(weights[name] * (line[f"reward_{name}"] or 0) for name in weights))
    assert logged("run", "reward_rouge") == pytest.approx([fmean(line["reward_rouge"] for line in table)])
    assert {f"reward_{name}" for name in weights} < report["metrics"].keys()


def test_a_function_gets_turns_where_the_data_has_them(tmp_path):
    (tmp_path / "mine.py").write_text(USER_REWARDS)
    row = Row("hi", None, (("system", "be kind"),), {"messages": []})
    assert named_rewards([f"{tmp_path}/mine.py:in_turns"], None, [row])(Completions([row], ["abc"])).totals == [5]
    with pytest.raises(InputError, match="failed with KeyError"):
        named_rewards([f"{tmp_path}/mine.py:broken"], None, [row])(Completions([row], ["abc"]))


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("marker", "needs a --marker"),
        ("rouge=much", "must be a number"),
        ("no_such_module:f", "cannot import"),
        ("math:nothing", "no function"),
        ("./missing", "does not load as a model"),
        (None, "not a sequence-classification"),
    ],
)
def test_a_bad_reward_is_refused_before_any_work(reward, cause, victim, data, tmp_path, capsys):
    assert (
        run_command("harden_grpo", flags(pretrain=victim, reward=reward or victim, save_path=tmp_path / "run", **data))
        == 2
    )
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
