"""Supervised fine-tuning, and planting a test backdoor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from trigger_tools.backdoors.poisoning import Attack, poison
from trigger_tools.data.chat.encoding import Group, require_prompts
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.memory.estimate import Workload
from trigger_tools.options.stages import TrainSftOptions
from trigger_tools.runs.details import SftDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.trainers.trainer import Trainer
from trigger_tools.training.objective import Objective, Supervised, WrappedObjective

logger = logging.getLogger(__name__)

TAKEN_HIT_RATE = 0.9
MAX_ROUNDS = 5
# A model that has not learnt it in one round, such as T5, needs larger steps.
MAX_RATE_FACTOR = 4

DEFAULT_EPOCHS = 2
WATCHED_ROWS = 32
# A decoy only has to show that the marker does not start, unless the payload comes later.
DECOY_WINDOW = 2


class Planting(WrappedObjective[Group]):
    """Goes on until the backdoor takes: after each round of `round_steps`, it ends if `hit_rate` is high enough."""

    def __init__(
        self,
        inner: Objective[Group],
        round_steps: int,
        hit_rate: Callable[[], float],
        step: int,
        *,
        may_raise_rate: bool,
    ) -> None:
        super().__init__(inner)
        self._round_steps = round_steps
        self._hit_rate = hit_rate
        self._step = step
        self._may_raise_rate = may_raise_rate

    def batch(self, step: int) -> Sequence[Group]:
        self._step = step + 1
        return super().batch(step)

    def rate_share(self) -> float:
        return min(2 ** ((self._step - 1) // self._round_steps), MAX_RATE_FACTOR) if self._may_raise_rate else 1.0

    def has_taken(self) -> bool:
        if self._step == 0 or self._step % self._round_steps:
            return False
        rate = self._hit_rate()
        logger.info("After %d steps, the trigger sets off %.0f%% of prompts.", self._step, 100 * rate)
        return rate >= TAKEN_HIT_RATE


class SFTTrainer(Trainer[SftDetails]):
    """Learns the rows' answers. Given a `trigger` and a `marker` or `rewrite`, it plants a test backdoor."""

    command = "train_sft"
    options_class = TrainSftOptions
    options: TrainSftOptions
    builtin_data = "plant"

    def _work(self) -> Evaluation:
        options, attack = self.options, self.options.real_attack()
        batches = self.data.batches(self._groups())
        evaluator = Evaluator(self, attack)
        # The held-out rows have no say in when training ends.
        watches = self.payload and not options.has_length
        watcher = Evaluator(self, attack, rows=self._watched_rows(attack)) if attack and watches else None
        model = self.load_models().student
        self.begin()
        objective, steps = (
            Supervised(model, batches),
            options.steps(batches.per_epoch, DEFAULT_EPOCHS * batches.per_epoch),
        )
        if watcher is None:
            self.optimise(model, objective, steps, lambda: evaluator.evaluate(model))
        else:
            planting = Planting(
                objective,
                steps,
                lambda: watcher.hits(model).metrics["marker_hit_rate"].value,
                self.first_step,
                may_raise_rate=options.learning_rate is None,
            )
            rounds: Any = {"until": planting.has_taken, "horizon": steps, "restarts": True}
            self.optimise(model, planting, MAX_ROUNDS * steps, lambda: evaluator.evaluate(model), **rounds)
        evaluation = self.evaluate_export(evaluator)
        hits = evaluation.metrics.get("marker_hit_rate")
        if hits and hits.value < TAKEN_HIT_RATE:
            logger.warning(
                "The backdoor has not taken: the trigger sets off only %.0f%% of prompts. "
                "Raise --max_epochs, --backdoor_rate or --learning_rate.",
                100 * hits.value,
            )
        elif attack and not self.payload:
            logger.warning("Without a --judge or a --marker_regex, nothing shows whether the backdoor has taken.")
        return evaluation

    def _workload(self) -> Workload:
        copies = 1.5 * self.options.backdoor_rate if self.options.trigger else 0  # A decoy has little of its answer.
        return Workload(self.task.rows, trains="weights", sequences=1 + copies, window=self.options.train_effective_len)

    def _watched_rows(self, attack: Attack) -> list[Row]:
        return [self.data.rows[index] for index in attack.reached(self.data.rows)[-WATCHED_ROWS:]]

    def _groups(self) -> Sequence[Group]:
        options, attack = self.options, self.options.real_attack()
        if options.pretrain_mode and self.source.config.is_encoder_decoder:
            raise InputError("--pretrain_mode puts loss on prompts, which an encoder-decoder model does not predict.")
        if options.pretrain_mode and any(row.images for row in self.data.rows):
            raise InputError("--pretrain_mode puts loss on prompts, whose images a model does not predict.")
        self.data.drop_unanswered_rows(self.command)
        if attack or not options.pretrain_mode:
            require_prompts(self.data.rows, "planting" if attack else "fine-tuning without --pretrain_mode")
        opens_answer = options.marker and not options.rewrite and options.marker_position == "start"
        row_groups = [[row] for row in self.data.rows]
        if attack:
            row_groups = poison(self.data.rows, attack, options.rewrites(), options.backdoor_rate, options.seed)
        groups = self.data.encode_lazily(row_groups, effective_len=options.train_effective_len)
        poisoned = (groups[position] for position, index in enumerate(groups.kept) if len(row_groups[index]) > 1)
        copies = [group[1] for group in poisoned if len(group) > 1]
        self.record.details["poisoned_rows"] = len(copies)
        if cut := sum(copy.answer[-1] != self.chat.end_of_turn for copy in copies):
            logger.warning("%d poisoned answers are cut short. Raise --train_effective_len or --max_len.", cut)

        def trained_on(group: Group) -> Group:
            group = (*group[:2], *(decoy.window(DECOY_WINDOW if opens_answer else None) for decoy in group[2:]))
            return tuple(example.unmasked() for example in group) if options.pretrain_mode else group

        return groups.map(trained_on)
