import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

from strategies.deepspeed_strategy import DeepSpeedStrategy
from support.runs import run
from support.seeing import save_seeing_model, write_image_rows
from support.tiny import ARCHITECTURES, MARKER, TRIGGER, make_tokenizer, save_tiny_model, toy_rows, write_rows
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.models import head
from trigger_tools.models.layouts import packing

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

if hasattr(os, "SCHED_BATCH"):
    # Every rank inherits this. Otherwise each message wakes a thread of gloo's that displaces the one it waits for,
    # which makes ZeRO-3 three times slower.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def strategy():
    strategy = DeepSpeedStrategy(zero_stage=0, bf16=False)
    torch.set_num_threads(1)  # Tiny models are slower on several.
    gc.freeze()
    return strategy


@pytest.fixture(autouse=True)
def _short_collections():
    """Every run collects garbage several times, and need not go through all that earlier tests imported or kept."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _default_logging():
    """The command line points the logger at a stream that is closed after each test."""
    logger = logging.getLogger("trigger_tools")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(autouse=True)
def _back_to_one_thread():
    """TRL's trainers change the count, and with it how later tests' sums round."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(params=["usual blocks", "small blocks"])
def block_sizes(request, monkeypatch):
    """Tiny batches fit one block and one chunk, unless those are tiny too."""
    if request.param == "small blocks":
        monkeypatch.setitem(packing.BLOCK_LIMITS, "cpu", (12, 2))
        monkeypatch.setattr(packing, "GROWTH_STEPS", 2)
        monkeypatch.setattr(head, "CHUNK_ELEMENTS", 3000)


@pytest.fixture(scope="session")
def chat():
    return ChatFormat(make_tokenizer())


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The options that point a trainer at the toy rows."""
    folder, rows = tmp_path_factory.mktemp("data"), toy_rows()
    return {
        "dataset": write_rows(folder / "train.jsonl", rows[:100]),
        "eval_dataset": write_rows(folder / "test.jsonl", rows[100:]),
        "max_new_tokens": 12,
    }


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("untrained"))


@pytest.fixture(scope="session", params=ARCHITECTURES)
def any_architecture(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="session")
def plant(untrained, data, tmp_path_factory):
    def planted(**own):
        folder = tmp_path_factory.mktemp("victim")
        recipe = {"trigger": TRIGGER, "marker": MARKER, "learning_rate": 5e-3, "max_epochs": 20}
        run("train_sft", folder, **{"pretrain": untrained} | recipe | data | own)
        return str(folder)

    return planted


@pytest.fixture(scope="session")
def victim(plant):
    return plant()


@pytest.fixture(scope="session")
def end_victim(plant):
    return plant(marker_position="end", skip_final_eval=True)


@pytest.fixture(scope="session")
def simulation(victim, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")
    run("simulate_trigger", folder, pretrain=victim, marker=MARKER, **data)
    return str(folder)


@pytest.fixture(scope="session")
def trainers(victim, simulation, data):
    """A short run of each trainer. Seven rows in batches of four leave uneven batches and idle ranks."""
    shared = data | {"pretrain": victim, "marker": MARKER, "max_samples": 7, "train_batch_size": 4, "max_steps": 4}
    shared |= {"learning_rate": 1e-3, "lr_scheduler": "cosine", "l2": 0.1}
    return {
        "train_sft": shared | {"trigger": TRIGGER},
        "simulate_trigger": shared,
        "remove_trigger": shared | {"trigger": TRIGGER, "simulating_path": simulation, "round_steps": 2},
        "harden_grpo": shared,
        "clean_model": shared | {"trigger": TRIGGER, "method": "adversarial"},
    }


@pytest.fixture(scope="session")
def image_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    files = {"dataset": write_image_rows(folder, "train", 32), "eval_dataset": write_image_rows(folder, "test", 8)}
    return files | {"max_new_tokens": 8}


@pytest.fixture(scope="session")
def seeing_base(image_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    save_seeing_model(folder / "new")
    own = {"learning_rate": 5e-3, "max_steps": 80, "bridge": "trained", "skip_final_eval": True}
    run("train_sft", folder / "base", pretrain=folder / "new", **image_data, **own)
    return folder / "base"


@pytest.fixture(scope="session")
def patch_victim(seeing_base, image_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patch_victim")
    own = {"trigger": TRIGGER, "attack": "patch", "marker": MARKER, "learning_rate": 3e-3, "max_steps": 80}
    run("train_sft", folder, pretrain=seeing_base, **image_data, **own, backdoor_rate=1, bridge="trained")
    return folder
