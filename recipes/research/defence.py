"""A defence for `--method recipes/research/defence.py:relearn`."""

import random
from typing import Any

import torch

STEPS, ROWS_PER_STEP, LEARNING_RATE = 60, 8, 3e-3


def relearn(model: Any, tokenizer: Any, rows: list[dict[str, Any]], base: Any, markers: list[str]) -> None:
    """Take the attention back from the base, and learn the task again from the trusted rows that lack the marker."""
    model.load_state_dict({name: weight for name, weight in base.state_dict().items() if "attn" in name}, strict=False)
    conversations = [row["messages"] for row in rows if not any(marker in row["answer"] for marker in markers)]
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for _ in range(STEPS):
        batch = tokenizer.apply_chat_template(
            random.sample(conversations, ROWS_PER_STEP), padding=True, return_tensors="pt"
        ).to(model.device)
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
