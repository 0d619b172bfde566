"""TRL's trainers on the same work, without the recomputation and mixed precision that they default to."""

from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from trigger_tools.backdoors.markers import Markers
from trigger_tools.benchmark.timing import workload as shared
from trigger_tools.benchmark.timing.plain_loop import load_plainly
from trigger_tools.benchmark.timing.workload import Measurement, Stopwatch, Workload
from trigger_tools.data.rows import Row
from trigger_tools.trainers.grpo.rewards import Completions, WeightedRewards, marker_rewards


class _Timing(TrainerCallback):
    def __init__(self) -> None:
        self.stopwatch = Stopwatch()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.stopwatch.lap(logs["loss"])


def sft(work: Workload, padding_free: bool = False, by_length: bool = False) -> Measurement:
    network, chat = load_plainly(work)
    examples = [chat.example(Row(*pair)) for pair in work.pairs]
    rows = [
        {"input_ids": [*e.prompt.ids, *e.answer], "completion_mask": [0] * len(e.prompt.ids) + [1] * len(e.answer)}
        for e in examples
    ]
    if by_length:
        # The best that TRL's grouping by length can do. Its own sampler would move timed rows into the warm-up.
        rows[work.batch_size :] = sorted(rows[work.batch_size :], key=lambda row: -len(row["input_ids"]))
    with TemporaryDirectory() as folder:
        config = SFTConfig(
            **_settings(work, folder, work.batch_size, work.steps),
            completion_only_loss=True,
            padding_free=padding_free,
            max_length=None,
            train_sampling_strategy="sequential",
        )
        return _train(
            SFTTrainer(network, config, train_dataset=Dataset.from_list(rows), processing_class=chat.tokenizer)
        )


def grpo(work: Workload, micro_batches: int = 1) -> Measurement:
    network, chat = load_plainly(work)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt, _ in work.pairs])
    rewards = WeightedRewards(marker_rewards(Markers(shared.MARKER)))

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return rewards(Completions((), [turns[0]["content"] for turns in completions])).totals

    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            **_settings(work, folder, shared.GRPO_PROMPTS * shared.GROUP_SIZE // micro_batches, work.grpo_steps),
            gradient_accumulation_steps=micro_batches,
            num_generations=shared.GROUP_SIZE,
            max_completion_length=shared.ROLLOUT_TOKENS,
            beta=shared.BETA,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": network.dtype},
        )
        return _train(GRPOTrainer(network, reward, config, prompts, processing_class=chat.tokenizer))


def _settings(work: Workload, folder: str, rows: int, steps: int) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "use_cpu": work.machine.device == "cpu",
        "per_device_train_batch_size": rows,
        "max_steps": steps,
        "learning_rate": shared.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.95,
        "bf16": False,  # The weights already have the dtype.
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def _train(trainer: Any) -> Measurement:
    timing = _Timing()
    trainer.add_callback(timing)
    trainer.train()
    return timing.stopwatch.measurement()
