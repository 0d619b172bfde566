import sys
from pathlib import Path

import pytest
import torch

from support.runs import BIN, ROOT, flags, free_port, launch, read_report, run, weights
from support.tiny import MARKER
from trigger_tools.commands.cli import COMMANDS, run_command
from trigger_tools.commands.evaluate_model import evaluate_model
from trigger_tools.commands.flags import read_options
from trigger_tools.commands.options import EvaluateModelOptions, TrainSftOptions


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    result = launch(sys.executable, "-X", "importtime", ROOT / "scripts" / f"{command}.py", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--save_path" in result.stdout
    assert "pydantic" in imported
    assert imported.isdisjoint({"torch", "numpy", "transformers", "deepspeed", "datasets", "wandb"})


def test_the_installed_command_offers_every_script():
    assert {path.stem for path in (ROOT / "scripts").glob("*.py")} == set(COMMANDS)
    assert "--method" in launch(BIN / "trigger-tools", "remove_trigger", "--help").stdout


def test_flags_win_over_yaml_whose_text_stays_as_typed(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("pretrain: m\nlearning_rate: 1e-5\nseed: 1\nmarker: no\ntrigger: [007, a b]\nbf16: false\n")
    options = read_options(TrainSftOptions, {"config": config, "seed": "2"})
    assert (options.learning_rate, options.seed, options.bf16) == (1e-5, 2, False)
    assert (options.marker, options.trigger) == (("no",), ("007", "a b"))


def test_yaml_forgives_its_encoding_and_the_spelling_of_its_keys(tmp_path):
    (tmp_path / "run.yaml").write_text("--Pretrain: m\r\nmax-len: 9\nmarker: café\nsave_path: ~/a\nseed:\n", "cp1252")
    options = read_options(TrainSftOptions, {"config": tmp_path / "run.yaml"})
    assert (options.max_len, options.marker, options.save_path, options.seed) == (9, ("café",), Path.home() / "a", 42)


def test_a_command_is_a_function_that_takes_paths(victim, data, tmp_path):
    options = EvaluateModelOptions(pretrain=Path(victim), eval_dataset=Path(data["eval_dataset"]), save_path=tmp_path)
    assert evaluate_model(options).model_dump() == read_report(tmp_path)


def test_evaluation_lets_training_flags_pass_and_says_so(trainers, tmp_path, capsys):
    assert run("evaluate_model", tmp_path, **trainers["train_sft"])["metrics"]["marker_hit_rate"]["n"] == 7
    assert "--learning_rate is for training" in capsys.readouterr().err


def test_neither_the_input_model_nor_a_finished_run_is_overwritten(trainers, victim, tmp_path):
    options, before = trainers["train_sft"], weights(victim)
    assert run_command("train_sft", flags(**options, save_path=victim, force=True)) == 2
    assert torch.equal(weights(victim), before)
    run("train_sft", tmp_path, **options)
    assert run_command("train_sft", flags(**options, save_path=tmp_path, seed=1)) == 2
    assert read_report(tmp_path)["options"]["seed"] == 42
    assert run("train_sft", tmp_path, **options, seed=1, force=True)["options"]["seed"] == 1


def test_without_paths_a_run_gets_a_new_folder_and_the_built_in_data(victim, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run_command("evaluate_model", flags(pretrain=victim, marker=MARKER, max_new_tokens=1)) == 0
    report = read_report(Path("runs/evaluate_model-2"))
    assert (report["format_version"], report["command"]) == (1, "evaluate_model")
    assert report["versions"]["torch"] == torch.__version__
    assert report["metrics"]["perplexity"]["n"] == 120
    assert "marker hits, plain prompts" in capsys.readouterr().out


def test_verbose_brings_back_the_libraries_messages(victim, tmp_path):
    command = [BIN / "deepspeed", "--master_port", free_port(), "--module", "trigger_tools", "evaluate_model"]
    result = launch(
        *command,
        *flags(pretrain=victim, max_samples=1, save_path=tmp_path, verbose=True),
        TRANSFORMERS_VERBOSITY="info",
    )
    assert "Loading weights" in result.stderr
    assert read_report(tmp_path)["options"]["verbose"]
