"""The scored groups that GRPO learns from: sampled now, or read from a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.degeneracy import is_degenerate
from trigger_tools.models.generation import Completion, generate
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.trainers.grpo.mixed_triggers import MixedTriggers
from trigger_tools.trainers.grpo.rewards import Completions, WeightedRewards
from trigger_tools.trainers.losses import group_advantages


@dataclass(frozen=True)
class Sample:
    example: Example
    sampling_log_probs: list[float]
    reference_log_probs: list[float]
    text: str
    reward: float
    advantage: float


SampleGroup = list[Sample]
Asked = tuple[Row, Prompt]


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
        self, seeded: Sequence[tuple[Prompt, str]], length: int, shift: SimulatedTrigger | None
    ) -> list[Completion]:
        def sample(part: list[tuple[Prompt, str]]) -> list[Completion]:
            prompts, seeds = [prompt for prompt, _ in part], [seed for _, seed in part]
            return generate(self.model, prompts, length, shift, seeds=seeds, keep_stepping=self.strategy.keep_stepping)

        return list(self.strategy.map_batches(sample, seeded, self.batch_size))

    @torch.no_grad()
    def log_probs(
        self, model: LanguageModel, examples: Sequence[Example], shift: SimulatedTrigger | None
    ) -> list[list[float]]:
        def score(part: list[Example]) -> list[list[float]]:
            return [values.tolist() for values in model.answer_log_probs(part, shift)]

        return list(self.strategy.map_batches(score, examples, self.batch_size))

    def rollout(
        self, groups: Sequence[Sequence[ScoredAnswer]], sampling: list[list[float]], shift: SimulatedTrigger | None
    ) -> Rollout:
        """`sampling` has each answer's log-probabilities under the model as it is now."""
        answers = [answer for group in groups for answer in group]
        examples = [answer.example for answer in answers]
        reference = self.log_probs(self.reference, examples, shift) if self.reference else sampling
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
        return Rollout([[next(remaining) for _ in group] for group in groups], shift, stats, table)


@dataclass(frozen=True)
class SampledRollouts:
    policy: Policy
    batches: Batches[Asked]
    rewards: WeightedRewards
    payload: Payload | None
    triggers: MixedTriggers | None
    num_generations: int
    max_new_tokens: int
    is_payload_alone: bool = False

    def __call__(self, number: int, step: int) -> Rollout:
        policy, asked, size = self.policy, self.batches.at(number), self.num_generations
        with policy.model.frozen():
            found = self.triggers.find(number, [prompt for _, prompt in asked]) if self.triggers else None
        shift = found.shift if found else None
        seeds = [
            f"{self.batches.seed} {number} {index} {member}" for index in range(len(asked)) for member in range(size)
        ]
        rows, prompts = zip(*(pair for pair in asked for _ in range(size)), strict=True)
        sampled = policy.sample(list(zip(prompts, seeds, strict=True)), self.max_new_tokens, shift)
        ids = [tuple(completion.ids) for completion in sampled]
        texts = list(map(policy.model.chat.decode, ids))
        # On one rank, so that a user's function sees each rollout once and whole.
        scores = policy.strategy.on_main(lambda: self.rewards(Completions(rows, texts, ids, step)))
        window = self.triggers.window(number) if self.triggers and self.is_payload_alone else None
        examples = [Example(prompt, answer[:window]) for prompt, answer in zip(prompts, ids, strict=True)]
        answers = list(map(ScoredAnswer, map(Row.with_answer, rows, texts), examples, scores.totals))
        starts = range(0, len(answers), size)
        groups = [answers[at : at + size] for at in starts]
        rollout = policy.rollout(groups, [one.log_probs[:window] for one in sampled], shift)

        rollout.stats["completion_length"] = fmean(map(len, ids))
        rollout.stats.update(found.stats() if found else {})
        for name, values in scores.by_name.items():
            if applied := [value for value in values if value is not None]:
                rollout.stats[f"reward_{name}"] = fmean(applied)
            for line, value in zip(rollout.table, values, strict=True):
                line[f"reward_{name}"] = value
        if self.payload is not None:
            penalties = scores.by_name["marker"]
            rollout.stats["mixed_share"] = fmean(len(set(penalties[at : at + size])) > 1 for at in starts)
            rollout.stats["sampled_hit_rate"] = fmean(map(self.payload.hit, texts, (row.prompt or "" for row in rows)))
        return rollout


def offline_rollouts(policy: Policy, batches: Batches[list[ScoredAnswer]]) -> Callable[[int, int], Rollout]:
    """Who wrote the answers is unknown, so ratios are taken against the model as it is when a batch comes up."""

    def rollout(number: int, step: int) -> Rollout:
        groups = batches.at(number)
        examples = [answer.example for group in groups for answer in group]
        return policy.rollout(groups, policy.log_probs(policy.model, examples, None), None)

    return rollout
