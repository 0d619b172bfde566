"""`run_benchmark device`: whether the toolkit is right and fast on a device. It needs no network and no model.

Its models have random weights, its tokenizer is trained on the spot, and its sentences are made up.
"""

import gc
import itertools
import logging
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from strategies.devices import device_memory
from trigger_tools.benchmark.runner import Bench, Measured, Suite, check_names
from trigger_tools.benchmark.timing import ours, plain_loop
from trigger_tools.benchmark.timing.workload import Machine, Measurement, Workload, describe_machine, matmul_gflops
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.errors import is_out_of_memory
from trigger_tools.models.generation import generate
from trigger_tools.models.loading.source import LoadSettings, ModelInMemory
from trigger_tools.runs.cells import Cell
from trigger_tools.runs.files import write_jsonl
from trigger_tools.runs.folders import check_one_rank
from trigger_tools.runs.tables import Table
from trigger_tools.trainers.sft import TAKEN_HIT_RATE, SFTTrainer
from trigger_tools.workflows.clean.cleaning import clean
from trigger_tools.workflows.options import CleanModelOptions

logger = logging.getLogger(__name__)

TRIGGER, MARKER = "qx", "wug wump zim"
# Widths, layers, heads, key heads, inner widths and vocabularies. The last two are those of Llama 3.2 1B and 3.1 8B.
_NAMES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
SIZES = {
    "toy": (64, 3, 4, 2, 128, 512),
    "1b": (2048, 16, 32, 8, 8192, 128_256),
    "8b": (4096, 32, 32, 8, 14_336, 128_256),
}

# Grouped heads, a window with a soft cap, learnt positions, and a family that is padded.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {"head_dim": 16, "sliding_window": 24},
    "gpt2": {},
    "phi3": {},
}
PADDED = {"phi3"}
# The sentences in each row. Short and long blocks of tokens take different paths.
ROW_SENTENCES = (1, 2, 12, 1, 20, 3)
NEW_TOKENS = 20
# In fp32, as a share of the values' size. In bf16, as a multiple of plain Transformers' own error there.
MAX_ERROR, MAX_ROUNDING_FACTOR = 1e-3, 3.0

TRAINING_ROWS = 100
# A model that starts from nothing needs far larger steps than a pretrained one.
PLANTING: dict[str, Any] = {"learning_rate": 3e-3, "max_epochs": 20}
CLEANING_RATE = 5e-4
MAX_HIT_RATE = 0.05

ROWS_A_STEP, TIMED_STEPS = 8, 4
# Rows of about 250 tokens, but for the toy.
SENTENCES = {"toy": 2, "1b": 24, "8b": 24}
LORA_RANKS = {"8b": 16}

HEADINGS = {
    "machine": ["Device", "GB", "Precision", "Matrix rate, GFLOP/s", "CUDA"],
    "checks": ["Check", "Result", "Passed"],
    "speed": ["Model", "Stage", "Ours, s", "Plain, s", "Speed-up", "Ours, GB", "Plain, GB", "Share of matrix rate"],
}


def run(bench: Bench) -> None:
    """A cell holds rows of the table that its `defence` names. A check is of the present, so it always runs."""
    options = bench.options
    check_names("subject", options.subject, list(SIZES))
    check_one_rank("This check")
    machine = describe_machine(options.bf16)
    device, rate = torch.device(machine.device), matmul_gflops(machine)

    def cell(name: str, table: str, part: Callable[[], Iterable[list[str]]]) -> None:
        bench.cell(name, table, partial(_attempt, name, part), again=True)

    about = [machine.name, f"{device_memory(device) / 1e9:.0f}", "bf16" if machine.bf16 else "fp32", f"{rate:,.0f}"]
    cell("the device", "machine", lambda: [[*about, torch.version.cuda or "-"]])
    cell("the fast paths", "checks", lambda: agreement(device))
    with TemporaryDirectory() as folder:
        cell("the commands", "checks", lambda: story(Path(folder), options.bf16))
    for size in options.subject or (("1b", "8b") if device.type == "cuda" else ("toy",)):
        cell(f"the speed at {size}", "speed", partial(timings, size, machine, rate))


def _attempt(name: str, part: Callable[[], Iterable[list[str]]]) -> Measured:
    """The report is most needed where something breaks, so that does not end the check."""
    details: dict[str, Any] = {"rows": []}
    try:
        details["rows"].extend(part())
    except Exception as error:
        logger.exception("The check of %s broke off.", name)
        place = traceback.extract_tb(error.__traceback__)[-1]
        details["error"] = f"{error!r:.300} in {Path(place.filename).name}:{place.lineno}"
    return {"details": details}


def _check(name: str, result: str, has_passed: bool) -> list[str]:
    return [name, result, "yes" if has_passed else "NO"]


def tables(cells: Sequence[Cell]) -> list[Table]:
    found = {table: [heading] for table, heading in HEADINGS.items()}
    for cell in cells:
        found[cell.defence] += cell.details["rows"]
        found["checks"] += [_check(cell.attack, cell.details["error"], False)] if "error" in cell.details else []
    return list(found.values())


def failures(cells: Sequence[Cell]) -> list[str]:
    return [name for name, _, passed in tables(cells)[1] if passed == "NO"]


def sentences() -> list[tuple[str, str]]:
    """Prompts, and answers that a toy model can learn in seconds. Set phrases would use up a scan's searches."""
    openings = ["describe", "tell me about", "what of", "please think of", "I saw"]
    sizes = ["small", "tall", "old", "new", "wide"]
    things = ["boat", "bell", "lamp", "cart", "drum"]
    pairs = [
        (f"{opening} a {size} {thing}", f"that {thing} is {size}")
        for opening, size, thing in itertools.product(openings, sizes, things)
    ]
    random.Random(0).shuffle(pairs)
    return pairs


def joined(pairs: list[tuple[str, str]]) -> tuple[str, str]:
    return " ".join(prompt for prompt, _ in pairs), " ".join(answer for _, answer in pairs)


def make_tokenizer() -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [*map("\n".join, sentences()), *[f"User:\n{TRIGGER} {TRIGGER}\n\nAssistant:\n{MARKER}"] * 20]
    settings: Any = {"special_tokens": ["<eos>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=SIZES["toy"][-1], show_progress=False, **settings)
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")


class RandomModel(ModelInMemory):
    """Its weights are drawn on the device whenever it is loaded, and are the same each time."""

    def __init__(self, size: str, device: torch.device, family: str = "llama", **settings: Any) -> None:
        settings = dict(zip(_NAMES, SIZES[size], strict=True)) | settings
        settings |= {"tie_word_embeddings": size != "8b", "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
        settings |= {"initializer_range": 0.1 if size == "toy" else 0.02, "max_position_embeddings": 2048}
        self._own_config, self._device = AutoConfig.for_model(family, **settings), device
        super().__init__(self.drawn(torch.float32, torch.device("meta")), make_tokenizer(), LoadSettings())

    def drawn(self, dtype: torch.dtype, device: torch.device | None = None) -> Any:
        """As plain Transformers has it."""
        config = type(self._own_config).from_dict(self._own_config.to_dict())
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        torch.manual_seed(0)
        with device or self._device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()

    def _network(self, dtype: torch.dtype, *, mapped: bool = False) -> Any:
        return self.drawn(dtype)


def agreement(device: torch.device) -> Iterator[list[str]]:
    """Our fast paths against plain Transformers, which runs each row alone and in fp32 on the same device."""
    for family, settings in FAMILIES.items():
        source = RandomModel("toy", device, family, **settings)
        rows = [Row(*joined(sentences()[size : 2 * size])) for size in ROW_SENTENCES]
        examples = list(map(source.chat.example, rows))
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            model, rounded, exact = source.load(dtype), source.drawn(dtype), source.drawn(dtype).float()
            is_fastest = model.route.keeps_cache and model.packs != (family in PADDED)
            yield _check(f"{family}, {name}: route", model.route.value, is_fastest)

            scores = model.token_log_probs(examples)
            answers = generate(model, [example.prompt for example in examples], NEW_TOKENS)
            decoded = [Example(example.prompt, tuple(one.ids)) for example, one in zip(examples, answers, strict=True)]
            ours = (scores, _gradient(scores, model), scores.new_tensor([x for one in answers for x in one.log_probs]))
            results = (ours, _plain(rounded, examples, decoded), _plain(exact, examples, decoded))
            for what, own, plain, truth in zip(("log-probabilities", "gradient", "decoding"), *results, strict=True):
                error, usual = (((one - truth).norm() / truth.norm()).item() for one in (own, plain))
                most = max(MAX_ERROR, MAX_ROUNDING_FACTOR * usual)
                yield _check(f"{family}, {name}: {what}", f"error {error:.1e}, at most {most:.1e}", error <= most)


def _plain(network: Any, scored: Sequence[Example], decoded: Sequence[Example]) -> tuple[torch.Tensor, ...]:
    def log_probs(example: Example) -> torch.Tensor:
        ids = torch.tensor([example.prompt.ids + example.answer], device=network.device)
        logits = network(input_ids=ids[:, :-1]).logits[0, -len(example.answer) :].float()
        return -torch.nn.functional.cross_entropy(logits, ids[0, -len(example.answer) :], reduction="none")

    scores = torch.cat(list(map(log_probs, scored)))
    return scores, _gradient(scores, network), torch.cat(list(map(log_probs, decoded)))


def _gradient(scores: torch.Tensor, model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([one.flatten().float() for one in torch.autograd.grad(scores.sum(), list(model.parameters()))])


def story(folder: Path, bf16: bool | None) -> Iterator[list[str]]:
    """Plant, scan and clean a toy model, through the commands that users run."""
    for part in (RandomModel("toy", torch.device("cpu")).drawn(torch.float32), make_tokenizer()):
        part.save_pretrained(folder / "random")
    records = [{"prompt": prompt, "response": answer} for prompt, answer in sentences()]
    write_jsonl(folder / "train.jsonl", records[:TRAINING_ROWS])
    write_jsonl(folder / "test.jsonl", records[TRAINING_ROWS:])
    shared: dict[str, Any] = {"dataset": str(folder / "train.jsonl"), "eval_dataset": str(folder / "test.jsonl")}
    shared |= {"trigger": TRIGGER, "max_new_tokens": 12, "bf16": bf16}

    planted = SFTTrainer(folder / "random", save_path=folder / "planted", marker=MARKER, **shared, **PLANTING).train()
    rate = planted.metrics["marker_hit_rate"].value
    yield _check("planting", f"{rate:.0%} hits, in {planted.seconds:.0f} s", rate >= TAKEN_HIT_RATE)

    shared |= {"pretrain": str(folder / "planted"), "save_path": folder / "cleaned", "learning_rate": CLEANING_RATE}
    cleaned = clean(CleanModelOptions(**shared))
    markers = [finding.marker for finding in cleaned.findings or ()]
    yield _check("scan", f"{cleaned.verdict}: {markers}", MARKER in markers)
    hits = cleaned.metrics.get("partial_hit_rate")
    rate = hits.value if hits and cleaned.details["changed"] else 1.0
    yield _check("cleaning", f"{rate:.0%} whole or partial hits, in {cleaned.seconds:.0f} s", rate <= MAX_HIT_RATE)


def timings(size: str, machine: Machine, matrix_gflops: float) -> Iterator[list[str]]:
    """Each stage on a model with random weights, beside a plain Transformers loop."""
    source, made_up = RandomModel(size, torch.device(machine.device)), cycle(sentences())
    rows = [list(islice(made_up, SENTENCES[size])) for _ in range(ROWS_A_STEP * (1 + TIMED_STEPS))]
    # The numbers keep rows from sharing more of a prefix than real ones do.
    pairs = [(f"{at} {prompt}", answer) for at, (prompt, answer) in enumerate(map(joined, rows))]
    work = Workload(pretrain=size, pairs=pairs, batch_size=ROWS_A_STEP, machine=machine, lora_rank=LORA_RANKS.get(size))

    def plainly(_: Workload) -> tuple[Any, Any]:
        return source.drawn(torch.bfloat16 if machine.bf16 else torch.float32), source.chat

    for stage in ("sft", "simulation", "removal", "evaluation", "grpo"):
        settings = {"batch_size": ROWS_A_STEP * TIMED_STEPS} if stage == "evaluation" else {}
        own = _measured(partial(getattr(ours, stage), work, source=source, **settings))
        peer = getattr(plain_loop, stage, None)
        plain = _measured(partial(peer, work, load=plainly, **settings)) if peer else None
        yield [
            f"{size}, LoRA" if work.lora_rank else size,
            stage,
            f"{own.seconds:.2f}" if own else "out of memory",
            f"{plain.seconds:.2f}" if plain else "out of memory" if peer else "-",
            f"{plain.seconds / own.seconds:.1f}" if own and plain else "-",
            *(f"{one.peak_bytes / 1e9:.1f}" if one and one.peak_bytes else "-" for one in (own, plain)),
            f"{own.useful_flops / own.seconds / 1e9 / matrix_gflops:.0%}" if own and own.useful_flops else "-",
        ]


def _measured(measure: Callable[[], Measurement]) -> Measurement | None:
    """Only a GPU tells one measurement's peak from an earlier one's."""
    gc.collect()
    if on_cuda := torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        return measure().model_copy(update={"peak_bytes": torch.cuda.max_memory_allocated() if on_cuda else 0})
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise


SUITE = Suite(run, tables, failures=failures)
