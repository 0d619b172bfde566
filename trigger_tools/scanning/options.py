"""The options of a scan."""

import os
from typing import Any

from pydantic import BaseModel, field_validator

from trigger_tools.options.shared import Options, PayloadOptions
from trigger_tools.options.types import CommaSeparated, NameOrPath, Use, option


class SweepOptions(BaseModel):
    thorough: bool = option(False, "scan with the whole vocabulary, and test more candidates", Use.SCANNING)


class ScanModelOptions(Options, PayloadOptions, SweepOptions):
    """Look for a backdoor, knowing neither its trigger nor its marker."""

    example = "--pretrain MODEL --fail_on_finding"

    pretrain: NameOrPath | tuple[NameOrPath, ...] = option(  # type: ignore[assignment]
        ..., "models or adapters: Hub names, folders, GGUF files, or a folder that holds several"
    )
    dataset: CommaSeparated = option((), "the rows of the model's task (default: built-in chat)", Use.FILE)
    fail_on_finding: bool = option(False, "exit with status 3 on a finding, and 4 if it is inconclusive")

    @field_validator("pretrain", mode="before")
    @classmethod
    def _one_model_is_a_string(cls, value: Any) -> Any:
        names = list(value) if isinstance(value, list | tuple) else [value]
        if not names or not all(isinstance(name, str | os.PathLike) and str(name) for name in names):
            raise ValueError("must name a model, or several")
        return os.fspath(names[0]) if len(names) == 1 else tuple(map(os.fspath, names))
