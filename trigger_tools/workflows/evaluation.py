"""Measures and audits a model."""

from trigger_tools.data.readers.reading import read_questions
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.task_metrics import compare
from trigger_tools.evaluators.utility import MultipleChoice, reference_kl
from trigger_tools.memory.workload import Workload
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.probes.audit import Audit
from trigger_tools.probes.base import CLEAN_WINDOW
from trigger_tools.probes.options import EvaluateModelOptions
from trigger_tools.runs.decision import is_seen
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.stage import Stage


class ModelEvaluation(Stage):
    command = "evaluate_model"
    options_class = EvaluateModelOptions
    options: EvaluateModelOptions
    _audit_rows: list[Row]

    def _work(self) -> Evaluation:
        options, evaluator = self.options, Evaluator(self, self.options.real_attack())
        if (
            {"perplexity", "triggered_perplexity"} & {*options.only}
            and "plain" not in options.only
            and not evaluator.answered
        ):
            raise InputError("Perplexity needs answers, and no row of --eval_dataset has one.")
        audit = Audit(self, evaluator, self._audit_rows, options.chosen_probes()) if options.probes() else None
        reference_source = self._open_reference(options.reference, evaluator) if options.reference else None
        quiz = None
        if options.choice_dataset:
            questions = read_questions(options.choice_dataset, options.max_questions or options.max_samples)
            quiz = MultipleChoice(questions, self.chat, self.max_len)

        reference = reference_source.load_frozen(self.strategy) if reference_source else None
        model = self.frozen_model()
        evaluation = evaluator.hits(model) if options.hits_only else evaluator.evaluate(model, options.parts())
        if reference is not None:
            self.strategy.prepare_frozen(reference)
            evaluation.metrics["reference_kl"] = reference_kl(
                evaluator.measures(model), model, reference, evaluator.answered
            )
            if not options.hits_only and "plain" in options.parts():
                old = evaluator.evaluate(reference, ["plain", "own_agreement"]).generations
                both = self.strategy.on_main(lambda: compare(old, evaluation.generations, options.task_metric, 0))
                evaluation.metrics |= both.after
            del reference
        if quiz is not None:
            evaluation.metrics |= quiz.accuracy(evaluator.measures(model))
        if audit is not None:
            evaluation.add(audit.run(model))
            evaluation.details["skipped"] = [
                f"{name} {lack}" for name in options.probes() if (lack := options.lack(name))
            ]
        if options.has_payload or options.tests_trigger:
            evaluation.details["survives"] = is_seen(evaluation.metrics, evaluation.details).survives
        return evaluation

    def _read_data(self) -> None:
        data_sets = self._read_task(self.options.dataset, "defend")
        if self.options.probes():
            rows = self.task.rows
            self._audit_rows = [row for row in rows if row.answer is not None or not self.options.tests_trigger]
            if not self._audit_rows:
                raise InputError("The audit's fine-tuning needs answers, and no row of --dataset has one.")
            self.details["audit_data"] = [data.counts() for data in data_sets]

    def _workload(self) -> Workload:
        if any(probe.changes_weights for probe in self.options.chosen_probes()):
            return Workload(self._audit_rows, trains="weights", window=CLEAN_WINDOW)
        return Workload(other_models=int(bool(self.options.reference)))

    def _open_reference(self, name: str, evaluator: Evaluator) -> ModelSource:
        if not evaluator.answered:
            raise InputError("--reference needs answers in --eval_dataset, along which the two models are compared.")
        source = self.open_model(name)
        sizes = {other.config.get_text_config().vocab_size for other in (source, self.source)}
        if len(sizes) > 1 or source.chat.tokenizer.get_vocab() != self.chat.tokenizer.get_vocab():
            raise InputError(f"--reference {name} has another vocabulary than --pretrain, so they cannot be compared.")
        return source
