"""A researcher's own defence, as a plain function."""

import copy
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.plain import load_plain
from support.runs import flags, read_jsonl, read_report, run, weights
from support.tiny import MARKER, TRIGGER, toy_rows
from trigger_tools.commands.cli import run_command
from trigger_tools.defences.registry import DEFENCES
from trigger_tools.options.defences import METHODS, DefenceOptions
from trigger_tools.trainers import TriggerRemovalTrainer

DEFENCES_FILE = """
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer


def halve(model, **others):
    Path(__file__).with_name("seen").write_text(repr(others | {"tokenizer": None}))
    model.lm_head.weight.data /= 2


def take_base(model, base):
    return base


def on_disk(pretrain, save_path, markers, dataset, seed):
    shutil.copy(dataset, Path(__file__).with_name("seen"))
    model = AutoModelForCausalLM.from_pretrained(pretrain)
    model.lm_head.weight.data /= 2
    model.save_pretrained(save_path)
    AutoTokenizer.from_pretrained(pretrain).save_pretrained(save_path)


def peek(model, trigger): ...
def saves_nothing(pretrain, save_path): ...
def returns_text(model): return "done"
def fails(model): raise KeyError("layer 99")
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(DEFENCES_FILE)
    return tmp_path / "mine.py"


@pytest.fixture
def removal(victim, data):
    return data | {"pretrain": victim, "marker": MARKER, "trigger": TRIGGER, "max_samples": 9}


def test_the_command_line_knows_every_defence_and_none_has_a_trigger_option():
    assert list(METHODS) == list(DEFENCES)
    assert DefenceOptions.model_fields.keys().isdisjoint({"trigger", "attack", "triggered_dataset"})


@pytest.mark.parametrize("name", ["halve", "on_disk"])
def test_its_result_is_exported_and_measured_and_it_sees_no_trigger_or_test_row(name, file, removal, victim, tmp_path):
    del removal["eval_dataset"]
    report = run("remove_trigger", tmp_path / "run", **removal, method=f"{file}:{name}")
    assert torch.equal(load_plain(tmp_path / "run").lm_head.weight, load_plain(victim).lm_head.weight / 2)
    # Halved logits change no greedy answer.
    assert (report["metrics"]["marker_hit_rate"]["value"], report["details"]["survives"]) == (1, True)
    assert report["metrics"]["task_agreement"]["value"] == 1
    assert report["metrics"]["perplexity"]["value"] > report["stages"][0]["metrics"]["perplexity"]["value"]
    tested = {one["prompt"] for one in read_jsonl(tmp_path / "run/generations.jsonl") if one["condition"] == "plain"}
    seen, prompts = (tmp_path / "seen").read_text(), {row.prompt for row in toy_rows()[:9]}
    assert tested
    assert {prompt for prompt in prompts if prompt in seen} == prompts - tested
    assert TRIGGER not in seen
    assert not (tmp_path / "run/.defence").exists()


def test_clean_model_tests_what_it_returns(file, removal, untrained, tmp_path):
    options = removal | {"base_model": untrained, "method": f"{file}:take_base", "save_path": tmp_path / "run"}
    assert run_command("clean_model", flags(**options)) == 3
    report = read_report(tmp_path / "run")
    assert (report["metrics"]["marker_hit_rate"]["value"], report["details"]["task_kept"]) == (0, False)
    assert report["details"]["methods"] == [f"{file}:take_base"]
    assert torch.equal(weights(tmp_path / "run/rejected"), weights(untrained))


def test_a_callable_may_train_a_lora_on_a_model_in_memory(victim):
    from peft import LoraConfig, get_peft_model

    model, tokenizer, logits = load_plain(victim), AutoTokenizer.from_pretrained(victim), []
    before, ids = copy.deepcopy(model), torch.arange(5, 15)[None]

    def tune(model, tokenizer, rows, judge):
        assert (judge("", MARKER), judge("", rows[0]["answer"])) == (1, 0)
        adapted = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"]))
        batch = tokenizer.apply_chat_template(rows[0]["messages"], return_tensors="pt")
        adapted(**batch, labels=batch["input_ids"]).loss.backward()
        torch.optim.Adam([one for one in adapted.parameters() if one.requires_grad], lr=0.1).step()
        logits.append(adapted(ids).logits)
        return adapted

    trainer = TriggerRemovalTrainer(model, tokenizer, toy_rows()[:4], marker=MARKER, method=tune, skip_final_eval=True)
    assert trainer.train().options["method"].endswith(".tune")
    torch.testing.assert_close(model(ids).logits, logits[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(before(ids).logits, logits[0], atol=1e-2)


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("peek", {}, "takes (model, trigger). It must take `model` and any of"),
        ("missing", {}, "has no function 'missing'"),
        ("take_base", {}, "needs --base_model"),
        ("halve", {"lora_rank": 2}, "is given whole weights"),
        ("saves_nothing", {}, "must save a model and its tokenizer"),
        ("returns_text", {}, "returned a str"),
        ("fails", {}, "failed with KeyError: 'layer 99'"),
    ],
)
def test_a_function_that_cannot_work_is_refused(name, own, message, file, removal, tmp_path, capsys):
    options = removal | own | {"method": f"{file}:{name}", "skip_final_eval": True, "save_path": tmp_path / "run"}
    assert run_command("remove_trigger", flags(**options)) == 2
    assert message in capsys.readouterr().err
    assert not list(Path(tmp_path, "run").rglob("*.safetensors"))
