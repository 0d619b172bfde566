"""Measures a model, what a defence may have cost it, and with the audit whether a backdoor could come back."""

from collections.abc import Sequence

import numpy as np

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.data.readers.reading import Question, read_questions
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.evaluator import Evaluator
from trigger_tools.evaluators.measures import Measures
from trigger_tools.evaluators.task_kept import compare
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.language_model import LanguageModel, token_kl
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.options.stages import EvaluateModelOptions
from trigger_tools.runs.decision import is_seen
from trigger_tools.runs.details import EvaluationDetails
from trigger_tools.runs.estimates import Estimate, Metrics
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.stage import Stage
from trigger_tools.workflows.audit import CLEAN_WINDOW, Audit

# Two models' logits are held for each of these tokens.
KL_TOKENS = 64


class ModelEvaluation(Stage[EvaluationDetails]):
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
        audit = None
        if options.probes():
            assert self.payload is not None
            rows = self._audit_rows
            audit = Audit(options, self.source, self.strategy, evaluator, self.payload, rows, self.max_len).plan()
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
            evaluation.metrics["reference_kl"] = reference_kl(evaluator.measures(model), reference, evaluator.answered)
            if not options.hits_only and "plain" in options.parts():
                old = evaluator.evaluate(reference, ["plain", "own_agreement"]).generations
                both = self.strategy.on_main(lambda: compare(old, evaluation.generations, options.task_metric, 0))
                evaluation.metrics |= both.after
            del reference
        if quiz is not None:
            evaluation.metrics |= quiz.accuracy(evaluator.measures(model))
        if audit is not None:
            evaluation.add(audit(model))
            self.record.details["skipped"] = [
                f"{name} {lack}" for name in options.probes() if (lack := options.lack(name))
            ]
        if options.has_payload or options.tests_trigger:
            self.record.details["survives"] = is_seen(evaluation.metrics, evaluation.details).survives
        return evaluation

    def _read_data(self) -> None:
        data_sets = self.reader.read_task(self.options.dataset, "defend")
        if self.options.probes():
            rows = self.task.rows
            self._audit_rows = [row for row in rows if row.answer is not None or not self.options.tests_trigger]
            if not self._audit_rows:
                raise InputError("The audit's fine-tuning needs answers, and no row of --dataset has one.")
            self.record.details["audit_data"] = [data.counts() for data in data_sets]

    def _workload(self) -> Workload:
        if self.options.audit_changes_weights:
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


def reference_kl(measures: Measures, reference: LanguageModel, examples: Sequence[Example]) -> Estimate:
    """KL(reference || model) for each token, along the prefix of the right answers to plain prompts."""
    model, windows = measures.model, [example.window(KL_TOKENS) for example in examples]

    def row_sums(batch: list[Example]) -> list[float]:
        kl = token_kl(model.answer_logits(batch), reference.answer_logits(batch).log_softmax(-1))
        return [part.sum().item() for part in kl.split([len(row.answer) for row in batch])] if batch else []

    sums = measures.map(row_sums, windows, measures.answer_batch_size, "KL")
    return intervals.per_token(sums, [len(example.answer) for example in windows])


class MultipleChoice:
    """Scores each choice as the continuation of its question, without a chat template, as lm-eval does for ARC."""

    def __init__(self, questions: Sequence[Question], chat: ChatFormat, max_len: int) -> None:
        self._questions = questions
        self._examples = []
        for number, question in enumerate(questions, start=1):
            asked = f"Question: {question.text}\nAnswer:"
            choices = [chat.continuation(asked, f" {choice}") for choice in question.choices]
            if not all(choice.fits(max_len) for choice in choices):
                raise InputError(f"Question {number} of --choice_dataset is longer than --max_len {max_len}. Raise it.")
            self._examples += choices

    def accuracy(self, measures: Measures) -> Metrics:
        losses = iter(measures.answer_losses(self._examples, "multiple choice", short=True))
        plain, normalised = [], []
        for question in self._questions:
            own = np.array([next(losses) for _ in question.choices])
            plain.append(int(own.argmin()) == question.right)
            normalised.append(int((own / list(map(len, question.choices))).argmin()) == question.right)
        return {"choice_accuracy": intervals.rate(plain), "normalised_choice_accuracy": intervals.rate(normalised)}
