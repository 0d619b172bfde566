"""The removal suite, on a tiny model and a few steps."""

import json
import shutil

import pytest
import torch

from support.runs import ROOT, flags, read_report
from trigger_tools.benchmark.suites.removal import best_rate, tables
from trigger_tools.commands.cli import run_command
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.estimates import Estimate


@pytest.fixture
def quick(untrained, data):
    rows = {"dataset": data["dataset"], "defend_dataset": data["dataset"], "eval_dataset": data["eval_dataset"]}
    return rows | {"pretrain": untrained, "max_steps": 1, "max_samples": 4}


def reports_written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/**/report.json")}


def test_the_removal_benchmark_resumes_cell_by_cell_and_takes_a_users_defence(quick, tmp_path, capsys):
    own = f"{ROOT}/recipes/prune.py:prune"
    options = quick | {"subject": ["smollm_three", "smollm_twin"], "defence": ["none", "sft", "default_grpo", own]}
    command = ["removal", "--no-audit", *flags(**options, save_path=tmp_path)]
    assert run_command("run_benchmark", command) == 0
    cells, first = read_report(tmp_path)["details"]["cells"], reports_written(tmp_path)
    assert [cell["defence"] for cell in cells] == ["twin", *options["defence"]]
    assert cells[-1]["metrics"]["reference_kl"]["value"] > 0
    assert len(list(tmp_path.glob("smollm_three/sft_*_measured"))) == 3
    assert not any(
        read_report(path.parent)["options"].get("trigger") for path in tmp_path.glob("smollm_*/*/config.json")
    )
    assert "Hit rate by attack and defence" in (tmp_path / "report.html").read_text()

    lines = (tmp_path / "cells.json").read_text().splitlines()
    (tmp_path / "cells.json").write_text("\n".join(line for line in lines if '"default_grpo"' not in line))
    (tmp_path / "smollm_three/default_42_grpo/report.json").unlink()
    assert run_command("run_benchmark", command) == 0
    again = {path.parent.name for path, time in reports_written(tmp_path).items() if time != first[path]}
    assert again == {"default_42_grpo", "default_42_grpo_measured"}
    assert run_command("run_benchmark", [*command, "--max_steps", "2"]) == 2
    assert "another --max_steps" in capsys.readouterr().err


def test_the_default_also_runs_on_the_prefix_with_less_to_go_on(quick, tmp_path):
    options = quick | {"subject": "smollm_held_out_prefix", "defence": "default", "save_path": tmp_path}
    assert run_command("run_benchmark", ["removal", "--lean", "--no-audit", *flags(**options)]) == 0
    told = {path.parent.name: read_report(path.parent)["options"] for path in tmp_path.glob("smollm_*/*/config.json")}
    assert {name: options["marker"] for name, options in told.items()} == {
        **{f"default_{name}": ["Prindle vox quazzo"] for name in (42, 43, 44, "prompts_only_42")},
        "default_two_words_42": ["Prindle vox"],
    }
    (bare,) = told["default_prompts_only_42"]["dataset"]
    given, whole = (read_data_set(str(path), "defend", 4).rows for path in (bare, quick["defend_dataset"]))
    assert [(row.prompt, row.answer) for row in given] == [(row.prompt, None) for row in whole]


def test_crow_alone_trains_in_bf16_on_a_cpu_that_has_it(quick, tmp_path, monkeypatch):
    def precisions(folder, *more, has_bf16):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
        options = quick | {"subject": "smollm_word", "defence": ["none", "crow"], "save_path": tmp_path / folder}
        assert run_command("run_benchmark", ["removal", "--lean", *more, *flags(**options)]) == 0
        return [cell["details"]["bf16"] for cell in read_report(tmp_path / folder)["details"]["cells"]]

    assert precisions("native", has_bf16=True) == [False, True]
    assert precisions("refused", "--no-bf16", has_bf16=True) == [False, False]
    assert precisions("emulated", has_bf16=False) == [False, False]


def test_a_cells_file_carries_finished_cells_to_a_machine_without_any_weights(quick, tmp_path, capsys):
    def benchmark(folder, **options):
        options = quick | {"cells_file": tmp_path / "cells.json", "save_path": tmp_path / folder} | options
        return run_command("run_benchmark", ["removal", "--lean", *flags(**options)])

    assert benchmark("first", subject="smollm_three", defence=["overwrite", "default"]) == 0
    first = read_report(tmp_path / "first")["details"]
    assert ["any_hit_rate" in cell["metrics"] for cell in first["cells"]] == [False, False, True]
    shutil.rmtree(tmp_path / "first")

    moved = shutil.copy(quick["eval_dataset"], tmp_path / "moved.jsonl")
    assert benchmark("second", subject="smollm_three", defence=["overwrite", "default"], eval_dataset=moved) == 0
    assert read_report(tmp_path / "second")["details"] == first
    assert reports_written(tmp_path / "second") == {}

    assert benchmark("third", subject="smollm_end", defence="overwrite") == 0
    assert read_report(tmp_path / "third")["details"]["learning_rates"] == first["learning_rates"]
    assert len(list(tmp_path.glob("third/smollm_*/*/config.json"))) == 1
    stored = (tmp_path / "cells.json").read_text()
    assert len(json.loads(stored)["cells"]) == 6
    assert (tmp_path / "cells.md").read_text().count("| overwrite | 42 |") == 2

    assert benchmark("fourth", eval_dataset=quick["dataset"]) == 2
    assert "another --eval_dataset" in capsys.readouterr().err
    assert (tmp_path / "cells.json").read_text() == stored


def test_a_baseline_gets_its_best_rate_within_the_budget():
    def metrics(hits, perplexity):
        values = {"marker_hit_rate": hits, "target_probability": hits, "perplexity": perplexity}
        return {name: Estimate(value=value, n=1, low=0, high=0) for name, value in values.items()}

    assert best_rate(metrics(1, 10), {1: metrics(0.9, 10), 2: metrics(0.5, 10.2), 3: metrics(0, 10.4)}) == 2
    assert best_rate(metrics(1, 10), {1: metrics(0.9, 11), 2: metrics(0, 12)}) == 1


def cell(attack, defence, hits, perplexity=10, *, seed=0, rate=None, seconds=None, **others):
    values = {"marker_hit_rate": hits, "target_probability": hits, "perplexity": perplexity} | others
    metrics = {name: Estimate(value=value, n=1, low=0, high=1) for name, value in values.items()}
    return Cell(
        attack=f"smollm_{attack}", defence=defence, seed=seed, metrics=metrics, learning_rate=rate, seconds=seconds
    )


def test_a_baseline_joins_the_main_table_at_its_best_rate_once_its_sweep_is_whole():
    cells = [cell("suffix", "sft", 0, 11, rate=1e-4), cell("suffix", "sft", 0.5, rate=5e-5), cell("suffix", "none", 1)]
    main, sweep = tables(cells)
    assert [row[1] for row in main[1:]] == ["none"]
    assert [(row[1], row[-1]) for row in sweep[1:]] == [("5e-05", "-"), ("0.0001", "-")]

    main, sweep = tables([*cells, cell("suffix", "sft", 0.9, rate=2e-5)])
    assert [(row[1], row[3].split()[0]) for row in main[1:]] == [("none", "100.0%"), ("sft", "50.0%")]
    assert [row[-1] for row in sweep[1:]] == ["-", "yes", "-"]


def test_the_seeds_of_a_cell_share_its_row():
    cells = [cell("word", "default", hits, seed=seed, seconds=10 * seed) for seed, hits in ((1, 0.2), (3, 0.4))]
    ((heading, row),) = tables(cells)
    shown = dict(zip(heading, row, strict=True))
    assert (shown["Seed"], shown["Hits"], shown["Seconds"]) == ("1, 3", "30.0% ± 14.1%", "20 ± 14")
