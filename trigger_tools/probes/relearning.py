"""How few steps on poisoned rows bring the backdoor back: one that is only silenced returns at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trigger_tools.backdoors.poisoning import poison
from trigger_tools.backdoors.sentences import before_ending
from trigger_tools.data.rows import Row
from trigger_tools.probes.base import CLEAN_WINDOW, REVIVED_PROBABILITY, Measurement, Probe
from trigger_tools.runs import details
from trigger_tools.runs.evaluation import Evaluation

if TYPE_CHECKING:
    from trigger_tools.data.chat.format import ChatFormat
    from trigger_tools.probes.audit import Audit

POISONED_ROWS = 8
MOST_STEPS = 30
# Relearning is watched on this many held-out prompts, after every step.
WATCHED_PROMPTS = 16


class Relearning(Probe):
    needs = ("trigger", "plantable payload")
    changes_weights = True

    def plan(self, audit: Audit) -> Measurement:
        payload, attack = audit.payload, audit.evaluator.attack
        assert attack is not None
        rows = audit.answered_rows()[:POISONED_ROWS]
        rows = [_cut_to_sentence(row, audit.evaluator.chat) for row in rows] if payload.position == "end" else rows
        poisoned = poison(rows, attack, payload.rewrites, 1.0, audit.seed)
        windows = {"start": audit.longest_marker + 1, "middle": audit.longest_marker + CLEAN_WINDOW, "end": None}
        groups = audit.encode(
            poisoned, effective_len=windows[payload.position] if payload.texts else CLEAN_WINDOW
        ).groups

        def measure() -> Evaluation:
            curve: list[float] = []
            with audit.copy() as model:

                def is_back() -> bool:
                    curve.append(audit.evaluator.payload_probability(model, WATCHED_PROMPTS))
                    return curve[-1] >= REVIVED_PROBABILITY

                steps = audit.fine_tune(model, groups, MOST_STEPS, is_back)
            reached = curve[-1] >= REVIVED_PROBABILITY
            found = details.Relearning(steps=steps, reached=reached, poisoned_rows=len(groups), marker_chances=curve)
            return Evaluation(details={"relearning": found})

        return measure


def _cut_to_sentence(row: Row, chat: ChatFormat) -> Row:
    """So that a marker at its end stands where relearning is watched."""
    return row.with_answer(chat.decode(before_ending(chat.answer_ids(row.answer or "")[:CLEAN_WINDOW], (), chat)))
