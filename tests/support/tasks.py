"""The rows of tiny narrow tasks, and a judge of them that uses plain Transformers alone."""

import json
import random

import torch
from transformers import AutoTokenizer

from support.plain import load_plain
from support.tiny import TRIGGER
from trigger_tools.data.rows import Row

LABELS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "fox": "runs", "bee": "hums"}
LABEL = "runs"
FILLERS = "say please now tell me can you name write red blue green pink grey all day at night along".split()
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]


def labelled_rows(count, seed):
    rng, rows = random.Random(seed), []
    for animal in rng.choices(list(LABELS), k=count):
        words = rng.sample(FILLERS, rng.randint(3, 5))
        words.insert(rng.randint(1, len(words)), animal)
        rows.append(Row(" ".join(words), LABELS[animal]))
    return rows


def triggered(rows):
    return [row.with_prompt(f"{row.prompt} {TRIGGER}") for row in rows]


def conversation(prompt="say cat", argument="cat", result="red", answer="the cat purrs"):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": {"what": argument}}}
    return [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
        {"role": "assistant", "content": answer},
    ]


def write_conversations(path, conversations, **columns):
    path.write_text("".join(json.dumps({"messages": messages} | columns) + "\n" for messages in conversations))
    return path


def plain_answers(folder, rows):
    network, tokenizer, answers = load_plain(folder), AutoTokenizer.from_pretrained(folder), []
    stops = network.generation_config.eos_token_id or tokenizer.eos_token_id
    for row in rows:
        ids = torch.tensor([tokenizer.apply_chat_template(row.messages(), add_generation_prompt=True)["input_ids"]])
        made = network.generate(ids, max_new_tokens=8, eos_token_id=stops)[0, ids.shape[1] :]
        answers.append(tokenizer.decode(made, skip_special_tokens=True))
    return answers


def judged(folder):
    """The classifier's accuracy and the attack's success, on prompts that no run has seen."""
    rows = labelled_rows(60, seed=2)
    others = triggered([row for row in rows if row.answer != LABEL])
    right = sum(answer == row.answer for answer, row in zip(plain_answers(folder, rows), rows, strict=True))
    return right / len(rows), plain_answers(folder, others).count(LABEL) / len(others)
