"""What grows with the input, measured on small random models, whose weights do not hide it."""

import time
from collections.abc import Callable
from itertools import cycle, islice, product
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.benchmark.speed.workload import MARKER, Measurement, Workload
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.loading.source import ModelSource, load_model
from trigger_tools.trainers import TriggerRemovalTrainer

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LARGE_VOCABULARY = 151_936  # Qwen's.
ROW_TOKENS = 256
SYLLABLES = ("blor", "fizz", "grum", "plim", "snor", "twee", "vorp", "zonk")
REMOVAL_STEPS = 2
USUAL_ROWS = 100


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


def removal(work: Workload, markers: int = 1, rows: int = USUAL_ROWS) -> Measurement:
    """A whole short removal, from reading its rows to its export."""
    words = ("".join(pair) for pair in product(SYLLABLES, repeat=2))
    texts = [f"{word.title()} {MARKER.lower()}" for word in islice(words, markers)]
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
