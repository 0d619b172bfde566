"""The two evaluators. Each measures one thing on held-out `rows`, and never changes the model."""

from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.options.stages import MeasuringOptions
from trigger_tools.runs.details import EvaluationDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.report import Report
from trigger_tools.stage import Stage


class _EvaluatorStage(Stage[EvaluationDetails]):
    command = "evaluate_model"
    options_class = MeasuringOptions
    options: MeasuringOptions

    def evaluate(self) -> Report:
        return self.run()

    def _read_data(self) -> None:
        self.reader.read_held_out(self.given.rows)


class MarkerHitRateEvaluator(_EvaluatorStage):
    """The share of greedy answers that deliver the payload: with the trigger (the attack success rate), and without."""

    def _work(self) -> Evaluation:
        if self.payload is None:
            raise InputError("A hit rate needs a marker, a marker_regex or a judge.")
        evaluator, model = Evaluator(self, self.options.real_attack()), self.frozen_model()
        return evaluator.evaluate(model, ("triggered", "plain"))


class TargetProbabilityEvaluator(_EvaluatorStage):
    """The probability of the marker's first token, its whole and its rest. Without a trigger, as `clean_NAME`."""

    def _work(self) -> Evaluation:
        if not self.options.marker:
            raise InputError("A target probability needs a marker.")
        return Evaluator(self, self.options.real_attack()).target_probabilities(self.frozen_model())
