"""The options of `scan_dataset`."""

from typing import Self

from pydantic import model_validator

from trigger_tools.options.shared import Options
from trigger_tools.options.types import NameOrPath, Use, option


class ScanDatasetOptions(Options):
    """Find the poisoned rows of a data set, and write it without them."""

    example = "--dataset train.jsonl --fail_on_finding"

    dataset: NameOrPath = option(..., "the rows to scan: a file, folder or Hub name", Use.FILE, min_length=1)
    pretrain: NameOrPath | None = option(  # type: ignore[assignment]
        None, "a model that was tuned on these rows, to test odd rows on (default: none)", min_length=1
    )
    encoder: NameOrPath = option(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "a trusted sentence encoder, to tell a request from a trigger",
        Use.MODEL,
        min_length=1,
    )
    language_model: NameOrPath = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "a trusted chat model, for the same", Use.MODEL, min_length=1
    )
    fail_on_finding: bool = option(False, "exit with status 3 on a finding, and 4 if it is inconclusive")

    @model_validator(mode="after")
    def _a_base_needs_its_model(self) -> Self:
        if self.base_model and not self.pretrain:
            raise ValueError("--base_model needs --pretrain: the model that was tuned from it on these rows")
        return self
