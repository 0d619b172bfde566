"""Latent adversarial training: rounds of simulating a trigger and training the model to ignore it."""

import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from trigger_tools.backdoors.sentences import first_sentence
from trigger_tools.data.examples import Batches, Example
from trigger_tools.defences.adversarial.drift import EXACT_RECOVERY_STEPS, DriftGuard
from trigger_tools.defences.adversarial.loss import RemovalLoss
from trigger_tools.defences.adversarial.material import Material, WordUses, spellings
from trigger_tools.defences.adversarial.rounds import MAX_ROUNDS, Rounds
from trigger_tools.defences.base import TrainingDefence
from trigger_tools.defences.distillation import plain_lessons
from trigger_tools.defences.trusted import trusted_rows
from trigger_tools.elicitation.payloads import NOTHING_DRAWN_OUT, Elicitation
from trigger_tools.elicitation.perturbations import PerturbationSearch, layer_at
from trigger_tools.elicitation.targets import OPENING_TOKENS, Target, pool, shortest
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.models import Models

logger = logging.getLogger(__name__)

# Layers up to this share of the depth lie before most perturbations, so training them would only make them drift.
FROZEN_DEPTH = 0.2
# Enough for the screen to see a phrase recur.
MIN_ROWS = 400
# The simulated soft prompt serves for one round only.
SIMULATION_STEPS = 12


class Adversarial(TrainingDefence):
    needs_answers = False
    uses_recovered_triggers = True
    simulation: Mapping[str, Any] | None = MappingProxyType({"max_steps": SIMULATION_STEPS})

    @staticmethod
    def workload(window: int, source: ModelSource) -> Workload:
        # A row is run plainly and under the trigger. The embeddings and the first layers are frozen.
        return Workload(trains="weights", has_teacher=True, layer_share=0.8, sequences=2.3, logit_copies=5)

    def plan(self) -> int:
        data, payload, options = self.data, self.payload, self.options
        assert payload is not None
        if not options.marker:  # Its first round then searches for a perturbation, as the others do.
            self.simulation = None
        self._recovered = spellings(data.chat, options.recovered_trigger)
        self._reserved = max([options.trigger_num, *map(len, self._recovered)])
        payload.target_ids(data.chat)  # Refuses a marker that the model cannot write.
        rows = data.encode_lazily([[row] for row in data.rows], reserved=self._reserved, answer_room=OPENING_TOKENS)
        most_targets = 2 * len(payload.texts) + payload.has_textless_part  # A text may have two places.
        most_steps = (1 + MAX_ROUNDS * most_targets) * options.round_steps + EXACT_RECOVERY_STEPS
        return options.steps(data.batches(rows).per_epoch, most_steps)

    def objective(self, models: Models, trigger: SimulatedTrigger | None) -> DriftGuard:
        options, strategy = self.options, models.strategy
        search = PerturbationSearch(models.student, strategy, self.data.plan.micro_batches)
        material = self._material(models)
        loss = RemovalLoss(models.student, models.teacher, options.train_effective_len, material.targets)
        self._rounds = Rounds(loss, material, search, strategy, trigger, options.round_steps)
        self._guard = DriftGuard(
            self._rounds, strategy, may_stop=not options.has_length, may_scale_rate=options.learning_rate is None
        )
        return self._guard

    def freeze_layers(self, student: LanguageModel) -> int:
        """The embeddings and the head as well, which spares the payload's words. None, if that would leave none."""
        count, tower = 1 + layer_at(student, FROZEN_DEPTH), student.vision_tower
        later = {id(one) for layer in (*student.layers[count:], *student.stacks[1:]) for one in layer.parameters()}
        if not any(weight.requires_grad and id(weight) in later for weight in student.network.parameters()):
            return 0
        later |= set(map(id, tower.weights("image_encoder", "bridge"))) if tower else set()
        for weight in student.network.parameters():
            weight.requires_grad &= id(weight) in later
        return count

    def is_done(self) -> bool:
        return self._guard.is_finished or not self._rounds.material.targets

    def conclude(self) -> None:
        self.details["stopping_rule_met"] = is_met = self._rounds.stopping.is_met
        if not self.options.has_length and self._rounds.material.targets and not is_met:
            logger.warning(
                "After %d searches, a fresh simulated trigger still draws out a part of the payload. "
                "Raise --round_steps or --learning_rate.",
                MAX_ROUNDS,
            )

    def _material(self, models: Models) -> Material:
        data, payload, suspect = self.data, self.payload, models.measures(models.teacher)
        assert payload is not None
        most, max_len = max(MIN_ROWS, self.steps * data.plan.rows), data.max_len - self._reserved
        trusted, self.details["screened"] = trusted_rows(data, suspect, most, reserved=self._reserved)
        lessons = plain_lessons(trusted, max_len)
        rows = [one.asked for one in lessons if len(one.asked.prompt.ids) + OPENING_TOKENS <= max_len]
        elicitation = Elicitation.on(payload, suspect, self._suited(rows), max_len)
        targets = elicitation.targets()
        self._describe(targets)
        rows = self._suited(rows) if any(target.later for target in targets) else rows
        keeps_words = self.options.keep_marker_words and payload.texts
        return Material(
            data.batches(rows),
            Batches(shortest(pool(rows)), data.plan.rows, f"search {data.seed}"),
            targets,
            elicitation,
            models.measures(models.student),
            WordUses(data.chat, payload.texts, data.max_len) if keeps_words else None,
            self._recovered,
            {one.asked for one in lessons if one.is_exact},
        )

    def _suited(self, rows: Sequence[Example]) -> list[Example]:
        """For a payload that comes later, perhaps where an answer could end: rows that reach a sentence's end."""
        return [row for row in pool(rows) if first_sentence(row, self.data.chat)] or pool(rows)

    def _describe(self, targets: list[Target]) -> None:
        details, decode = self.details, self.data.chat.decode
        details["markers_at_end"] = [decode(target.wordings[0]).strip() for target in targets if target.later]
        details["everyday_openings"] = [decode(target.wordings[0][:1]) for target in targets if target.is_everyday]
        details["targets"] = [decode(wording) for target in targets for wording in target.wordings]
        if not targets:
            logger.warning(NOTHING_DRAWN_OUT)
