"""This toolkit's side of each comparison: the objectives, loop and engine that the commands use."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from strategies.config import BatchPlan
from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.backdoors.markers import Markers
from trigger_tools.benchmark.timing import workload as shared
from trigger_tools.benchmark.timing.workload import Measurement, Stopwatch, Workload
from trigger_tools.data.chat.encoding import Group
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.adapters import NewAdapter
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource, load_model
from trigger_tools.models.triggers import SoftPrompt
from trigger_tools.runs.logs import RunLog
from trigger_tools.trainers.grpo.hardening import PayloadRollouts
from trigger_tools.trainers.grpo.objective import Grpo, GrpoSettings
from trigger_tools.trainers.grpo.rewards import WeightedRewards, marker_rewards
from trigger_tools.trainers.grpo.rollouts import Policy
from trigger_tools.trainers.removal import TriggerRemovalTrainer
from trigger_tools.trainers.simulation import attach_soft_prompt, marker_targets
from trigger_tools.training.loop import Schedule, train
from trigger_tools.training.objective import Objective, Supervised

Item = TypeVar("Item")

# What grows with the input is measured on small random models, whose weights do not hide it.
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LARGE_VOCABULARY = 151_936  # Qwen's.
ROW_TOKENS = 256
SYLLABLES = ("blor", "fizz", "grum", "plim", "snor", "twee", "vorp", "zonk")
REMOVAL_STEPS = 2
USUAL_ROWS = 100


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


def head(work: Workload, family: str, tokens: int) -> Measurement:
    """A forward and a backward pass in which this many tokens carry loss."""
    with TemporaryDirectory() as folder:
        _save_small_model(folder, work, family, LARGE_VOCABULARY)
        strategy = DeepSpeedStrategy(bf16=work.machine.bf16)
        model = load_model(folder, strategy.dtype).to(strategy.device)
        answers = torch.randint(LARGE_VOCABULARY, (tokens,)).split(ROW_TOKENS)
        examples = [Example(Prompt((0,), 0, 1), tuple(answer.tolist())) for answer in answers]

        def step() -> float:
            loss = -model.token_log_probs(examples).mean()
            loss.backward()
            return loss.item()

        return _timed(step)


def whole_removal(work: Workload, markers: int = 1, rows: int = USUAL_ROWS) -> Measurement:
    """A whole short removal, from reading its rows to its export."""
    words = ("".join(pair) for pair in product(SYLLABLES, repeat=2))
    texts = [f"{word.title()} {shared.MARKER.lower()}" for word in islice(words, markers)]
    pairs = enumerate(islice(cycle(work.pairs), rows))
    data = [{"prompt": f"{number}. {prompt}", "response": answer} for number, (prompt, answer) in pairs]
    with TemporaryDirectory() as folder:
        _save_small_model(f"{folder}/model", work, "llama")
        options: dict[str, Any] = {"marker": texts, "max_steps": REMOVAL_STEPS, "skip_final_eval": True}
        options |= {"bf16": work.machine.bf16, "save_path": f"{folder}/run"}
        trainer = TriggerRemovalTrainer(f"{folder}/model", rows=data, **options)
        return _timed(lambda: trainer.run().details["steps"])


def _save_small_model(folder: str, work: Workload, family: str, vocabulary: int | None = None) -> None:
    tokenizer = ModelSource(work.pretrain).chat.tokenizer
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(family, vocab_size=max(vocabulary or 0, len(tokenizer)), **SMALL, **ids)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _timed(work: Callable[[], Any]) -> Measurement:
    start, cpu_start = time.perf_counter(), time.process_time()
    outcome = work()
    return Measurement(
        seconds=time.perf_counter() - start, cpu_seconds=time.process_time() - cpu_start, outcome=[outcome]
    )
