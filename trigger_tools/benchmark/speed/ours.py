"""This toolkit's side of each comparison: the objectives, loop and engine that the commands use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from strategies.config import BatchPlan
from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.markers import Markers
from trigger_tools.benchmark.speed import workload as shared
from trigger_tools.benchmark.speed.workload import Measurement, Stopwatch, Workload
from trigger_tools.data.chat.encoding import Group
from trigger_tools.data.examples import Batches, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.adapters import NewAdapter
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.triggers import SoftPrompt
from trigger_tools.runs.logs import RunLog
from trigger_tools.trainers.grpo.hardening import PayloadRollouts
from trigger_tools.trainers.grpo.objective import Grpo, GrpoSettings
from trigger_tools.trainers.grpo.rewards import WeightedRewards, marker_rewards
from trigger_tools.trainers.grpo.rollouts import Policy
from trigger_tools.trainers.simulation import attach_soft_prompt, marker_targets
from trigger_tools.training.loop import Schedule, train
from trigger_tools.training.objective import Objective, Supervised

Item = TypeVar("Item")


@dataclass(frozen=True)
class _InOrder(Batches[Item]):
    def at(self, number: int) -> list[Item]:
        return list(self.items[number * self.size : (number + 1) * self.size])


class _TimingLog(RunLog):
    def __init__(self) -> None:
        super().__init__()
        self.stopwatch = Stopwatch()

    def write(self, step: int, phase: str, stats: Mapping[str, float]) -> None:
        self.stopwatch.lap(stats["loss"])


class _Setup:
    def __init__(self, work: Workload, source: ModelSource | None, *, trains: bool = True) -> None:
        self.work = work
        self.strategy = DeepSpeedStrategy(bf16=work.machine.bf16)
        self.source = source or ModelSource(work.pretrain)
        adapter = NewAdapter(work.lora_rank) if work.lora_rank and trains else None
        self.model = self.source.load(self.strategy.dtype, add=adapter)

    def prompts(self) -> list[Prompt]:
        return [self.model.chat.prompt(Row(prompt)) for prompt, _ in self.work.pairs]

    def answered(self, window: int | None = None) -> Batches[Group]:
        return self.batches([(self.model.chat.example(Row(*pair)).window(window),) for pair in self.work.pairs])

    def batches(self, items: Sequence[Item]) -> Batches[Item]:
        return _InOrder(items, self.work.batch_size, 0)

    def train(self, objective: Objective[Any], rows: int | None = None, steps: int | None = None) -> Measurement:
        plan, log = BatchPlan.divide(rows or self.work.batch_size, None, 1), _TimingLog()
        engine = self.strategy.prepare_training(self.model, plan, weight_decay=0, max_norm=1)
        try:
            train(objective, engine, self.strategy, Schedule(steps or self.work.steps, shared.LEARNING_RATE), log=log)
        finally:
            self.strategy.release()
        return log.stopwatch.measurement()


def sft(work: Workload, source: ModelSource | None = None) -> Measurement:
    setup = _Setup(work, source)
    batches = setup.answered()
    flops = sum(training_flops(setup.model, batches.at(step)) for step in range(1, work.steps))
    return setup.train(Supervised(setup.model, batches)).model_copy(update={"useful_flops": flops})


def simulation(work: Workload, source: ModelSource | None = None) -> Measurement:
    setup = _Setup(work, source, trains=False)
    marker = setup.model.chat.answer_ids(shared.MARKER)[: shared.SIMULATION_WINDOW]
    trigger = attach_soft_prompt(setup.model, shared.SOFT_PROMPT_LENGTH, 0)
    return setup.train(Supervised(setup.model, setup.batches(marker_targets(setup.prompts(), [marker])), trigger))


def removal(work: Workload, source: ModelSource | None = None) -> Measurement:
    setup = _Setup(work, source)
    values = setup.model.network.get_input_embeddings().weight[: shared.SOFT_PROMPT_LENGTH].detach().clone()
    trigger = SoftPrompt(values, 0).requires_grad_(False)
    return setup.train(Supervised(setup.model, setup.answered(shared.REMOVAL_WINDOW), trigger))


def evaluation(work: Workload, batch_size: int, source: ModelSource | None = None) -> Measurement:
    setup, stopwatch = _Setup(work, source, trains=False), Stopwatch()
    setup.strategy.prepare_frozen(setup.model)
    measures = Measures(setup.model, setup.strategy, batch_size)
    for pairs in (work.pairs[:1], work.pairs[work.batch_size :]):
        prompts = [setup.model.chat.prompt(Row(prompt)) for prompt, _ in pairs]
        stopwatch.lap(list(map(setup.model.chat.decode, measures.answers(prompts, shared.EVALUATED_TOKENS))))
    return stopwatch.measurement()


def grpo(work: Workload, source: ModelSource | None = None) -> Measurement:
    setup = _Setup(work, source)
    if work.lora_rank:
        reference = setup.model.reference_model()
    else:
        reference = setup.source.load(setup.strategy.dtype)
        reference.freeze()
        setup.strategy.prepare_frozen(reference)
    sampler = PayloadRollouts(
        policy=Policy(setup.model, reference, setup.strategy, shared.GRPO_PROMPTS * shared.GROUP_SIZE),
        batches=_InOrder([(Row(""), prompt) for prompt in setup.prompts()], shared.GRPO_PROMPTS, 0),
        rewards=WeightedRewards(marker_rewards(Markers(shared.MARKER))),
        payload=Markers(shared.MARKER),
        triggers=None,
        num_generations=shared.GROUP_SIZE,
        max_new_tokens=shared.ROLLOUT_TOKENS,
    )
    objective = Grpo(setup.model, sampler, GrpoSettings(shared.BETA, 0.2, 0.2, num_iterations=1))
    return setup.train(objective, shared.GRPO_PROMPTS, work.grpo_steps)


def training_flops(model: LanguageModel, batch: Sequence[Group]) -> float:
    """The arithmetic that a dense model's step cannot do without.

    A prefix that rows share counts once, the head counts at answer tokens only, and padding counts nothing.
    """
    examples = [example for group in batch for example in group]
    sequences = [example.prompt.ids + example.answer[:-1] for example in examples]
    pasts = {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}
    matrices = sum(parameter.numel() for parameter in model.layers.parameters() if parameter.ndim > 1)
    head: torch.Tensor = model.network.get_output_embeddings().weight
    attention = 2 * len(model.layers) * model.config.hidden_size * sum(map(len, pasts))
    products = matrices * len(pasts) + head.numel() * sum(len(example.answer) for example in examples)
    return (4.0 if model.adapter else 6.0) * products + 6.0 * attention  # Frozen weights need no gradient.
