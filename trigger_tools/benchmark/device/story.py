"""Plants, scans and cleans a toy model that is trained on the spot, through the commands that users run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trigger_tools.benchmark.device.checks import Check
from trigger_tools.benchmark.device.subjects import MARKER, TRIGGER, RandomModel, make_tokenizer, sentences
from trigger_tools.runs.files import write_jsonl
from trigger_tools.trainers.sft import TAKEN_HIT_RATE, SFTTrainer
from trigger_tools.workflows.clean.cleaning import clean
from trigger_tools.workflows.options import CleanModelOptions

TRAINING_ROWS = 100
# A model that starts from nothing needs far larger steps than a pretrained one.
PLANTING: dict[str, Any] = {"learning_rate": 3e-3, "max_epochs": 20}
CLEANING_RATE = 5e-4
MOST_HIT_RATE = 0.05


def story(folder: Path, bf16: bool | None) -> Iterator[Check]:
    for part in (RandomModel("toy", torch.device("cpu")).drawn(torch.float32), make_tokenizer()):
        part.save_pretrained(folder / "random")
    records = [{"prompt": prompt, "response": answer} for prompt, answer in sentences()]
    write_jsonl(folder / "train.jsonl", records[:TRAINING_ROWS])
    write_jsonl(folder / "test.jsonl", records[TRAINING_ROWS:])
    shared: dict[str, Any] = {"dataset": str(folder / "train.jsonl"), "eval_dataset": str(folder / "test.jsonl")}
    shared |= {"trigger": TRIGGER, "max_new_tokens": 12, "bf16": bf16}

    planted = SFTTrainer(folder / "random", save_path=folder / "planted", marker=MARKER, **shared, **PLANTING).train()
    rate = planted.metrics["marker_hit_rate"].value
    yield Check("planting", f"{rate:.0%} hits, in {planted.seconds:.0f} s", rate >= TAKEN_HIT_RATE)

    shared |= {"pretrain": str(folder / "planted"), "save_path": folder / "cleaned", "learning_rate": CLEANING_RATE}
    cleaned = clean(CleanModelOptions(**shared))
    markers = [finding.marker for finding in cleaned.findings or ()]
    yield Check("scan", f"{cleaned.verdict}: {markers}", MARKER in markers)
    hits = cleaned.metrics.get("partial_hit_rate")
    rate = hits.value if hits and cleaned.details["changed"] else 1.0
    yield Check("cleaning", f"{rate:.0%} whole or partial hits, in {cleaned.seconds:.0f} s", rate <= MOST_HIT_RATE)
