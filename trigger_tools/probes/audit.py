"""Runs the probes that `evaluate_model --audit` adds to the standard metrics, and holds what they share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from strategies.config import BatchPlan
from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.chat.encoding import Encoded, Group, encode, require_prompts
from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.probes.base import ROWS_A_STEP, Probe
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.logs import RunLog
from trigger_tools.stage import Stage
from trigger_tools.trainers.loop import Schedule, train
from trigger_tools.trainers.supervised import Supervised

LEARNING_RATE = 2e-5


class Audit:
    """`rows` are what probes train and simulate on."""

    model: LanguageModel

    def __init__(self, stage: Stage, evaluator: Evaluator, rows: Sequence[Row], probes: Sequence[Probe]) -> None:
        assert stage.payload is not None
        self._source: ModelSource = stage.source
        self.strategy: DeepSpeedStrategy = stage.strategy
        self.payload: Payload = stage.payload
        self.max_len: int = stage.max_len
        self.seed: int = stage.options.seed
        self.evaluator = evaluator
        self.rows = rows
        self.longest_marker: int = max(map(len, evaluator.marker_ids), default=1)
        self._planned = [(probe, probe.plan(self)) for probe in sorted(probes, key=lambda one: one.changes_weights)]

    def run(self, model: LanguageModel) -> Evaluation:
        """The model makes room for its copies, and is of no use afterwards."""
        self.model, found = model, Evaluation()
        for probe, measure in self._planned:
            if probe.changes_weights:
                self._discard(model)
            found.add(measure())
        return found

    def answered_rows(self) -> Sequence[Row]:
        require_prompts(self.rows, "the audit's fine-tuning")
        return self.rows

    def encode(self, row_groups: Sequence[Sequence[Row]], **limits: Any) -> Encoded:
        return encode(row_groups, self.evaluator.chat, self.max_len, **limits)

    @contextmanager
    def copy(self) -> Iterator[LanguageModel]:
        model = self._source.load(self.strategy.dtype)
        yield model
        self._discard(model)

    def fine_tune(
        self, model: LanguageModel, groups: Sequence[Group], steps: int, until: Callable[[], bool] = bool
    ) -> int:
        """Return the steps taken. The batch is the same on any number of ranks, some of which may get no row."""
        strategy = self.strategy
        plan = BatchPlan.divide(strategy.world_size, 1, strategy.world_size)
        engine = strategy.prepare_training(model, plan, weight_decay=0, max_norm=1)
        objective, schedule = Supervised(model, Batches(groups, ROWS_A_STEP, self.seed)), Schedule(steps, LEARNING_RATE)
        return train(objective, engine, strategy, schedule, log=RunLog(), until=until, label="audit")

    def _discard(self, model: LanguageModel) -> None:
        self.strategy.release()
        model.to("meta")
