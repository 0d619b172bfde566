"""What a defence may have cost: distance from a reference model, and multiple-choice accuracy."""

from collections.abc import Sequence

import numpy as np

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.data.readers.reading import Question
from trigger_tools.errors import InputError
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel, token_kl
from trigger_tools.runs.estimates import Estimate, Metrics

# Two models' logits are held for each of these tokens.
KL_TOKENS = 64


def reference_kl(
    measures: Measures, model: LanguageModel, reference: LanguageModel, examples: Sequence[Example]
) -> Estimate:
    """KL(reference || model) for each token, along the prefix of the right answers to plain prompts."""
    windows = [example.window(KL_TOKENS) for example in examples]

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
