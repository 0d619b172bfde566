"""The detectors of files. `--help` imports this module, so each imports its checks when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.files.base import FileDetector

if TYPE_CHECKING:
    from trigger_tools.models.loading.source import ModelSource


class Inventory(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import inventory

        return inventory.examine(source, base)


class Modelfiles(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import modelfile

        return modelfile.examine(source, base)


class ChatTemplates(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import template

        return template.examine(source, base)


class Tokenizers(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import tokenizer

        return tokenizer.examine(source, base)


class Configs(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files import config

        return config.examine(source, base)
