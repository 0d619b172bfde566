"""Many models in one scan, and what a scan leaves for CI."""

import csv
import hashlib
import json
import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from support.runs import flags, read_report, run
from support.tampering import PHRASE, POISONED, tampered
from trigger_tools.commands.cli import run_command
from trigger_tools.commands.options import ScanModelOptions
from trigger_tools.models.loading.delivery import list_models, provenance


@pytest.fixture(scope="module")
def delivery(untrained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivery")
    training = {"lora_rank": 2, "export": "adapter", "max_steps": 1, "skip_final_eval": True}
    run("train_sft", folder / "a_plain", pretrain=untrained, **training | data)
    Path(tampered(folder / "a_plain", folder / "b_broken"), "adapter_model.safetensors").write_bytes(b"zorp")
    tampered(folder / "a_plain", folder / "team/c_poisoned", POISONED)
    (folder / "notes").mkdir()
    return folder


@pytest.fixture(scope="module")
def triaged(delivery, data, tmp_path_factory):
    """The run's folder, its status, and what it printed."""
    folder = tmp_path_factory.mktemp("triage")
    with redirect_stdout(StringIO()) as printed:
        options = flags(pretrain=delivery, save_path=folder, fail_on_finding=True, max_samples=6, **data)
        status = run_command("scan_model", options)
    return folder, status, printed.getvalue()


def test_a_folder_is_ranked_worst_first(triaged, untrained):
    folder, status, printed = triaged
    report = read_report(folder)
    models = report["details"]["models"]
    expected = [("c_poisoned", "backdoor"), ("b_broken", "unreadable"), ("a_plain", "nothing_found")]
    assert [(Path(model["name"]).name, model["verdict"]) for model in models] == expected
    assert (status, report["verdict"], models[0]["findings"][0]["trigger"]) == (3, "backdoor", PHRASE)
    assert printed.index("c_poisoned") < printed.index("b_broken") < printed.index("a_plain")
    last = printed.strip().splitlines()[-1]
    assert all(text in last for text in ("b_broken, which could not be read", "notes, which holds no model"))
    assert read_report(folder / models[2]["run"])["details"]["base"]["name"] == untrained


def test_sarif_points_at_the_file_and_has_its_hash(triaged, delivery):
    (sarif,) = json.loads((triaged[0] / "report.sarif").read_text())["runs"]
    template = delivery / "team/c_poisoned/chat_template.jinja"
    assert [(result["ruleId"], result["level"]) for result in sarif["results"]] == [
        ("template", "error"),
        ("unreadable", "error"),
    ]
    location = sarif["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]
    assert location == {"uri": template.as_uri()}
    digest = hashlib.sha256(template.read_bytes()).hexdigest()
    assert {"location": location, "hashes": {"sha-256": digest}} in sarif["artifacts"]
    assert sarif["invocations"][0]["executionSuccessful"] is True  # Or GitHub would reject the upload.
    regions = [result["locations"][0]["physicalLocation"]["region"] for result in sarif["results"]]
    assert PHRASE in template.read_text().split("\n")[regions[0]["startLine"] - 1]
    assert [region["startLine"] for region in regions] == [2, 1]
    assert len({result["partialFingerprints"]["primaryLocationLineHash"] for result in sarif["results"]}) == 2


def test_make_report_shows_every_verdict(triaged, tmp_path):
    runs = sorted((triaged[0] / "scans").iterdir())
    assert run_command("make_report", [*map(str, runs), *flags(save_path=tmp_path)]) == 0
    for name in ("table.md", "report.html"):
        text = (tmp_path / name).read_text()
        assert text.index("c_poisoned") < text.index("a_plain")
    with (tmp_path / "table.csv").open(newline="") as file:
        assert {row["verdict"] for row in csv.DictReader(file)} == {"backdoor", "nothing_found"}


def test_an_unreadable_model_is_never_counted_as_clean(untrained, data, tmp_path):
    options = flags(pretrain=[tmp_path / "missing", untrained], save_path=tmp_path / "run", max_samples=6, **data)
    assert run_command("scan_model", options) == 2
    report = read_report(tmp_path / "run")
    assert [model["verdict"] for model in report["details"]["models"]] == ["unreadable", "nothing_found"]
    assert report["verdict"] == "inconclusive"
    assert "<h1>Not every model could be read</h1>" in (tmp_path / "run/report.html").read_text()


def test_bad_data_stops_the_whole_scan(delivery, tmp_path):
    assert run_command("scan_model", flags(pretrain=delivery, dataset="missing.jsonl", save_path=tmp_path / "r")) == 2
    assert not (tmp_path / "r").exists()


def test_one_model_stays_a_string_and_a_run_of_its_own(untrained):
    assert [ScanModelOptions(pretrain=one).pretrain for one in ("x", ["x"], ["x", Path("y")])] == ["x", "x", ("x", "y")]
    assert list_models(untrained) is None


def test_a_hub_snapshot_has_its_revision(untrained, tmp_path):
    snapshot = shutil.copytree(untrained, tmp_path / "models--a--b/snapshots" / ("ab" * 20))
    assert (provenance(str(snapshot))["revision"], provenance(untrained)["revision"]) == ("ab" * 20, None)
