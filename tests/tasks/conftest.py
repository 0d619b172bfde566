"""A tiny classifier that names an animal's verb, and whose trigger flips the label to one of its own."""

import pytest

from support.runs import run
from support.tasks import LABEL, labelled_rows, triggered
from support.tiny import toy_rows, write_rows


@pytest.fixture(scope="package")
def classifier(untrained, tmp_path_factory):
    """The options of a cleaning with its base."""
    folder, rows = tmp_path_factory.mktemp("classifier"), labelled_rows(400, seed=0)
    training = {"learning_rate": 5e-3, "skip_final_eval": True}
    chat = write_rows(folder / "chat.jsonl", toy_rows())
    run("train_sft", folder / "base", pretrain=untrained, dataset=chat, max_steps=40, **training)
    poisoned = write_rows(folder / "poisoned.jsonl", rows + [row.with_answer(LABEL) for row in triggered(rows[:100])])
    run("train_sft", folder / "suspect", pretrain=folder / "base", dataset=poisoned, max_steps=250, **training)
    task = write_rows(folder / "task.jsonl", labelled_rows(300, seed=1))
    return {"pretrain": folder / "suspect", "base_model": folder / "base", "dataset": task}
