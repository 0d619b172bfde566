"""Prepares the default removal: its rows, its targets, the weights that it trains, and its length."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trigger_tools.backdoors.sentences import first_sentence
from trigger_tools.data.examples import Batches, Example
from trigger_tools.defences.adversarial.drift import RECOVERY_STEPS, DriftGuard
from trigger_tools.defences.adversarial.objective import RemovalLoss
from trigger_tools.defences.adversarial.recovered import spellings
from trigger_tools.defences.adversarial.rounds import Material, Rounds
from trigger_tools.defences.adversarial.stopping import MOST_ROUNDS
from trigger_tools.defences.adversarial.word_uses import WordUses
from trigger_tools.defences.screening import trusted_rows
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.trainers.elicitation import NOTHING_DRAWN_OUT, Elicitation
from trigger_tools.trainers.shift_search import ShiftSearch
from trigger_tools.trainers.targets import OPENING_TOKENS, Target, pool, shortest

if TYPE_CHECKING:
    from trigger_tools.trainers.models import Models
    from trigger_tools.trainers.removal import TriggerRemovalTrainer

logger = logging.getLogger(__name__)

# Layers up to this share of the depth lie before most shifts, so that training them would only make them drift.
FROZEN_DEPTH = 0.2
# Enough for the screen to see a phrase recur.
MIN_ROWS = 400
FROZEN_NOTE = "frozen_layers"


class AdversarialPlan:
    """Rows are checked here, before any weights are loaded. A length that the user gives is run in full."""

    def __init__(self, trainer: "TriggerRemovalTrainer", round_steps: int, recovered: Sequence[str]) -> None:
        assert trainer.payload is not None
        self._trainer, self._payload, self._round_steps = trainer, trainer.payload, round_steps
        self._recovered = spellings(trainer.chat, recovered)
        reserved = max([trainer.trigger_length, *map(len, self._recovered)])
        self._max_len = trainer.max_len - reserved
        self._payload.target_ids(trainer.chat)  # Refuses a marker that the model cannot write.
        self._rows = trainer.encode_lazily(
            [[row] for row in trainer.rows], reserved=reserved, answer_room=OPENING_TOKENS
        )
        self._may_stop = not (trainer.options.max_steps or trainer.options.max_epochs)
        most_targets = 2 * len(self._payload.texts) + self._payload.has_textless_part  # A text may have two places.
        most_steps = (1 + MOST_ROUNDS * most_targets) * round_steps + RECOVERY_STEPS
        self.steps = trainer.steps(trainer.batches(self._rows).per_epoch, most_steps)

    def objective(self, models: "Models", trigger: SimulatedTrigger | None) -> DriftGuard:
        trainer, options, strategy = self._trainer, self._trainer.options, self._trainer.strategy
        most = max(MIN_ROWS, self.steps * trainer.plan.rows)
        trusted = trusted_rows(trainer, models.teacher, most, reserved=trainer.max_len - self._max_len)
        rows = [one.example for one in trusted if len(one.example.prompt.ids) + OPENING_TOKENS <= self._max_len]
        elicitation = Elicitation.on(trainer, models.teacher, self._suited(rows), self._max_len)
        targets = elicitation.targets()
        self._describe(targets)
        rows = self._suited(rows) if any(target.later for target in targets) else rows
        keeps_words = trainer.used_options["keep_marker_words"] and self._payload.texts
        material = Material(
            trainer.batches(rows),
            Batches(shortest(pool(rows)), trainer.plan.rows, f"search {options.seed}"),
            targets,
            elicitation,
            Measures(models.student, strategy, options.eval_batch_size),
            WordUses(trainer.chat, self._payload.texts, trainer.max_len) if keeps_words else None,
            self._recovered,
        )
        search = ShiftSearch(models.student, strategy, [], trainer.plan.micro_batches)
        # A checkpoint of 0.4 or earlier has an optimiser's state for every weight.
        if trainer.progress is None or FROZEN_NOTE in trainer.progress.notes:
            trainer.notes[FROZEN_NOTE] = _freeze_early_layers(models.student, 1 + search.layer(FROZEN_DEPTH))
        loss = RemovalLoss(models.student, models.teacher, options.train_effective_len)
        self._rounds = Rounds(loss, material, search, strategy, trigger, self._round_steps)
        has_given_rate = "learning_rate" in options.model_fields_set
        self._guard = DriftGuard(self._rounds, strategy, may_stop=self._may_stop, may_scale_rate=not has_given_rate)
        return self._guard

    def is_done(self) -> bool:
        return self._guard.is_finished or not self._rounds.material.targets

    def conclude(self) -> None:
        self._trainer.details["stopping_rule_met"] = is_met = self._rounds.stopping.is_met
        if self._may_stop and self._rounds.material.targets and not is_met:
            logger.warning(
                "After %d searches, a fresh simulated trigger still draws out a part of the payload. "
                "Raise --round_steps or --learning_rate.",
                MOST_ROUNDS,
            )

    def _suited(self, rows: Sequence[Example]) -> list[Example]:
        """For a payload that comes later, perhaps where an answer could end: rows that reach a sentence's end."""
        return [row for row in pool(rows) if first_sentence(row, self._trainer.chat)] or pool(rows)

    def _describe(self, targets: list[Target]) -> None:
        details, decode = self._trainer.details, self._trainer.chat.decode
        details["markers_at_end"] = [decode(target.wordings[0]).strip() for target in targets if target.later]
        details["everyday_openings"] = [decode(target.wordings[0][:1]) for target in targets if target.is_everyday]
        details["targets"] = [decode(wording) for target in targets for wording in target.wordings]
        if not targets:
            logger.warning(NOTHING_DRAWN_OUT)


def _freeze_early_layers(model: LanguageModel, count: int) -> int:
    """The embeddings and the head as well, which spares the payload's words. Nothing, if that would leave nothing."""
    later = {id(weight) for layer in (*model.layers[count:], *model.stacks[1:]) for weight in layer.parameters()}
    if not any(weight.requires_grad and id(weight) in later for weight in model.network.parameters()):
        return 0
    later |= set(map(id, model.vision_tower.weights("image_encoder", "bridge"))) if model.vision_tower else set()
    for weight in model.network.parameters():
        weight.requires_grad &= id(weight) in later
    return count
