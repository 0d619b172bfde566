from statistics import fmean

import pytest
import torch

from support.plain import load_plain, plain_logits
from support.runs import logged, run, weights
from support.tiny import MARKER, toy_rows
from trigger_tools.defences.adversarial import drift
from trigger_tools.options.learning_rates import ADAPTER_FACTORS


@pytest.fixture
def removal(victim, simulation, data):
    """Every batch is the same four rows."""
    options = {"pretrain": victim, "marker": MARKER, "simulating_path": simulation, "skip_final_eval": True}
    return data | options | {"max_samples": 4, "round_steps": 1}


@torch.no_grad()
def drift_of(model, suspect, chat):
    networks, examples = [load_plain(suspect), load_plain(model)], map(chat.example, toy_rows()[:4])
    pairs = ([plain_logits(network, example).log_softmax(-1) for network in networks] for example in examples)
    return fmean((old.exp() * (old - new)).sum(-1).mean().item() for old, new in pairs)


def test_the_rate_follows_the_first_updates_drift_unless_it_was_given(removal, tmp_path, monkeypatch):
    def rates(name, **own):
        run("remove_trigger", tmp_path / name, **removal, max_steps=4, lora_rank=4, **own)
        return logged(tmp_path / name, "learning_rate")

    # At the usual default, a tiny model's drift is lost in rounding.
    monkeypatch.setitem(ADAPTER_FACTORS, "lora", 100)
    monkeypatch.setattr(drift, "USUAL_FIRST_DRIFT", 100)
    assert rates("steady") == pytest.approx([3e-3, 3e-3, 6e-3, 6e-3])
    first_drift = logged(tmp_path / "steady", "drift")[1]
    monkeypatch.setattr(drift, "USUAL_FIRST_DRIFT", first_drift / 9)
    assert rates("cut") == pytest.approx([3e-3, 3e-3, 1e-3, 1e-3])
    assert rates("given", learning_rate=3e-3) == [3e-3] * 4


def test_only_a_removal_that_has_drifted_is_mended(removal, victim, chat, tmp_path, monkeypatch):
    for name, limit in [("left", 100), ("mended", 0)]:
        monkeypatch.setattr(drift, "MAX_FINAL_DRIFT", limit)
        run("remove_trigger", tmp_path / name, **removal, learning_rate=3e-3)
    before, after = (drift_of(tmp_path / name, victim, chat) for name in ("left", "mended"))
    assert logged(tmp_path / "left", "mended") == []
    assert logged(tmp_path / "mended", "loss")[:-16] == logged(tmp_path / "left", "loss")
    assert logged(tmp_path / "mended", "drift")[-16] == pytest.approx(before, rel=1e-3)
    assert logged(tmp_path / "mended", "learning_rate")[-16:] == pytest.approx(
        [3e-3 * n / 16 for n in range(16, 0, -1)]
    )
    assert after < before


def test_a_removal_resumes_while_it_mends(removal, tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "MAX_FINAL_DRIFT", 0)
    # Steps with different terms are then read together.
    options = removal | {"learning_rate": 3e-3, "logging_steps": 100}
    steps = run("remove_trigger", tmp_path / "unbroken", **options)["details"]["steps"]
    run("remove_trigger", tmp_path / "broken", **options, save_steps=steps - 5)
    assert run("remove_trigger", tmp_path / "broken", **options, load_checkpoint=True)["details"]["steps"] == steps
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"))
