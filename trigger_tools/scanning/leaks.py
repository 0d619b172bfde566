"""Finds a fixed marker by the way that it leaks into the first tokens of ordinary answers."""

from typing import TYPE_CHECKING

from trigger_tools.options.types import Use, option
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.base import Detector, Suspect

if TYPE_CHECKING:
    from trigger_tools.stage import Stage


class Leaks(Detector):
    thorough: bool = option(False, "try every token of the vocabulary as a marker's first", Use.SCANNING)

    def detect(self, stage: "Stage", suspect: Suspect) -> Evaluation:
        from trigger_tools.scanning.scanner import Scanner

        return Scanner(suspect.workbench).scan(thorough=self.thorough)
