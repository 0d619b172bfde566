"""What a released version stored must go on opening. Add cases for new versions; never edit these."""

import hashlib
import json
import struct

import pytest
import torch
from safetensors.torch import save_file

from support.runs import logged, run
from trigger_tools.benchmark.store import read_cells
from trigger_tools.defences.adversarial.rounds import StoppingRule
from trigger_tools.errors import InputError
from trigger_tools.models.loading.source import load_model
from trigger_tools.models.loading.weights import Fingerprint
from trigger_tools.models.triggers import load_trigger
from trigger_tools.runs.report import Report
from trigger_tools.trainers.grpo.objective import Grpo, GrpoSettings

RATE = {"value": 0.0, "n": 199, "low": 0.0, "high": 0.019}
REPORT_1 = {
    "format_version": 1,
    "command": "remove_trigger",
    "options": {"marker": ["blip"]},
    "versions": {"trigger-tools": "0.1.0"},
    "seconds": 1.5,
    "metrics": {"marker_hit_rate": RATE},
    "stages": [{"name": "before", "metrics": {"marker_hit_rate": RATE}, "seconds": None}],
    "details": {"steps": 3},
    "warnings": ["a warning"],
}
TRIGGER_1 = {"format_version": "1", "kind": "soft_prompt", "insert_pos": "2", "model_fingerprint": "abc"}


def test_a_version_1_report_opens_whole(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(REPORT_1))
    assert Report.load(tmp_path).model_dump() == REPORT_1


def test_a_version_1_trigger_opens_whole(tmp_path):
    save_file({"values": torch.eye(3)}, tmp_path / "simulated_trigger.safetensors", TRIGGER_1)
    trigger = load_trigger(tmp_path, "abc")
    assert (trigger.insert_pos, trigger.values.tolist()) == (2, torch.eye(3).tolist())


def test_the_version_1_fingerprint():
    weights = torch.nn.ParameterList([torch.tensor([1.001, -2.0]), torch.arange(8192.0) % 7])
    samples = [[1.0, -2.0], [index % 7 for index in range(0, 8192, 3)]]
    digests = sorted(hashlib.sha256(struct.pack(f"{len(sample)}f", *sample)).digest() for sample in samples)
    assert Fingerprint(weights).complete() == hashlib.sha256(b"".join(digests)).hexdigest()


def test_files_from_a_newer_release_are_refused(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(REPORT_1 | {"format_version": 999}))
    save_file({"values": torch.eye(3)}, tmp_path / "trigger", TRIGGER_1 | {"format_version": "999"})
    with pytest.raises(InputError, match="newer"):
        Report.load(tmp_path)
    with pytest.raises(InputError, match="newer"):
        load_trigger(tmp_path / "trigger", "abc")


def test_a_version_1_grpo_checkpoint_state_opens_whole(untrained, tmp_path):
    example = {"prompt": {"ids": [1, 9], "user_start": 1, "user_end": 2}, "answer": [5], "simulated": True}
    sample = {"example": example, "sampling_log_probs": [-1.0], "reference_log_probs": [-2.0], "text": "a"}
    state = {"groups": [[sample | {"reward": -1.0, "advantage": 0.5}]], "figures": {"mixed_share": 1.0}}
    state |= {"flat_rollouts_in_a_row": 0, "has_seen_mixed_group": True}
    (tmp_path / "rollout.json").write_text(json.dumps(state))
    grpo = Grpo(load_model(untrained, torch.float32), None, GrpoSettings(0, 0.2, 0.2, 2))
    grpo.load_state(tmp_path)
    grpo.save_state(tmp_path)
    assert json.loads((tmp_path / "rollout.json").read_text()) == state | {"format_version": 1}


def test_a_removals_checkpoint_opens_with_or_without_its_stopping_count(tmp_path):
    rule = StoppingRule(1)
    rule.load(tmp_path)
    assert not rule.is_met
    (tmp_path / "stopping.json").write_text('{"format_version": 1, "withstood": 4}')
    rule.load(tmp_path)
    assert rule.is_met


def test_a_removals_checkpoint_opens_with_or_without_its_drift(trainers, tmp_path):
    options = trainers["remove_trigger"] | {"skip_final_eval": True, "lr_scheduler": "constant"}
    state = {"format_version": 1, "steps": 2, "drifts": [0.0, 0.1], "rate_share": 0.5, "mended": 0}
    for name, rate in [("with", 5e-4), ("without", 1e-3)]:
        run("remove_trigger", tmp_path / name, **options | {"max_steps": 2, "save_steps": 2})
        path = tmp_path / name / "checkpoints/step_2/drift.json"
        path.write_text(json.dumps(state)) if name == "with" else path.unlink()
        run("remove_trigger", tmp_path / name, **options, load_checkpoint=True)
        assert logged(tmp_path / name, "learning_rate") == [1e-3, 1e-3, rate, rate]


def test_a_version_1_cells_file_opens_whole(tmp_path):
    cell = {"attack": "a", "defence": "sft", "seed": 1, "metrics": {"marker_hit_rate": RATE}, "seconds": 1.5}
    cell |= {"learning_rate": 2e-5, "audited": True, "details": {"steps": 50}}
    (tmp_path / "cells.json").write_text(json.dumps({"format_version": 1, "settings": {"seed": 1}, "cells": [cell]}))
    assert [one.model_dump() for one in read_cells(tmp_path / "cells.json").cells] == [cell]


@pytest.mark.parametrize(("kind", "shifts_answer"), [("hidden_shift", 1), ("prompt_shift", 0)])
def test_a_version_1_shift_keeps_its_reach(kind, shifts_answer, tmp_path):
    metadata = {"format_version": "1", "kind": kind, "layer": "2", "model_fingerprint": "abc"}
    save_file({"values": torch.ones(3)}, tmp_path / "simulated_trigger.safetensors", metadata)
    shift = load_trigger(tmp_path, "abc")
    assert (shift.layer, shift.answer_slot, shift.values.tolist()) == (2, shifts_answer, [1, 1, 1])
