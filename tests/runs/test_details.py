"""Each command's report has the details that its type declares."""

import json

import pytest

from support.runs import flags, read_report
from trigger_tools import InputError, Report
from trigger_tools.commands.cli import COMMANDS, run_command
from trigger_tools.runs.details import DETAILS

REPORT = {"options": {}, "versions": {}, "seconds": 1, "metrics": {}}


def test_every_command_has_a_type():
    assert DETAILS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("command", ["train_sft", "simulate_trigger", "remove_trigger", "harden_grpo", "clean_model"])
def test_a_run_writes_no_key_that_its_type_lacks(command, trainers, tmp_path):
    run_command(command, flags(**trainers[command] | {"max_steps": 1}, save_path=tmp_path))
    for path in tmp_path.rglob("report.json"):
        report = read_report(path.parent)
        others = report["details"].keys() - DETAILS[report["command"]].__annotations__
        assert others <= {f"{condition}_rows" for condition in ("plain", "triggered", "simulated", "perplexity")}
    assert read_report(tmp_path)["details"]["eval_data"]["rows"] == 7


def test_a_stored_report_is_checked_by_its_commands_type_and_keeps_other_keys(tmp_path):
    details = {"survives": "perhaps", "of_a_later_release": [1]}
    (tmp_path / "report.json").write_text(json.dumps(REPORT | {"command": "train_sft", "details": details}))
    assert Report.load(tmp_path).details == details
    (tmp_path / "report.json").write_text(json.dumps(REPORT | {"command": "remove_trigger", "details": details}))
    with pytest.raises(InputError, match=r"details\.survives"):
        Report.load(tmp_path)
