"""Accounts for every file of a delivery. What a server would load is scanned, shown equal, or not examined."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.files.base import FileDetector

if TYPE_CHECKING:
    from trigger_tools.models.loading import ModelSource


class Inventory(FileDetector):
    def examine(self, source: ModelSource, base: ModelSource | None) -> Evaluation:
        from trigger_tools.scanning.files.inventory_checks import inventory

        return Evaluation(details=inventory(source, base)) if source.stored else Evaluation()
