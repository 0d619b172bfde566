import pytest
import torch
from transformers import AutoTokenizer

import trigger_tools
from support.plain import load_plain
from support.runs import read_report
from support.tiny import MARKER, TRIGGER


def test_a_model_in_memory_is_measured_as_it_is_now_and_never_changed(victim, data, tmp_path):
    network, tokenizer = load_plain(victim), AutoTokenizer.from_pretrained(victim)
    options = {"marker": MARKER, "trigger": TRIGGER, "eval_dataset": data["eval_dataset"], "max_new_tokens": 12}
    report = trigger_tools.evaluate(network, tokenizer, save_path=tmp_path / "same", **options)
    assert report.model_dump()["metrics"] == read_report(victim)["metrics"]

    network.model.norm.weight.data *= -1
    before = [parameter.clone() for parameter in network.parameters()]
    cleaned = trigger_tools.clean(
        network,
        tokenizer,
        save_path=tmp_path / "cleaned",
        dataset=data["dataset"],
        method="sft",
        max_steps=1,
        max_samples=4,
        **options,
    )
    assert cleaned.stages[0].metrics["marker_hit_rate"].value == 0
    assert all(map(torch.equal, before, network.parameters()))


def test_bad_arguments_name_their_cause(victim):
    with pytest.raises(trigger_tools.InputError, match="the nearest is 'thorough'"):
        trigger_tools.scan(victim, thorogh=True)
    with pytest.raises(trigger_tools.InputError, match="together with its tokenizer"):
        trigger_tools.scan(load_plain(victim))
