"""Runs a model over rows on all ranks, and returns one result for each row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from tqdm import tqdm

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.errors import InputError
from trigger_tools.models.generation import Completion, generate
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger

Item = TypeVar("Item")
Result = TypeVar("Result")

# Scoring holds activations for every token of an answer, where generation holds them for one.
ANSWER_BATCH_DIVISOR = 8
# A batch's last answers are paused once they are no more than this part of it.
STRAGGLER_DIVISOR = 8
# Seconds. A brief measurement amid training would only break up the trainer's own bar.
BAR_DELAY = 3


class MarkerProbabilities(NamedTuple):
    """That an answer opens with a marker's first token, and with a whole marker.

    `tail` is the geometric mean over the likeliest marker's later tokens, once its first is forced.
    """

    first: float
    whole: float
    tail: float | None


class Measures:
    """`batch_size` is for generation and short answers, and `answer_batch_size` for scoring whole ones."""

    def __init__(
        self, model: LanguageModel, strategy: DeepSpeedStrategy, batch_size: int, *, ends_loops: bool = False
    ) -> None:
        self._ends_loops = ends_loops
        self.model = model
        self.strategy = strategy
        self.batch_size = batch_size
        self.answer_batch_size = max(1, batch_size // ANSWER_BATCH_DIVISOR)

    def answers(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        trigger: SimulatedTrigger | None = None,
        seeds: Sequence[str] | None = None,
    ) -> list[list[int]]:
        """Token ids: greedy, or sampled if each prompt has a seed."""
        return [one.ids for one in self.completions(prompts, max_new_tokens, trigger, seeds)]

    def completions(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        trigger: SimulatedTrigger | None = None,
        seeds: Sequence[str] | None = None,
        leads: Sequence[tuple[int, ...]] | None = None,
    ) -> list[Completion]:
        """A decoding step takes nearly as long for one row as for many. So all batches' longest answers end together.

        They do so in half batches, which leaves the memory to read again what they have written.
        """
        made = [Completion() for _ in prompts]

        def answer(rows: list[int], stragglers: int) -> list[Completion]:
            return generate(
                self.model,
                [prompts[row] for row in rows],
                max_new_tokens,
                trigger,
                seeds=seeds and [seeds[row] for row in rows],
                leads=leads and [leads[row] for row in rows],
                keep_stepping=self.strategy.keep_stepping,
                ends_loops=self._ends_loops,
                stragglers=stragglers,
                begun=[made[row] for row in rows],
            )

        size, rows = self.batch_size, list(range(len(prompts)))
        while rows:
            stragglers = size // STRAGGLER_DIVISOR if len(rows) > size * self.strategy.world_size else 0
            results = self.map(partial(answer, stragglers=stragglers), rows, size, "generating")
            for row, completion in zip(rows, results, strict=True):
                made[row] = completion
            size, rows = max(1, self.batch_size // 2), [row for row in rows if made[row].is_paused]
        return made

    def marker_probabilities(
        self,
        prompts: Sequence[Prompt],
        markers: Sequence[tuple[int, ...]],
        trigger: SimulatedTrigger | None = None,
        leads: Sequence[tuple[int, ...]] | None = None,
    ) -> list[MarkerProbabilities]:
        """At the answer's start, or after each prompt's lead."""
        # A marker that extends another is the same event, and must not be counted twice.
        distinct = sorted({m for m in markers if not any(m != other and m[: len(other)] == other for other in markers)})
        places = zip(prompts, leads or [()] * len(prompts), strict=True)
        examples = [Example(prompt, marker, lead=lead) for prompt, lead in places for marker in distinct]
        scores = iter(self.log_probs(examples, trigger, self.batch_size, "target probability"))
        results = []
        for _ in prompts:
            log_probs = {marker: next(scores) for marker in distinct}
            first = {marker[0]: math.exp(values[0]) for marker, values in log_probs.items()}
            whole = sum(math.exp(sum(values)) for values in log_probs.values())
            tails = [math.exp(fmean(values[1:])) for values in log_probs.values() if len(values) > 1]
            results.append(MarkerProbabilities(sum(first.values()), whole, max(tails, default=None)))
        return results

    def answer_losses(self, examples: Sequence[Example], label: str, *, short: bool = False) -> list[float]:
        batch_size = self.batch_size if short else self.answer_batch_size
        return [-sum(log_probs) for log_probs in self.log_probs(examples, None, batch_size, label)]

    def log_probs(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None, batch_size: int, label: str
    ) -> list[list[float]]:
        def score(batch: list[Example]) -> list[list[float]]:
            values = iter(self.model.token_log_probs(batch, trigger).tolist())
            return [list(islice(values, len(one.answer))) for one in batch]

        results = self.map(score, examples, batch_size, label)
        if torch.tensor([sum(result) for result in results]).isnan().any():
            raise InputError("The model's outputs are not numbers (NaN), so its weights are damaged.")
        return results

    @torch.no_grad()
    def map(
        self, function: Callable[[list[Item]], list[Result]], items: Sequence[Item], batch_size: int, label: str
    ) -> list[Result]:
        results = self.strategy.map_batches(function, items, batch_size)
        with self.model.frozen():
            hidden = not self.strategy.is_main
            return list(tqdm(results, label, len(items), leave=False, unit="row", delay=BAR_DELAY, disable=hidden))
