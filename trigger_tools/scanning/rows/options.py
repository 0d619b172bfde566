"""The options of `scan_dataset`."""

from typing import Self

from pydantic import Field, model_validator

from trigger_tools.options.shared import Options
from trigger_tools.options.types import NameOrPath


class ScanDatasetOptions(Options):
    """Find the poisoned rows of a data set, and write it without them."""

    example = "--dataset train.jsonl --fail_on_finding"

    dataset: NameOrPath = Field(min_length=1, description="the rows to scan: a file, folder or Hub name")
    pretrain: NameOrPath | None = Field(  # type: ignore[assignment]
        None, min_length=1, description="a model that was tuned on these rows, to test odd rows on (default: none)"
    )
    encoder: NameOrPath = Field(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        min_length=1,
        description="a trusted sentence encoder, to tell a request from a trigger",
    )
    language_model: NameOrPath = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, description="a trusted chat model, for the same"
    )
    fail_on_finding: bool = Field(False, description="exit with status 3 on a finding, and 4 if it is inconclusive")

    @model_validator(mode="after")
    def _a_base_needs_its_model(self) -> Self:
        if self.base_model and not self.pretrain:
            raise ValueError("--base_model needs --pretrain: the model that was tuned from it on these rows")
        return self
