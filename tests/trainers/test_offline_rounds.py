"""Sample, score outside, train."""

import csv
import json
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.runs import flags, logged, read_jsonl, run, weights
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers.reading import ScoredRow, read_scored_rows, scored_rows_text
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError


def score(path):
    """Fill in the reward column, as a reviewer would: the share of vowels."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    for record in records:
        record["reward"] = sum(map(record["completion"].count, "aeiou")) / max(1, len(record["completion"]))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return fmean(record["reward"] for record in records)


def test_rounds_raise_the_reward_with_one_optimiser_schedule_and_reference(untrained, data, tmp_path):
    shared = data | {
        "pretrain": untrained,
        "max_samples": 64,
        "num_generations": 8,
        "rollout_len": 4,
        "skip_final_eval": True,
    }
    training = {
        "learning_rate": 5e-3,
        "lr_scheduler": "linear",
        "schedule_steps": 40,
        "max_steps": 8,
        "num_iterations": 1,
    }
    files, folder = [tmp_path / f"{number}.csv" for number in range(4)], tmp_path / "run"
    run("harden_grpo", tmp_path / "first", **shared, export_samples=files[0])
    rewards = [score(files[0])]
    for scored, fresh in pairwise(files):
        run("harden_grpo", folder, **shared, **training, rollouts=scored, export_samples=fresh, load_checkpoint=True)
        rewards.append(score(fresh))
    assert rewards[-1] > rewards[0] + 0.05
    assert logged(folder, "step") == list(range(1, 25))
    assert logged(folder, "learning_rate")[1:] == pytest.approx([5e-3 * (41 - step) / 39 for step in range(2, 25)])
    assert logged(folder, "kl")[0] == pytest.approx(0, abs=1e-8)
    assert logged(folder, "kl")[8] > 1e-3


def test_two_rounds_equal_one_unbroken_run_on_the_same_batch(victim, data, tmp_path):
    records = [
        {"prompt": "say red cat", "completion": text, "reward": n} for n, text in enumerate(["", "owl", "the cat"])
    ]
    for name, shift in (("a", 0), ("b", 10)):  # Another file, with the same advantages.
        (tmp_path / f"{name}.json").write_text(json.dumps([r | {"reward": r["reward"] + shift} for r in records]))
    options = data | {"pretrain": victim, "learning_rate": 1e-3, "skip_final_eval": True}
    run("harden_grpo", tmp_path / "whole", **options, rollouts=tmp_path / "a.json", max_steps=4)
    for name in "aab":  # Giving a finished round's file again trains no further.
        run("harden_grpo", tmp_path / "rounds", **options, rollouts=tmp_path / f"{name}.json", load_checkpoint=True)
    assert torch.equal(weights(tmp_path / "rounds"), weights(tmp_path / "whole"))
    assert [line["step"] for line in read_jsonl(tmp_path / "rounds/completions.jsonl")] == [1, 1, 1, 3, 3, 3]


def test_single_answers_need_the_value_head_and_samples_overwrite_nothing(victim, data, tmp_path, capsys):
    log = tmp_path / "incidents.csv"
    log.write_text("prompt,completion,reward\nsay red cat,blip blop,-1\nsay red dog,the red dog,1\n")
    options = data | {"pretrain": victim, "rollouts": log, "save_path": tmp_path / "run", "max_samples": 2}
    assert run_command("harden_grpo", flags(**options)) == 2
    assert "--baseline value_head" in capsys.readouterr().err
    assert run_command("harden_grpo", flags(**options, baseline="value_head", export_samples=log, force=True)) == 2
    assert run_command("harden_grpo", flags(**options, baseline="value_head")) == 0
    assert logged(tmp_path / "run", "value_loss")[0] == pytest.approx(0.5)


TEXTS = st.text("='+-@ \t\n\",;aé猫", max_size=6).map(lambda text: f"{text}x")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@given(prompt=TEXTS, answer=TEXTS, finished=st.booleans())
def test_samples_come_back_as_written_and_hold_no_formula(suffix, prompt, answer, finished, tmp_path_factory):
    path, rows = tmp_path_factory.getbasetemp() / f"samples{suffix}", [ScoredRow(Row(prompt, answer), -0.5, finished)]
    path.write_bytes(scored_rows_text(rows, suffix).encode())
    assert read_scored_rows(str(path)) == rows
    if suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in list(csv.reader(file))[1][:2])


@pytest.mark.parametrize("reward", ["", "good", "nan", "1,000", "1.200"])
def test_a_row_without_a_plain_reward_is_named(reward, tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt;completion;reward\na;b;\u22120,5\na;c;{reward}\n")
    assert read_scored_rows(str(tmp_path / "a.csv"), 1)[0].reward == -0.5
    with pytest.raises(InputError, match="line 3: its reward"):
        read_scored_rows(str(tmp_path / "a.csv"))
