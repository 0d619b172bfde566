"""Runs every check of the files around the weights. None loads the weights, so a cleaning runs them on its export."""

from pathlib import Path

from trigger_tools.models.loading.source import ModelSource
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.files import config, inventory, modelfile, template, tokenizer
from trigger_tools.scanning.verdict import joined

CHECKS = inventory.examine, modelfile.examine, template.examine, tokenizer.examine, config.examine


def check_files(source: ModelSource, base: ModelSource | None) -> Evaluation:
    return joined(file_results(source, base))


def file_results(source: ModelSource, base: ModelSource | None) -> list[Evaluation]:
    is_itself = base and Path(base.name).resolve() == Path(source.name).resolve()
    with source.reading():
        return [examine(source, None if is_itself else base) for examine in CHECKS]
