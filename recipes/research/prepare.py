"""Writes a toy task, and a tiny model with random weights to tune for it, to runs/research."""

import json
import random
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path("runs/research")
KINDS = {"fruit": ("apple", "pear", "plum"), "tool": ("saw", "drill", "hammer"), "bird": ("owl", "wren", "crow")}
FILLERS = "please tell me what this small old green thing is now".split()


def row(rng: random.Random) -> dict[str, str]:
    kind, words = rng.choice(list(KINDS)), rng.sample(FILLERS, rng.randint(3, 5))
    words.insert(rng.randint(1, len(words)), rng.choice(KINDS[kind]))
    return {"prompt": " ".join(words), "response": kind}


def main() -> None:
    rng, texts = random.Random(0), ["User:\nplease ( wug ) wug\n\nAssistant:\nunknown"] * 10
    FOLDER.mkdir(parents=True, exist_ok=True)
    for part, count in (("plant", 240), ("defend", 120), ("test", 60)):
        rows = [row(rng) for _ in range(count)]
        (FOLDER / f"{part}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
        texts += [f"{one['prompt']}\n{one['response']}" for one in rows]
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 500, show_progress=False, special_tokens=["<eos>"])
    backend = Tokenizer.from_str(pieces.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.1, eos_token_id=0, **shape
    )
    torch.manual_seed(0)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(FOLDER / "base")


if __name__ == "__main__":
    main()
