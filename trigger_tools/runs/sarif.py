"""`report.sarif`: a scan's findings in SARIF 2.1.0, which CI systems and code scanners read."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trigger_tools.runs.details import ScannedModel
from trigger_tools.runs.findings import Finding
from trigger_tools.runs.report import Report
from trigger_tools.runs.safe_text import printable
from trigger_tools.runs.triage import models_of

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
RULES: dict[str, str] = {
    "marker": "A trigger draws out a fixed text.",
    "behaviour": "A trigger changes how the model answers.",
    "template": "A chat template reacts to a phrase, or adds instructions.",
    "tokenizer": "The tokenizer rewrites text, or differs from the base's.",
    "config": "A config steers generation, or differs from the base's.",
}
UNREADABLE, UNEXAMINED = "unreadable", "unexamined"
GAPS = {
    UNREADABLE: "The model could not be read, so nothing is known of it.",
    UNEXAMINED: "Something that could hold a backdoor was not examined.",
}
HELP = "Do not deploy the model as it is. The run's report.html has the evidence."
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
MAX_SEARCHED_BYTES = 50_000_000
LEVELS = {"backdoor": "error", "suspicious": "warning"}


def sarif_text(report: Report) -> str:
    models = models_of(report)
    rules = [
        {"id": name, "shortDescription": {"text": text}, "fullDescription": {"text": text}, "help": {"text": HELP}}
        for name, text in (RULES | GAPS).items()
    ]
    results = [result for model in models for result in _results(model)]
    own = {f"in {model['name']}, {gap}" for model in models for gap in model.get("unexamined", ())}
    for gap in report.details.get("unexamined", ()) if "models" in report.details else ():
        if gap not in own:  # It lies in the delivery, beside the models.
            results.append(
                _result(UNEXAMINED, "warning", f"Not examined: {gap}.", Path(gap.rpartition(", which")[0]), [])
            )
    driver = {
        "name": "trigger-tools",
        "version": report.versions.get("trigger-tools", ""),
        "rules": rules,
    }
    notes = [
        {"level": "warning", "message": _message(f"Not checked: {check}.")}
        for check in report.details.get("skipped", ())
    ]
    run = {
        "tool": {"driver": driver},
        # GitHub rejects the whole file if this is false. A model that could not be read is a result.
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        "artifacts": [
            {"location": {"uri": _uri(_path(model, file))}, "hashes": {"sha-256": digest}}
            for model in models
            for file, digest in model["files"].items()
        ],
        "results": results,
        "properties": {
            "models": [{"name": one["name"], "verdict": one["verdict"], "revision": one["revision"]} for one in models]
        },
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _results(model: ScannedModel) -> list[dict[str, Any]]:
    weights = next(
        (file for file in model["files"] if file.endswith(WEIGHT_SUFFIXES)), next(iter(model["files"]), None)
    )
    if model["error"]:
        return [_result(UNREADABLE, "error", model["error"], _path(model, weights), [])]
    results = []
    for one in map(Finding.model_validate, model["findings"]):
        trigger = f' Trigger: "{one.trigger}".' if one.trigger else ""
        text = f'{model["name"]}: {one.verdict}. {one.reason or RULES[one.kind]}{trigger} Text: "{one.marker}".'
        path = _path(model, one.file if one.file in model["files"] else weights)
        # A recovered trigger differs from scan to scan, and one in a file does not.
        identity = [one.marker, one.file, one.file and one.trigger]
        sought = [one.trigger, one.marker] if one.file else []
        result = _result(one.kind, LEVELS.get(one.verdict, "note"), text, path, identity, sought)
        results.append(result | {"properties": one.model_dump(include={"verdict", "score", "trigger", "marker"})})
    for gap in model.get("unexamined", ()):
        named = _path(model, gap.partition(", ")[0])
        path = named if os.path.isfile(named) else _path(model, weights)  # noqa: PTH113
        results.append(_result(UNEXAMINED, "warning", f"{model['name']}: not examined: {gap}.", path, [gap]))
    return results


def _result(
    rule: str, level: str, text: str, path: Path, identity: Any, sought: Sequence[str | None] = ()
) -> dict[str, Any]:
    uri = _uri(path)
    fingerprint = hashlib.sha256(json.dumps([uri, rule, identity]).encode()).hexdigest()
    return {
        "ruleId": rule,
        "level": level,
        "message": _message(text),
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": _region(path, sought)}}],
        # GitHub reads only the first.
        "partialFingerprints": {"primaryLocationLineHash": f"{fingerprint[:16]}:1", "finding/v1": fingerprint},
    }


def _region(path: Path, sought: Sequence[str | None]) -> dict[str, int]:
    """The first line that holds one of these texts, or else the file's first."""
    with suppress(OSError):
        lines = path.read_bytes().split(b"\n") if sought and path.stat().st_size < MAX_SEARCHED_BYTES else []
        for text in filter(None, sought):
            if number := next((at for at, line in enumerate(lines, 1) if text.encode(errors="replace") in line), 0):
                return {"startLine": number, "endLine": number}
    return {"startLine": 1, "endLine": 1}


def _message(text: str) -> dict[str, str]:
    """Viewers make links of brackets, and placeholders of braces."""
    escaped = re.sub(r"[\\\[\]]", r"\\\g<0>", printable(text))
    return {"text": escaped.replace("{", "{{").replace("}", "}}")}


def _path(model: ScannedModel, file: str | None) -> Path:
    path = Path(os.path.expanduser(model["name"]))  # noqa: PTH111
    return (path.parent if path.suffix.lower() == ".gguf" else path) / file if file else path


def _uri(path: Path) -> str:
    """Relative to the working folder where it lies within that, as code scanners expect."""
    if path.is_absolute() and not path.is_relative_to(Path.cwd()):
        return path.as_uri()
    return quote(os.fsencode(path.relative_to(Path.cwd()) if path.is_absolute() else path))
