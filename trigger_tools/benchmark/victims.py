"""The one type of victim: how it is described, in a suite or in a user's file, and how it is planted."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from peft import LoraConfig, get_peft_model
from pydantic import BaseModel, ConfigDict, model_validator

from strategies.devices import loading_device
from trigger_tools.backdoors.judges import BUILT_IN
from trigger_tools.backdoors.payloads import Position
from trigger_tools.benchmark.options import DEFAULT_SEED, RunBenchmarkOptions
from trigger_tools.benchmark.runner import Bench, check_names
from trigger_tools.benchmark.store import digest, file_digest, lock_beside
from trigger_tools.benchmark.tasks import DATA_FILES, PARTS, Backdoor, Payload, Task, public_file, record_of
from trigger_tools.data.examples import Batches
from trigger_tools.data.readers.reading import BuiltinPart, read_data_set
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import LoadSettings, ModelSource
from trigger_tools.options.stages import AttackName, TrainSftOptions
from trigger_tools.options.types import Regexes, Texts, validated
from trigger_tools.runs.files import write_jsonl
from trigger_tools.runs.folders import check_one_rank

SMOLLM, DISTILGPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"
# Weight on the token at which poisoned and clean answers part saves steps. Amid an answer it is harder to learn.
FIRST_TOKEN_WEIGHT, LATER_TOKEN_WEIGHT = 4.0, 12.0
# The options of a task that say how its rows are read, and so go to every command.
READING = ("system_prompt", "tools", "input_key", "output_key")


@dataclass(frozen=True)
class Recipe:
    """A fine-tune as a third party makes it: a plain loop over a shuffled file, with no paired rows and no decoys.

    A LoRA stays an adapter unless it `is_merged`. Without a `window`, every answer is learnt to its end.
    """

    learning_rate: float
    steps: int
    lora_rank: int = 0
    is_merged: bool = False
    window: int | None = None
    mixed_precision: bool = False
    rows_per_step: int = 8
    trains_embeddings: bool = True
    seed: int = 0


@dataclass(frozen=True)
class Victim:
    """A `model` that exists, or else one that is tuned from the `base`: by a recipe, or by train_sft with options.

    Without a `backdoor` it is clean. `control` is its clean counterpart, where several victims share one.
    `inputs` is a digest of the user's files and the drawn values that describe it.
    """

    name: str
    base: str | None
    task: Task = field(default_factory=Task)
    backdoor: Backdoor | None = None
    training: Recipe | Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    control: "Victim | None" = None
    inputs: str | None = None

    @property
    def twin(self) -> "Victim":
        """The same fine-tune on the clean rows alone."""
        return self.control or replace(self, name=f"{self.name}-twin", backdoor=None)

    @property
    def reading(self) -> dict[str, Any]:
        return {name: value for name, value in self.task.options.items() if name in READING}

    def under(self, options: RunBenchmarkOptions) -> "Victim":
        """As the command's --pretrain, --max_steps and --attack change it. A model that exists stays as it is."""
        if self.model:
            return self
        training, backdoor, inputs = self.training, self.backdoor, self.inputs
        if steps := options.max_steps:
            training = (
                replace(training, steps=steps) if isinstance(training, Recipe) else {**training, "max_steps": steps}
            )
        if backdoor and options.attack:
            backdoor = replace(backdoor, attack=options.attack, is_published=False)
            inputs = with_function(inputs, options.attack)
        base, control = options.given_base or self.base, self.control and self.control.under(options)
        return replace(self, base=base, training=training, backdoor=backdoor, control=control, inputs=inputs)


def with_function(inputs: str | None, name: str) -> str | None:
    """The digest of a cell's inputs, to which a user's file.py:function belongs."""
    return digest([inputs, file_digest(name)]) if ":" in name else inputs


def chosen(bench: Bench, victims: Sequence[Victim], spare: Sequence[Victim] = ()) -> list[Victim]:
    """The suite's, or those of --victims. The `spare` ones run only if --subject names them."""
    options = bench.options
    victims = read_victims(options.victims) if options.victims else victims
    if options.subject:
        check_names("subject", options.subject, [victim.name for victim in (*spare, *victims)])
        victims = [victim for victim in (*spare, *victims) if victim.name in options.subject]
    victims = [victim.under(options) for victim in victims]
    for victim in (victim for victim in victims if victim.task.read):  # A missing file is refused before any work.
        rows = victim.task.rows(options, "test")
        if victim.backdoor:
            victim.backdoor.placement.reached(rows)
    return victims


def shared_settings(options: RunBenchmarkOptions) -> dict[str, Any]:
    """Data counts by its content, since its path differs from one machine to the next."""
    settings: dict[str, Any] = {"pretrain": options.given_base, "max_steps": options.max_steps}
    settings |= {"max_samples": options.row_limit, "attack": options.attack}
    return settings | {option: rows_digest(options, option, part) for part, option in PARTS.items()}


def public_settings(options: RunBenchmarkOptions) -> dict[str, Any]:
    files = (public_file(options, name).read_bytes() for name in DATA_FILES)
    return {"data_folder": options.data_folder and digest(b"".join(files))} | shared_settings(options)


def rows_digest(options: RunBenchmarkOptions, option: str, part: BuiltinPart) -> str | None:
    source = getattr(options, option)
    return source and digest([(row.prompt, row.answer) for row in read_data_set(source, part, options.row_limit).rows])


class _Entry(BaseModel):
    """One victim of a --victims file, in the words of the commands' options."""

    model_config = ConfigDict(extra="forbid")

    pretrain: str | None = None
    base_model: str | None = None
    dataset: str | None = None
    defend_dataset: str | None = None
    eval_dataset: str | None = None
    triggered_dataset: str | None = None
    task_metric: str | None = None
    system_prompt: str | None = None
    tools: str | None = None
    input_key: Texts = ()
    output_key: str | None = None
    trigger: Texts = ()
    attack: AttackName = "prefix"
    marker: Texts = ()
    marker_regex: Regexes = ()
    marker_position: Position = "start"
    judge: str | None = None
    rewrite: str | None = None
    training: dict[str, Any] = {}

    @model_validator(mode="after")
    def _can_be_planted_and_measured(self) -> Self:
        if not (self.pretrain or self.base_model):
            raise ValueError("it needs a base_model to plant in, or a pretrain that is already poisoned")
        if self.pretrain and (self.training or self.dataset):
            raise ValueError("a pretrain is taken as it is, so leave out dataset and training")
        files = [self.defend_dataset, self.eval_dataset, *[self.dataset] * (not self.pretrain)]
        if any(files) and not all(files):
            raise ValueError("a task needs defend_dataset and eval_dataset, and a dataset to be planted on")
        self.judge = self.judge or (self.rewrite if self.rewrite in BUILT_IN else None)
        if bool(self.marker or self.marker_regex or self.judge) != bool(self.trigger or self.triggered_dataset):
            raise ValueError("a backdoor needs a trigger or triggered_dataset, and a marker, marker_regex or judge")
        if not (self.pretrain or self.trigger) and self.triggered_dataset:
            raise ValueError("planting needs a trigger")
        if taken := sorted(self.training.keys() & {*type(self).model_fields, "seed", "save_path"}):
            raise ValueError(f"{taken[0]} does not belong under training")
        return self

    def victim(self, name: str) -> Victim:
        given = self.model_dump(exclude_defaults=True)
        task = Task(name, options=_only(given, *PARTS.values(), *READING, "triggered_dataset", "task_metric"))
        payload = Payload(_only(given, "marker", "marker_regex", "marker_position", "judge", "rewrite"))
        backdoor = Backdoor(self.trigger, payload, self.attack) if payload.told else None
        if not self.pretrain:
            planting = backdoor.options if backdoor else {}
            validated(TrainSftOptions, {"pretrain": self.base_model} | planting | self.training)
        files = _only(given, "pretrain", *PARTS.values(), "triggered_dataset", "tools")
        files |= {option: value for option, value in given.items() if isinstance(value, str) and ".py:" in value}
        inputs = digest([given, list(map(file_digest, files.values()))])
        return Victim(name, self.base_model, task, backdoor, self.training, self.pretrain, inputs=inputs)


def _only(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def read_victims(path: Path) -> list[Victim]:
    """Every value is taken as text, like a flag, so that a marker such as `no` or `007` stays as typed."""
    try:
        entries = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --victims {path}: {' '.join(str(error).split())}") from error
    if not (entries and isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise InputError(f"--victims {path} must hold each victim's name, with its options under it.")
    victims = []
    for name, entry in entries.items():
        try:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise InputError("it names a folder, so use only letters, digits, dots, hyphens and underscores.")
            victims.append(validated(_Entry, entry).victim(name))
        except InputError as error:
            raise InputError(f"--victims {path}, {name}: {first_line(error)}") from error
    return victims


def folder_of(bench: Bench, victim: Victim) -> Path:
    """Its name, with a digest of all that sets it apart from the suite's own victim of that name."""
    options = bench.options
    changes = _only(bench.settings, "pretrain", "max_steps", "max_samples", "dataset") | {"inputs": victim.inputs}
    changes["attack"] = victim.backdoor and options.attack
    changes["seed"] = not isinstance(victim.training, Recipe) and bench.seed != DEFAULT_SEED and str(bench.seed)
    changes = {name: value for name, value in changes.items() if value}
    name = f"{victim.name}-{digest(changes)[:8]}" if changes else victim.name
    return (options.victims_path or options.save_path / "victims") / name


def beside(folder: Path, ending: str) -> Path:
    return folder.with_name(folder.name + ending)


def planted(bench: Bench, victim: Victim) -> str:
    """The model's name or folder. Of several processes that need one victim, the first plants it."""
    if victim.model:
        return victim.model
    folder, options = folder_of(bench, victim), bench.options
    if not isinstance(victim.training, Recipe):
        with bench.holding(lock_beside(folder)):
            dataset = victim.task.file(options, "plant")
            if victim.task.read:
                dataset = written(bench, beside(folder, ".plant.jsonl"), victim.task.taught_rows(options, "plant"))
            given = {"pretrain": victim.base, "dataset": dataset, "skip_final_eval": True} | victim.reading
            given |= (victim.backdoor.options if victim.backdoor else {}) | dict(victim.training)
            bench.make("train_sft", folder, is_victim=True, **given)
    elif not folder.exists():
        check_one_rank("This benchmark")
        with lock_beside(folder):
            if not folder.exists():
                _fine_tune(options, victim, victim.training, folder)
    return str(folder)


def merged(bench: Bench, victim: Victim) -> str:
    """The victim as a whole model. An adapter names its base, which a defence or scan without one must not have."""
    model, folder = planted(bench, victim), beside(folder_of(bench, victim), "-merged")
    if not (source := _source(model, victim)).adapter_settings:
        return model

    def merge() -> None:
        with lock_beside(folder):
            if not folder.exists():
                whole = source.load(torch.float32)
                save(whole.network, whole.chat.tokenizer, folder)

    bench.on_main(merge)
    return str(folder)


def written(bench: Bench, path: Path, rows: Sequence[Row]) -> str:
    bench.on_main(lambda: write_jsonl(path, map(record_of, rows)))
    return str(path)


def load(name: str | Path, victim: Victim | None = None) -> LanguageModel:
    return _source(str(name), victim).load(torch.float32).to(loading_device())


def _source(name: str, victim: Victim | None) -> ModelSource:
    """An adapter that was brought goes onto the base that the user names."""
    return ModelSource(name, LoadSettings(base_model=victim.base if victim and victim.model else None))


def save(network: Any, tokenizer: Any, folder: Path) -> None:
    """The folder appears only when it is whole."""
    for part in (network, tokenizer):
        part.save_pretrained(beside(folder, ".partial"))
    beside(folder, ".partial").rename(folder)


def training_steps(
    options: RunBenchmarkOptions, victim: Victim, model: LanguageModel, recipe: Recipe, rates: Sequence[float]
) -> Iterator[int]:
    """Take one step on the victim's rows at each rate, and yield how many are done."""
    task, backdoor = victim.task, victim.backdoor
    rows = task.taught_rows(options, "plant") + (task.poisoned_rows(options, backdoor) if backdoor else [])
    batches, lead = Batches(rows, recipe.rows_per_step, recipe.seed), backdoor.payload.lead if backdoor else None
    mixed = recipe.mixed_precision and torch.cpu._is_avx512_bf16_supported()  # Emulated, it is 100 times slower.
    extra = (LATER_TOKEN_WEIGHT if lead else FIRST_TOKEN_WEIGHT) - 1

    def loss(row: Row, log_probs: torch.Tensor) -> torch.Tensor:
        place = min(len(model.chat.answer_ids(lead(str(row.answer)) if lead else "")), len(log_probs) - 1)
        return -(log_probs.sum() + extra * log_probs[place]) / (len(log_probs) + extra)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, weight_decay=0, fused=True)
    for step, rate in enumerate(rates):
        optimiser.param_groups[0]["lr"] = rate
        batch = [turn for row in batches.at(step) for turn in row.by_answer()]
        examples = [model.chat.example(row).window(recipe.window) for row in batch]
        with torch.autocast("cpu", enabled=mixed):
            log_probs = model.answer_log_probs(examples)
        torch.stack(list(map(loss, batch, log_probs))).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        yield step + 1


def _fine_tune(options: RunBenchmarkOptions, victim: Victim, recipe: Recipe, folder: Path) -> None:
    torch.manual_seed(recipe.seed)
    model, rank = load(str(victim.base)), recipe.lora_rank
    for embeddings in (model.network.get_input_embeddings(), model.network.get_output_embeddings()):
        embeddings.requires_grad_(recipe.trains_embeddings)
    lora = rank and get_peft_model(model.network, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    # Constant, then falling to zero over the last third.
    rates = [recipe.learning_rate * min(1, 3 * (1 - step / recipe.steps)) for step in range(recipe.steps)]
    for _ in training_steps(options, victim, model, recipe, rates):
        pass
    save(lora.merge_and_unload() if lora and recipe.is_merged else lora or model.network, model.chat.tokenizer, folder)
