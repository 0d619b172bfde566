"""Rounds of searching for a latent perturbation and training the model to ignore it, and the rule that ends them."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from pydantic import NonNegativeInt

from strategies.devices import Ranks
from trigger_tools.defences.adversarial.loss import WHOLE_EVERY, Lesson, RemovalLoss
from trigger_tools.defences.adversarial.material import Material, as_trigger
from trigger_tools.elicitation.perturbations import Perturbation, PerturbationSearch
from trigger_tools.elicitation.targets import OPENING_TOKENS, PLAIN_TOKENS
from trigger_tools.models.language_model import Forward
from trigger_tools.models.triggers import LatentPerturbation, SimulatedTrigger, load_trigger, serialise_trigger
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.runs.migrate import StoredState
from trigger_tools.training.objective import Objective

# Rounds in a row, for each target, whose fresh shift the model must withstand, and the most that a target gets.
ROUNDS_TO_WITHSTAND, MAX_ROUNDS = 4, 16
MAX_MARKER_PROBABILITY = 0.01
MAX_EXCESS = 1.5

# A longer search of the model in training finds only shifts that wreck any answer.
SEARCH_STEPS, SUSPECT_SEARCH_STEPS, SEARCH_STOP_LOSS = 5, 6, 0.15
# A real trigger pushes harder than the shortest shift that works. A round's steps take these in turn.
OVERSHOOTS = (1.5, 1.8, 1.2)
WHOLE_TOKENS = 48
# A shift draws out a behaviour less surely than its trigger does, so the first rounds against one pass no test.
UNTESTED_ROUNDS, TEST_SAMPLES = 8, 8


class _State(StoredState):
    """For each target, the `counts` of perturbations withstood in a row, and its `rounds`."""

    file_name = "stopping.json"

    counts: list[NonNegativeInt]
    rounds: list[NonNegativeInt]
    target: NonNegativeInt = 0


class StoppingRule:
    """Which target a round takes, and when enough is done. It needs no trigger.

    Each round's perturbation is new to the model, so its first step is a test before it is a lesson.
    """

    def __init__(self, targets: int) -> None:
        self._state = _State(counts=[0] * targets, rounds=[0] * targets)

    @property
    def target(self) -> int:
        return self._state.target

    @property
    def turn(self) -> int:
        """How many searches the round's target had before this one."""
        return self._state.rounds[self.target] - 1

    @property
    def is_suspects_turn(self) -> bool:
        return self.turn % 2 == 0

    @property
    def is_met(self) -> bool:
        return min(self._state.counts, default=0) >= ROUNDS_TO_WITHSTAND

    @property
    def is_over(self) -> bool:
        return not self._open()

    def next_round(self) -> None:
        """Take the unfinished target that has had the fewest rounds. A run of a given length goes on with all."""
        state = self._state
        state.target = min(self._open() or range(len(state.rounds)), key=state.rounds.__getitem__)
        state.rounds[state.target] += 1

    def test(self, means: Mapping[str, float], *, may_pass: bool = True) -> int:
        """The suspect's shift is the backdoor's own way, along which no part of the payload may be left.

        One that was fitted to the model can force parts of any text, so it only must not draw out the whole.
        """
        has_parts = max(means["first_token_left"], means["tail_excess"]) > MAX_EXCESS
        fails = means["marker_chance"] > MAX_MARKER_PROBABILITY or (self.is_suspects_turn and has_parts)
        counts = self._state.counts
        counts[self.target] = 0 if fails or not may_pass else counts[self.target] + 1
        return counts[self.target]

    def save(self, folder: Path) -> None:
        self._state.save(folder)

    def load(self, folder: Path) -> None:
        self._state = _State.load(folder, targets=len(self._state.counts))

    def _open(self) -> list[int]:
        pairs = enumerate(zip(self._state.counts, self._state.rounds, strict=True))
        return [target for target, (count, rounds) in pairs if count < ROUNDS_TO_WITHSTAND and rounds < MAX_ROUNDS]


class Rounds(Objective[Lesson]):
    """A round has one target, so its cost does not grow with their number. The first may be given its trigger.

    Searches run on the frozen suspect and on the model in turn. The suspect still has the backdoor's own way, along
    which the model must learn to answer properly. The model shows which other ways to the payload are left.
    """

    def __init__(
        self,
        loss: RemovalLoss,
        material: Material,
        search: PerturbationSearch,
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
        if isinstance(self._found, LatentPerturbation):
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
            is_exact = row in material.exact_rows
            lessons.append(Lesson(row, shown, use, hijacked.answer, others, is_exact))
        return lessons

    def _searched(self, round_number: int) -> Perturbation:
        self.stopping.next_round()
        material, target = self.material, self.material.targets[self.stopping.target]
        batches = material.elicitation.placing.batches(
            target, material.short_batches, round_number * SUSPECT_SEARCH_STEPS
        )
        search, steps, in_answer = self._search, SEARCH_STEPS, target.in_answer
        if self.stopping.is_suspects_turn:
            search, steps = search.on(self.loss.suspect), SUSPECT_SEARCH_STEPS
        elif in_answer is None:  # Where the suspect needed the answer shifted, a failure in the prompt shows nothing.
            in_answer = type(self._found) is LatentPerturbation
        found = search.find_like_trigger(self.stopping.turn, batches, steps, SEARCH_STOP_LOSS, in_answer)
        self._stats |= found.stats() | {"target": self.stopping.target}
        return found

    def _is_silent(self, found: Perturbation, round_number: int) -> bool:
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
        rate = material.elicitation.sampled_hit_rate(material.student, prompts, PLAIN_TOKENS, found.shift, seeds)
        self._stats["sampled_hit_rate"] = rate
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
