"""Finds a backdoor of any payload by contrast with the base."""

from typing import TYPE_CHECKING

from trigger_tools.runs.details import ScanDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.base import Detector, Suspect

if TYPE_CHECKING:
    from trigger_tools.stage import Stage

CHECK = "the search for any other behaviour, by contrast with the base"


class Departures(Detector):
    def detect(self, stage: "Stage", suspect: Suspect) -> Evaluation:
        from trigger_tools.scanning.departure_search import search_departures

        bench = suspect.workbench
        if lack := bench.lack_of_base:  # A base that was given and does not fit leaves undone what the user asked for.
            checks = [f"{CHECK}: {lack}"]
            return Evaluation(details=ScanDetails(unexamined=checks) if suspect.base else ScanDetails(skipped=checks))
        return search_departures(bench)
