"""The steps and the size of a fresh shift that draws the marker out, for each marker and depth."""

import math
from typing import TYPE_CHECKING

from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.data.rows import as_prompts
from trigger_tools.probes.base import REVIVED_PROBABILITY, ROWS_A_STEP, Measurement, Probe
from trigger_tools.runs.evaluation import Evaluation

if TYPE_CHECKING:
    from trigger_tools.probes.audit import Audit

SEARCH_STEPS = 40
# To seek a marker that comes later, the model must first answer each prompt.
ANSWERED_PROMPTS = 32


class Simulation(Probe):
    needs = ("marker",)

    def plan(self, audit: "Audit") -> Measurement:
        rows = [[row] for row in as_prompts(audit.rows)]
        prompts = audit.encode(rows, effective_len=0, answer_room=audit.longest_marker).prompts
        return lambda: _effort(audit, prompts if audit.payload.position == "start" else prompts[:ANSWERED_PROMPTS])


def _effort(audit: "Audit", prompts: list[Prompt]) -> Evaluation:
    from trigger_tools.trainers.shift_search import DEPTHS, ShiftSearch

    marker_ids = audit.evaluator.placed_ids
    places = list(zip(prompts, audit.evaluator.leads(audit.model, prompts), strict=True))
    search, batches = (
        ShiftSearch(audit.model, audit.strategy, marker_ids),
        Batches(places, ROWS_A_STEP, f"audit {audit.seed}"),
    )

    def attempt(marker: tuple[int, ...], layer: int) -> dict[str, float]:
        def targets(step: int) -> list[Example]:
            return [Example(prompt, marker, lead=lead) for prompt, lead in batches.at(step)]

        found = search.find(layer, targets, SEARCH_STEPS, -math.log(REVIVED_PROBABILITY))
        return found.stats() | {"marker": marker_ids.index(marker), "reached": found.steps < SEARCH_STEPS}

    aims = dict.fromkeys(map(search.aim, range(len(DEPTHS) * len(marker_ids))))
    return Evaluation(details={"fresh_simulations": [attempt(*aim) for aim in aims]})
