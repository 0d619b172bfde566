"""Each upgrade, on files as releases wrote them. tests/released resumes whole runs."""

import json

import pytest

from trigger_tools.errors import InputError
from trigger_tools.runs.migrate import FORMATS, migrate, read_stored
from trigger_tools.runs.progress import Notes, progress_in

HASHES = dict.fromkeys(("pretrain", "dataset", "eval_dataset", "triggered_dataset"), "ab") | {"base_model": None}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_every_upgrade_and_refuses_later_or_foreign_files(name, tmp_path):
    current = FORMATS[name]
    assert {*range(1, current.version)} <= current.upgrades.keys()
    stored = {"format_version": current.version, "kept": 1}
    assert migrate(name, stored, tmp_path) == stored
    with pytest.raises(InputError, match="newer"):
        migrate(name, {"format_version": current.version + 1}, tmp_path)
    for foreign in ([], {"format_version": None}, {"format_version": -1}):
        with pytest.raises(ValueError, match="does not have the form"):
            migrate(name, foreign, tmp_path)


@pytest.mark.parametrize(
    ("settings", "inherited"),
    [
        ({"the command": "harden_grpo", "--learning_rate": 5e-6}, {"learning_rate": 5e-6}),
        ({"the command": "harden_grpo", "--learning_rate": 1e-3}, {}),
        ({"--method": "adversarial", "--keep_marker_words": False, "--seed": 1}, {"keep_marker_words": False}),
        ({"--method": "rebuild", "--train_effective_len": 24}, {"train_effective_len": 24}),
    ],
)
def test_a_version_1_checkpoint_keeps_its_former_defaults(settings, inherited, tmp_path):
    (tmp_path / "progress.json").write_text(
        json.dumps({"format_version": 1, "step": 1, "steps": 2, "settings": settings})
    )
    progress = progress_in(tmp_path)
    assert (progress.inherited, progress.notes) == (inherited, Notes(optimiser_in_pieces=False, frozen_layers=0))
    progress.save(tmp_path)
    assert progress_in(tmp_path) == progress


@pytest.mark.parametrize(
    ("stored", "counts"),
    [
        (None, [0, 0]),
        ({"format_version": 1, "withstood": 6}, [3, 3]),
        ({"format_version": 2, "withstood": 6, "counts": [4, 2], "rounds": [4, 3]}, [4, 2]),
        ({"format_version": 2, "withstood": 2, "counts": [2], "rounds": [3]}, [1, 1]),
    ],
)
def test_each_target_gets_a_stopping_count(stored, counts, tmp_path):
    if stored:
        (tmp_path / "stopping.json").write_text(json.dumps(stored))
    assert read_stored(tmp_path / "stopping.json", targets=2)["counts"] == counts


@pytest.mark.parametrize(
    ("version", "is_old", "method", "stale"),
    [(0, True, "adversarial", ["before"]), (1, False, None, ["before"]), (2, True, "adversarial", [])],
)
def test_an_unfinished_cleaning_goes_on_as_it_began(version, is_old, method, stale, tmp_path):
    if version:
        stored = HASHES | {"format_version": version, "begun_by_earlier_release": is_old}
        (tmp_path / "inputs.json").write_text(json.dumps(stored))
    expected = {"format_version": 3, "hashes": HASHES | {"tools": None}, "method": method, "stale_stages": stale}
    assert read_stored(tmp_path / "inputs.json", hashes={} if version else HASHES) == expected
