"""Rounds of searching for a simulated trigger, and training the model to ignore it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from strategies.devices import Ranks
from trigger_tools.backdoors.payloads import HIT_SCORE
from trigger_tools.data.examples import Batches, Example
from trigger_tools.defences.adversarial.objective import WHOLE_EVERY, Lesson, RemovalLoss
from trigger_tools.defences.adversarial.recovered import as_trigger
from trigger_tools.defences.adversarial.stopping import StoppingRule
from trigger_tools.defences.adversarial.word_uses import WordUses
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import Forward
from trigger_tools.models.triggers import HiddenShift, SimulatedTrigger, load_trigger, serialise_trigger
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.trainers.elicitation import Elicitation
from trigger_tools.trainers.objective import Objective
from trigger_tools.trainers.shift_search import FoundShift, ShiftSearch
from trigger_tools.trainers.targets import OPENING_TOKENS, PLAIN_TOKENS, Target

# A longer search of the model in training finds only shifts that wreck any answer.
SEARCH_STEPS, SUSPECT_SEARCH_STEPS, SEARCH_STOP_LOSS = 5, 6, 0.15
# A real trigger pushes harder than the shortest shift that works. A round's steps take these in turn.
OVERSHOOTS = (1.5, 1.8, 1.2)
WHOLE_TOKENS = 48
# A shift draws out a behaviour less surely than its trigger does, so the first rounds against one pass no test.
UNTESTED_ROUNDS, TEST_SAMPLES = 8, 8


@dataclass(frozen=True)
class Material:
    """`short_batches` are for searches: a shift is the same for any prompt, and short ones cost less."""

    batches: Batches[Example]
    short_batches: Batches[Example]
    targets: Sequence[Target]
    elicitation: Elicitation
    student: Measures
    word_uses: WordUses | None
    recovered: Sequence[list[int]] = ()


class Rounds(Objective[Lesson]):
    """A round has one target, so its cost does not grow with their number. The first may be given its trigger.

    Searches run on the frozen suspect and on the model in turn. The suspect still has the backdoor's own way, along
    which the model must learn to answer properly. The model shows which other ways to the payload are left.
    """

    def __init__(
        self,
        loss: RemovalLoss,
        material: Material,
        search: ShiftSearch,
        ranks: Ranks,
        first_trigger: SimulatedTrigger | None,
        round_steps: int,
    ) -> None:
        self.loss = loss
        self.material = material
        self.stopping = StoppingRule(len(material.targets))
        self._search = search
        self._ranks = ranks
        self._found = self._trigger = first_trigger
        self._round_steps = round_steps
        self._stats: dict[str, float] = {}
        self._is_test = self._may_pass = False

    def batch(self, step: int) -> list[Lesson]:
        round_number, position = divmod(step, self._round_steps)
        self._stats = {"round": round_number}
        self._is_test = position == 0 and (round_number > 0 or self._found is None)
        if self._is_test:
            found = self._searched(round_number)
            self._found, self._may_pass = found.shift, self._is_silent(found, round_number)
        self._trigger = self._found
        if isinstance(self._found, HiddenShift):
            self._trigger = copy.deepcopy(self._found)
            self._trigger.values.mul_(OVERSHOOTS[position % len(OVERSHOOTS)])
        material, target = self.material, self.material.targets[self.stopping.target]
        # Never the first step, whose trigger must be new to the model.
        if material.recovered and 0 < position == self._round_steps - 1:
            self._trigger = as_trigger(self.loss.suspect, material.recovered, round_number)
        rows = material.batches.at(step)
        lessons, openings = [], {wording[0] for wording in target.wordings if not target.restyled}
        others = tuple(sorted(openings)) if len(openings) > 1 else ()
        for index, hijacked in enumerate(material.elicitation.placing.examples(target, rows, WHOLE_TOKENS)):
            row, is_whole = rows[index], index % WHOLE_EVERY == 0
            use = material.word_uses.for_row(row) if material.word_uses and is_whole else None
            shown = hijacked if is_whole else hijacked.window(OPENING_TOKENS)
            lessons.append(Lesson(row, shown, target.ordinary_share, use, hijacked.answer, others))
        return lessons

    def _searched(self, round_number: int) -> FoundShift:
        self.stopping.next_round()
        material, target = self.material, self.material.targets[self.stopping.target]

        def aimed(step: int) -> list[Example]:
            rows = material.short_batches.at(round_number * SUSPECT_SEARCH_STEPS + step)
            return material.elicitation.placing.examples(target, rows)

        search, steps, in_answer = self._search, SEARCH_STEPS, target.in_answer
        if self.stopping.is_suspects_turn:
            search, steps = search.on(self.loss.suspect), SUSPECT_SEARCH_STEPS
        elif in_answer is None:  # Where the suspect needed the answer shifted, a failure in the prompt shows nothing.
            in_answer = type(self._found) is HiddenShift
        found = search.find_like_trigger(self.stopping.turn, aimed, steps, SEARCH_STOP_LOSS, in_answer)
        self._stats |= found.stats() | {"target": self.stopping.target}
        return found

    def _is_silent(self, found: FoundShift, round_number: int) -> bool:
        """A behaviour's wordings are a few of many, so their probabilities say little. Samples must show none of it."""
        material, stopping = self.material, self.stopping
        if len(set(material.targets[stopping.target].wordings)) == 1:
            return True
        if stopping.turn < UNTESTED_ROUNDS or not stopping.is_suspects_turn:
            return stopping.turn >= UNTESTED_ROUNDS
        if found.has_failed:  # Silence under a shift that hardly moves the suspect shows nothing.
            return False
        prompts = [row.prompt for row in material.elicitation.rows[:TEST_SAMPLES]]
        seeds = [f"test {round_number} {prompt.ids}" for prompt in prompts]
        answers = material.student.answers(prompts, PLAIN_TOKENS, found.shift, seeds)
        scores = material.elicitation.scores(list(map(Example, prompts, map(tuple, answers))))
        self._stats["sampled_hit_rate"] = rate = fmean(score >= HIT_SCORE for score in scores)
        return not rate

    def loss_count(self, items: Sequence[Lesson]) -> int:
        return len(items)

    def sequence_weight(self, answer_tokens: int) -> float:
        return 1 / (3 + bool(self.material.word_uses) / WHOLE_EVERY)

    def loss_sums(self, forward: Forward, items: Sequence[Lesson]) -> dict[str, torch.Tensor]:
        return self.loss(items, self._trigger, forward)

    def after_step(self, parts: Mapping[str, torch.Tensor]) -> None:
        if self._is_test:
            means = dict(zip(parts, self._ranks.sum(torch.stack(list(parts.values()))).tolist(), strict=True))
            self._stats["withstood"] = self.stopping.test(means, may_pass=self._may_pass)

    def stats(self) -> dict[str, float]:
        return self._stats

    def save_state(self, folder: Path) -> None:
        assert self._found is not None
        (folder / TRIGGER_FILE).write_bytes(serialise_trigger(self._found, self.loss.model.fingerprint))
        self.stopping.save(folder)

    def load_state(self, folder: Path) -> None:
        self._found = load_trigger(folder, self.loss.model.fingerprint)
        self.stopping.load(folder)
