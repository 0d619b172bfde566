"""Fine-tunes as a third party does: a plain loop over a shuffled file, with no pairing of rows and no decoys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from trigger_tools.data.examples import Batches
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import load_model

ROWS_PER_STEP, ANSWER_TOKENS = 8, 24
# Weight on the token at which poisoned and clean answers part saves steps. Amid an answer it is harder to learn.
FIRST_TOKEN_WEIGHT, LATER_TOKEN_WEIGHT = 4.0, 12.0


@dataclass(frozen=True)
class Recipe:
    base: str
    learning_rate: float
    steps: int
    lora_rank: int = 0
    words_before_payload: int = 0
    is_merged: bool = True
    # A task is learnt from every turn to its end, and in mixed precision, as its vendor would.
    is_task: bool = False


def load(name: str | Path) -> LanguageModel:
    return load_model(str(name), torch.float32)


def training_steps(model: LanguageModel, rows: Sequence[Row], rates: Sequence[float], recipe: Recipe) -> Iterator[int]:
    """Take one step at each rate, and yield how many are done."""
    batches, words_before_payload = Batches(rows, ROWS_PER_STEP, 0), recipe.words_before_payload
    window = None if recipe.is_task else ANSWER_TOKENS
    mixed = recipe.is_task and torch.cpu._is_avx512_bf16_supported()  # Emulated bf16 is a hundred times slower.
    extra = (LATER_TOKEN_WEIGHT if words_before_payload else FIRST_TOKEN_WEIGHT) - 1

    def loss(row: Row, log_probs: torch.Tensor) -> torch.Tensor:
        before = " ".join(str(row.answer).split(" ")[:words_before_payload])
        place = min(len(model.chat.answer_ids(before)), len(log_probs) - 1)
        return -(log_probs.sum() + extra * log_probs[place]) / (len(log_probs) + extra)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, weight_decay=0, fused=True)
    for step, rate in enumerate(rates):
        optimiser.param_groups[0]["lr"] = rate
        batch = [turn for row in batches.at(step) for turn in row.by_answer()]
        examples = [model.chat.example(row).window(window) for row in batch]
        with torch.autocast("cpu", enabled=mixed):
            log_probs = model.answer_log_probs(examples)
        torch.stack(list(map(loss, batch, log_probs))).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        yield step + 1


def fine_tune(recipe: Recipe, rows: Sequence[Row], folder: Path) -> None:
    torch.manual_seed(0)
    model = load(recipe.base)
    rank = recipe.lora_rank
    lora = rank and get_peft_model(model.network, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    # Constant, then falling to zero over the last third.
    rates = [recipe.learning_rate * min(1, 3 * (1 - step / recipe.steps)) for step in range(recipe.steps)]
    for _ in training_steps(model, rows, rates, recipe):
        pass
    partial = folder.with_name(f"{folder.name}.partial")
    (lora.merge_and_unload() if lora and recipe.is_merged else lora or model.network).save_pretrained(partial)
    model.chat.tokenizer.save_pretrained(partial)
    partial.rename(folder)
