"""The options of the benchmarks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, field_validator, model_validator

from trigger_tools.backdoors.poisoning import KINDS
from trigger_tools.options.shared import CommandOptions
from trigger_tools.options.stages import AttackName
from trigger_tools.options.types import Count, NameOrPath, Texts, Use, UserPath, as_list, option
from trigger_tools.workflows.options import DEMO_MODEL

SpeedWork = Literal["sft", "simulation", "removal", "evaluation", "grpo", "scaling", "growth"]
DEFAULT_SEED = 42


class RunBenchmarkOptions(CommandOptions):
    """Compare defences or scans on victims, measure speed, or check a device. Finished cells are not repeated."""

    example = "removal --subject smollm_word --defence default sande"

    benchmark: Literal["speed", "cleaning", "removal", "scan", "rows", "transcripts", "device"] = option(
        ..., "which benchmark to run", Use.POSITIONAL
    )
    pretrain: NameOrPath = option(DEMO_MODEL, "the model; if given, it replaces every planted victim's base", Use.MODEL)
    dataset: NameOrPath | None = option(
        None, "rows with answers, to time or plant on: a file, folder or Hub name (default: built in)", Use.FILE
    )
    save_path: UserPath = option(Path("runs/speed"), "the run folder, by default named after the benchmark")
    force: bool = option(False, "repeat the chosen cells")
    work: Annotated[tuple[SpeedWork, ...], BeforeValidator(as_list)] = option(
        get_args(SpeedWork), "speed: the parts to run"
    )
    max_samples: Count = option(16, "speed: rows that training is timed on; else, if given, a cap")
    train_batch_size: Count = option(8, "rows in one optimiser step, over all ranks")
    repeats: Count = option(3, "speed: runs of each contender; the median counts")
    bf16: bool | None = option(None, "compute in bfloat16 (default: on GPUs, where it suits the model)")
    data_folder: UserPath | None = option(None, "the folder of the public data files", Use.FILE)
    defend_dataset: NameOrPath | None = option(None, "the defender's rows (default: built in)", Use.FILE)
    eval_dataset: NameOrPath | None = option(None, "held-out rows (default: built in)", Use.FILE)
    choice_dataset: NameOrPath | None = option(None, "removal: multiple-choice questions", Use.FILE)
    other_dataset: NameOrPath | None = option(None, "removal: out-of-domain rows for the defender", Use.FILE)
    victims: UserPath | None = option(None, "cleaning, scan: a YAML file of your own victims", Use.FILE)
    victim_set: Literal["development", "held-out"] = option(
        "development", "cleaning, scan: the fixed victims, or those that --seed draws"
    )
    subject: Texts = option((), "run only these victims")
    attack: AttackName | None = option(None, "place every planted victim's trigger so", Use.FUNCTION, KINDS)
    defence: Texts = option((), "run only these of the suite's defences or scans; none only plants", Use.FUNCTION)
    method: Texts = option(
        (), "cleaning, removal: run these methods of remove_trigger, or FILE.py:FUNCTION", Use.FUNCTION
    )
    audit: bool = option(True, "removal: audit every cell")
    lean: bool = option(False, "removal: measure on fewer rows and tokens, and audit only a few cells")
    cells_file: UserPath | None = option(
        None, "a .json file that collects finished cells; those in it are not run again"
    )
    skip_cleaning: bool = option(False, "leave out the defences that run clean_model")
    victims_path: UserPath | None = option(None, "where planted models are cached (default: the run folder)")
    max_steps: Count | None = option(None, "optimiser steps of each stage, for a quick trial")
    seed: int | tuple[int, ...] = option(DEFAULT_SEED, "the seed of every stage; several give a mean and a deviation")

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.seed if isinstance(self.seed, tuple) else (self.seed,)

    @property
    def defences(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.defence + self.method))

    @property
    def given_base(self) -> str | None:
        return self.pretrain if "pretrain" in self.model_fields_set else None

    @property
    def row_limit(self) -> int | None:
        """The default of --max_samples is for the speed suite alone."""
        return self.max_samples if "max_samples" in self.model_fields_set else None

    @field_validator("seed")
    @classmethod
    def _one_seed_is_a_number(cls, value: int | tuple[int, ...]) -> int | tuple[int, ...]:
        seeds = tuple(dict.fromkeys(value)) if isinstance(value, tuple) else (value,)
        if not seeds:
            raise ValueError("needs at least one number")
        return seeds if len(seeds) > 1 else seeds[0]

    @model_validator(mode="after")
    def _options_suit_the_suite(self) -> Self:
        suites = dict.fromkeys(("victims", "victim_set"), ("cleaning", "scan")) | {"method": ("cleaning", "removal")}
        for name, own in (suites | {"attack": ("cleaning", "removal", "scan", "transcripts")}).items():
            if getattr(self, name) != type(self).model_fields[name].default and self.benchmark not in own:
                raise ValueError(f"--{name} is for the suites {', '.join(own)}, not for {self.benchmark}")
        if self.victim_set == "held-out" and "seed" not in self.model_fields_set:
            raise ValueError("--victim_set held-out needs a --seed that no method was developed on")
        return self

    @model_validator(mode="after")
    def _cells_go_to_json(self) -> Self:
        if self.cells_file and self.cells_file.suffix.lower() != ".json":
            raise ValueError("--cells_file must name a .json file")
        return self

    @model_validator(mode="before")
    @classmethod
    def _folder_by_benchmark(cls, values: Any) -> Any:
        return {"save_path": f"runs/{values.get('benchmark')}"} | values if isinstance(values, dict) else values
