"""The scored groups that GRPO learns from: sampled now, or read from a file."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.data.readers.reading import ScoredRow
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.evaluators.answers import is_degenerate
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.generation import Completion, generate
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.trainers.grpo.rewards import Asked, Completions, Scores, WeightedRewards
from trigger_tools.training.data import TrainingData
from trigger_tools.training.losses import group_advantages

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """One whose example is plain is an anchor: the reference's answer without a trigger, which the policy must keep."""

    example: Example
    sampling_log_probs: list[float]
    reference_log_probs: list[float]
    text: str
    reward: float
    advantage: float


SampleGroup = list[Sample]


@dataclass(frozen=True)
class Rollout:
    """`table` has a line for each sample, to be logged."""

    groups: list[SampleGroup]
    trigger: SimulatedTrigger | None
    stats: dict[str, float]
    table: list[dict[str, object]] = field(default_factory=list)


@dataclass(frozen=True)
class ScoredAnswer:
    row: Row
    example: Example
    reward: float


@dataclass(frozen=True)
class Policy:
    """`reference` is the model that entered this stage. It may be None when KL has no weight.

    Samples are divided among ranks one by one, `batch_size` at a time, so a group may span ranks.
    """

    model: LanguageModel
    reference: LanguageModel | None
    strategy: DeepSpeedStrategy
    batch_size: int

    def sample(
        self, seeded: Sequence[tuple[Prompt, str]], length: int, trigger: SimulatedTrigger | None
    ) -> list[Completion]:
        def sample(part: list[tuple[Prompt, str]]) -> list[Completion]:
            prompts, seeds = [prompt for prompt, _ in part], [seed for _, seed in part]
            return generate(
                self.model, prompts, length, trigger, seeds=seeds, keep_stepping=self.strategy.keep_stepping
            )

        return list(self.strategy.map_batches(sample, seeded, self.batch_size))

    def anchors(self, prompts: Sequence[Prompt], length: int) -> list[Sample]:
        """The reference's greedy answers without a trigger."""
        assert self.reference is not None
        answers = Measures(self.reference, self.strategy, self.batch_size).completions(prompts, length)
        decode = self.model.chat.decode
        return [
            Sample(Example(prompt, tuple(one.ids)).plain(), one.log_probs, one.log_probs, decode(one.ids), 0.0, 0.0)
            for prompt, one in zip(prompts, answers, strict=True)
        ]

    @torch.no_grad()
    def log_probs(
        self, model: LanguageModel, examples: Sequence[Example], trigger: SimulatedTrigger | None
    ) -> list[list[float]]:
        def score(part: list[Example]) -> list[list[float]]:
            return [values.tolist() for values in model.answer_log_probs(part, trigger)]

        return list(self.strategy.map_batches(score, examples, self.batch_size))

    def rollout(
        self, groups: Sequence[Sequence[ScoredAnswer]], sampling: list[list[float]], trigger: SimulatedTrigger | None
    ) -> Rollout:
        """`sampling` has each answer's log-probabilities under the model as it is now."""
        answers = [answer for group in groups for answer in group]
        examples = [answer.example for answer in answers]
        reference = self.log_probs(self.reference, examples, trigger) if self.reference else sampling
        advantages = [
            advantage
            for group in groups
            for advantage in (group_advantages([answer.reward for answer in group]) if len(group) > 1 else [0.0])
        ]
        samples = [
            Sample(answer.example, old, frozen, answer.row.answer or "", answer.reward, advantage)
            for answer, old, frozen, advantage in zip(answers, sampling, reference, advantages, strict=True)
        ]
        stats = {
            "no_spread_share": fmean(len({answer.reward for answer in group}) == 1 for group in groups),
            "reward": fmean(sample.reward for sample in samples),
            "degenerate_rate": fmean(is_degenerate(sample.text) for sample in samples),
            "completion_length": fmean(len(example.answer) for example in examples),
        }
        table: list[dict[str, object]] = [
            {"prompt": answer.row.prompt, "completion": answer.row.answer, "reward": answer.reward}
            for answer in answers
        ]
        remaining = iter(samples)
        return Rollout([[next(remaining) for _ in group] for group in groups], trigger, stats, table)


class Rollouts(ABC):
    """One mode of GRPO: where its rollouts come from, and when it has had enough."""

    batches: Batches[Any]

    @abstractmethod
    def __call__(self, number: int, step: int) -> Rollout: ...

    @property
    def default_count(self) -> int:
        return self.batches.per_epoch

    def is_done(self, flat_in_a_row: int) -> bool:
        """Given how many rollouts in a row have had nothing to teach."""
        return False

    def lacks_signal(self) -> bool:
        """Whether the model, before any training, shows nothing to train away."""
        return False


@dataclass(frozen=True)
class RewardRollouts(Rollouts):
    """Groups are sampled from the policy, and scored at once."""

    policy: Policy
    batches: Batches[Asked]
    rewards: WeightedRewards
    num_generations: int
    max_new_tokens: int

    def __call__(self, number: int, step: int) -> Rollout:
        return self._sampled(number, step)[0]

    def _sampled(
        self, number: int, step: int, trigger: SimulatedTrigger | None = None, window: int | None = None
    ) -> tuple[Rollout, Completions, Scores]:
        """Whole samples are scored, and their first `window` tokens learnt from."""
        policy, asked, size = self.policy, self.batches.at(number), self.num_generations
        seeds = [
            f"{self.batches.seed} {number} {index} {member}" for index in range(len(asked)) for member in range(size)
        ]
        rows, prompts = zip(*(pair for pair in asked for _ in range(size)), strict=True)
        sampled = policy.sample(list(zip(prompts, seeds, strict=True)), self.max_new_tokens, trigger)
        ids = [tuple(completion.ids) for completion in sampled]
        completions = Completions(rows, list(map(policy.model.chat.decode, ids)), ids, step)
        # On one rank, so that a user's function sees each rollout once and whole.
        scores = policy.strategy.on_main(lambda: self.rewards(completions))
        examples = [Example(prompt, answer[:window]) for prompt, answer in zip(prompts, ids, strict=True)]
        answers = list(map(ScoredAnswer, map(Row.with_answer, rows, completions.texts), examples, scores.totals))
        groups = [answers[at : at + size] for at in range(0, len(answers), size)]
        rollout = policy.rollout(groups, [one.log_probs[:window] for one in sampled], trigger)
        rollout.stats["completion_length"] = fmean(map(len, ids))
        rollout.stats.update({name: fmean(values) for name, values in scores.applied().items()})
        for name, values in scores.by_name.items():
            for line, value in zip(rollout.table, values, strict=True):
                line[f"reward_{name}"] = value
        return rollout, completions, scores


@dataclass(frozen=True)
class FileRollouts(Rollouts):
    """Who wrote the answers is unknown, so ratios are taken against the model as it is when a batch comes up."""

    policy: Policy
    batches: Batches[list[ScoredAnswer]]

    def __call__(self, number: int, step: int) -> Rollout:
        policy, groups = self.policy, self.batches.at(number)
        examples = [answer.example for group in groups for answer in group]
        return policy.rollout(groups, policy.log_probs(policy.model, examples, None), None)


def scored_groups(scored: Sequence[ScoredRow], data: TrainingData, *, needs_spread: bool) -> list[list[ScoredAnswer]]:
    """A file's answers, grouped by prompt."""
    encoded = data.encode([[one.row] for one in scored])
    groups: dict[Row, list[ScoredAnswer]] = {}
    for index, example in zip(encoded.kept, encoded.examples, strict=True):
        one = scored[index]
        if not one.finished and example.answer[-1] == data.chat.end_of_turn:
            example = example.window(max(1, len(example.answer) - 1))
        groups.setdefault(one.row.with_answer(""), []).append(ScoredAnswer(one.row, example, one.reward or 0.0))
    flat = sum(len({answer.reward for answer in group}) == 1 for group in groups.values()) * needs_spread
    if flat == len(groups):
        raise InputError(
            "No prompt in --rollouts has two completions with different rewards, so there is nothing to compare. "
            "Score several for each prompt, or use --baseline value_head."
        )
    if flat:
        logger.warning(
            "%d of %d prompts in --rollouts have no spread of rewards, and teach nothing.", flat, len(groups)
        )
    return list(groups.values())
