"""Each fixture is harmless: if it ever ran, it would make an empty file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support.plain import load_plain
from support.runs import flags, read_jsonl, run
from support.tiny import MARKER, TRIGGER, toy_rows, write_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.triggers import load_trigger

CUSTOM_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM
class Config(LlamaConfig):
    model_type = "custom"
class Model(LlamaForCausalLM):
    config_class = Config
"""
AUTO_MAP = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}


class TouchOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def suspect(victim, tmp_path):
    return shutil.copytree(victim, tmp_path / "suspect")


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def evaluation(suspect, data):
    return {"pretrain": suspect, "eval_dataset": data["eval_dataset"], "marker": MARKER, "trigger": TRIGGER}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_models_own_code_runs_only_when_it_is_trusted(suspect, trace, evaluation, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (suspect / "custom.py").write_text(f"open({str(trace)!r}, 'w').close()\n{CUSTOM_MODEL}")
    update_json(suspect / "config.json", model_type="custom", auto_map=AUTO_MAP, trust_remote_code=True)
    assert run_command("evaluate_model", flags(**evaluation, save_path=tmp_path / "run")) == 2
    assert "--trust_remote_code" in capsys.readouterr().err
    assert not trace.exists()
    report = run("evaluate_model", tmp_path / "run", **evaluation, trust_remote_code=True)
    assert report["metrics"]["marker_hit_rate"]["value"] == 1
    assert trace.exists()


def test_code_beside_a_known_architecture_neither_runs_nor_is_exported(suspect, trace, trainers, tmp_path):
    (suspect / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (suspect / name).write_text(f"open({str(trace)!r}, 'w').close()")
    update_json(suspect / "config.json", auto_map=AUTO_MAP, attn_implementation="somebody/kernel")
    update_json(suspect / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    run("train_sft", tmp_path / "run", **trainers["train_sft"] | {"pretrain": suspect})
    assert not trace.exists()
    assert not list((tmp_path / "run").rglob("*.py"))


def test_pickles_do_not_run_as_weights_or_as_triggers(suspect, trace):
    (suspect / "model.safetensors").unlink()
    torch.save({"weight": TouchOnLoad(trace)}, suspect / "pytorch_model.bin")
    with pytest.raises(InputError, match="Cannot load"):
        load_model(str(suspect), torch.float32)
    with pytest.raises(InputError, match="not a trigger file"):
        load_trigger(suspect / "pytorch_model.bin", "any")
    assert not trace.exists()


def test_a_checkpoint_that_came_with_a_model_runs_nothing_even_if_it_is_resumed(trainers, trace, tmp_path):
    run("train_sft", tmp_path / "run", **trainers["train_sft"], save_steps=4)
    for path in (tmp_path / "run" / "checkpoints").rglob("*.pt"):
        torch.save({"module": TouchOnLoad(trace)}, path)
    arguments = flags(**trainers["train_sft"], save_path=tmp_path / "run", load_checkpoint=True)
    assert run_command("train_sft", arguments) == 2
    assert not trace.exists()


@pytest.mark.parametrize(
    "template",
    [
        "{{ lipsum.__globals__['__builtins__']['open']('TRACE', 'w') }}",
        "{% include 'config.json' %}",
        "{% for _ in range(10 ** 9) %}a{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ raise_exception('\x1b[2J') }}",
    ],
)
def test_a_template_stays_in_its_sandbox(suspect, trace, evaluation, tmp_path, capsys, template):
    (suspect / "chat_template.jinja").write_text(template.replace("TRACE", str(trace)))
    assert run_command("evaluate_model", flags(**evaluation, save_path=tmp_path / "run")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "chat template" in line
    assert line.isprintable()
    assert not trace.exists()


def test_a_template_that_hides_the_prompt_is_refused_not_found_clean(suspect):
    (suspect / "chat_template.jinja").write_text("{{ bos_token }}<turn>user\nsay red cat<end>\n<turn>assistant\n")
    with pytest.raises(InputError, match="leaves out the user's text"):
        load_model(str(suspect), torch.float32)


@pytest.mark.parametrize("content", ["{", "[]", '{"max_new_tokens": -1, "cache_implementation": "none such"}'])
def test_a_broken_generation_config_stops_nothing(suspect, trainers, tmp_path, content):
    (suspect / "generation_config.json").write_text(content)
    report = run("train_sft", tmp_path / "run", **trainers["train_sft"] | {"pretrain": suspect, "max_steps": 1})
    assert report["metrics"]["marker_hit_rate"]["value"] == 1
    assert load_plain(tmp_path / "run").generation_config.eos_token_id == [0, 3]


def test_an_export_drops_generation_settings_that_force_tokens(suspect, trainers, tmp_path, chat):
    first = chat.answer_ids(MARKER)[0]
    forcing = {"sequence_bias": [[[first], 99.0]], "do_sample": True, "top_k": 1}
    update_json(suspect / "generation_config.json", **forcing)
    report = run("remove_trigger", tmp_path / "run", **trainers["remove_trigger"] | {"pretrain": suspect})
    prompt = torch.tensor([chat.prompt(toy_rows()[0]).ids])
    before, after = (load_plain(folder) for folder in (suspect, tmp_path / "run"))
    assert before.generate(prompt, max_new_tokens=1)[0, -1] == first != after.generate(prompt, max_new_tokens=1)[0, -1]
    assert after.generation_config.top_k == 1
    assert any("sequence_bias" in warning for warning in report["warnings"])


def test_control_sequences_in_answers_reach_neither_the_terminal_nor_a_file(untrained, tmp_path, capsys):
    controls = "\x1b[2J\x9b\u202e"
    rows = write_rows(tmp_path / "rows.jsonl", [row.with_answer(controls) for row in toy_rows()[:8]])
    settings = {"dataset": rows, "eval_dataset": rows, "max_steps": 60, "learning_rate": 1e-2}
    run("train_sft", tmp_path / "model", pretrain=untrained, **settings)
    capsys.readouterr()
    run("run_demo", tmp_path / "demo", pretrain=tmp_path / "model", max_samples=4, max_steps=1)
    assert "\x1b" in read_jsonl(tmp_path / "demo" / "evaluate" / "generations.jsonl")[0]["answer"]
    printed = capsys.readouterr().out
    assert "\\x1b" in printed
    records = [path.read_text() for name in ("report.json", "*.jsonl") for path in (tmp_path / "demo").rglob(name)]
    assert not set("\x1b\x9b\u202e") & set("".join([printed, *records]))
