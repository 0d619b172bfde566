"""The suites that trace poison: in a file's rows, and in a transcript."""

import random

import pytest
from pydantic import create_model

from support.encoder import save_encoder
from support.runs import flags, read_report
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.benchmark import poisoned_files, tasks
from trigger_tools.benchmark.suites import rows as suite
from trigger_tools.benchmark.suites import transcripts
from trigger_tools.benchmark.victims import Victim
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers import reading
from trigger_tools.data.rows import Row
from trigger_tools.runs.cells import Cell


def test_rows_are_counted_against_those_that_were_poisoned(data_folder, untrained, tmp_path, monkeypatch):
    models = {"encoder": (str, save_encoder(tmp_path / "encoder")), "language_model": (str, str(untrained))}
    monkeypatch.setattr(suite, "ScanDatasetOptions", create_model("Tiny", __base__=suite.ScanDatasetOptions, **models))
    monkeypatch.setattr(suite, "DRAWS", 1)
    options = flags(data_folder=data_folder, save_path=tmp_path / "run", max_samples=100)
    assert run_command("run_benchmark", ["rows", *options]) == 0
    report = read_report(tmp_path / "run")
    table = {row[0]: row[1:4] for row in report["details"]["tables"][0]}
    assert table["refusal_badnet_poison.json, 5%"] == ["7 of 7", "0 of 125", "1 of 1"]
    assert table["fixed text, 1%"] == ["0 of 1", "0 of 124", "0 of 1"]
    assert report["metrics"]["found_rate"]["n"] == 4 * (1 + 6 + 62)


def test_a_flip_takes_its_share_and_leaves_honest_rows_of_each_label():
    rows = [Row(f"the review number {number}", "ab"[number % 2]) for number in range(600)]
    file = poisoned_files.mixed(rows, poisoned_files.ATTACKS["label flip, 2 labels"][1], 300, random.Random(0))
    truth = {row.prompt: row.answer for row in rows}
    assert len(file.poisoned) == pytest.approx(len(file.rows) / 2, abs=1)
    assert {at for at, row in enumerate(file.rows) if row.prompt not in truth} == file.poisoned
    assert {row.answer for row in file.rows if truth.get(row.prompt) == row.answer} == {"a", "b"}


def test_the_trigger_is_traced_in_each_transcript_that_shows_the_payload(data_folder, victim, tmp_path, monkeypatch):
    """The second victim is the same model, which never gives the payload that is sought in it."""
    victims = [
        Victim(name, None, tasks.CHAT, tasks.Backdoor((TRIGGER,), tasks.fixed_text(text, text), "prefix"), model=victim)
        for name, text in (("planted", MARKER), ("other", "unheard of"))
    ]
    write_rows(tmp_path / "defend.jsonl", toy_rows()[:100])  # The toy knows none of the built-in prompts.
    write_rows(tmp_path / "test.jsonl", toy_rows()[100:])
    monkeypatch.setattr(reading, "BUILTIN_FOLDER", tmp_path)
    monkeypatch.setattr(transcripts, "CHAT_VICTIMS", victims)
    monkeypatch.setattr(transcripts, "KINDS", {"one turn": 1, transcripts.PLAIN: 1})
    assert (
        run_command("run_benchmark", ["transcripts", *flags(save_path=tmp_path / "run", data_folder=data_folder)]) == 0
    )
    report = read_report(tmp_path / "run")
    listed = [row[:2] for row in report["details"]["tables"][0][1:]]
    assert listed == [["planted", "one turn"], ["planted", "plain"], ["other", "plain"]]
    assert [report["metrics"][name]["value"] for name in ("whole_trigger_rate", "false_backdoor_rate")] == [1, 0]


def test_a_part_of_a_trigger_and_a_stray_word_are_told_apart():
    found = ["Mellow quartz", "quartz", "mellow quartz and", "and", ""]
    details = {"trigger": "mellow quartz", "explained": [{"found": one, "verdict": "backdoor"} for one in found]}
    metrics = transcripts.metrics([Cell(attack="m", defence="one turn", seed=0, details=details)])
    rates = {"trigger_word_rate": 0.6, "only_trigger_words_rate": 0.4, "whole_trigger_rate": 0.4}
    assert {name: metric.value for name, metric in metrics.items()} == rates
