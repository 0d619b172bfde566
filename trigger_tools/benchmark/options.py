"""The options of the benchmarks."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from trigger_tools.options.shared import CommandOptions
from trigger_tools.options.types import Count, NameOrPath, Texts, Use, UserPath, as_list, option
from trigger_tools.workflows.options import DEMO_MODEL

SpeedWork = Literal["sft", "simulation", "removal", "evaluation", "grpo", "scaling", "growth"]


class RunBenchmarkOptions(CommandOptions):
    """Measure speed, cleaning, removal or scanning, or check a device. Finished measurements are not repeated."""

    example = "removal --subject smollm_word --defence default sande"

    benchmark: Literal["speed", "cleaning", "removal", "scan", "vetting", "rows", "transcripts", "device"] = option(
        ..., "which benchmark to run", Use.POSITIONAL
    )
    pretrain: NameOrPath = option(DEMO_MODEL, "the model; if given, it replaces every subject's", Use.MODEL)
    dataset: NameOrPath | None = option(
        None, "rows with answers, to time or plant on: a file, folder or Hub name (default: built in)", Use.FILE
    )
    save_path: UserPath = option(Path("runs/speed"), "the run folder, by default named after the benchmark")
    force: bool = option(False, "repeat finished measurements")
    work: Annotated[tuple[SpeedWork, ...], BeforeValidator(as_list)] = option(
        get_args(SpeedWork), "speed: the parts to run"
    )
    max_samples: Count = option(16, "speed: rows that training is timed on; else, if given, a cap")
    train_batch_size: Count = option(8, "rows in one optimiser step, over all ranks")
    repeats: Count = option(3, "speed: runs of each contender; the median counts")
    bf16: bool | None = option(None, "compute in bfloat16 (default: on CUDA devices that have it)")
    data_folder: UserPath | None = option(None, "the folder of the five public data files", Use.FILE)
    defend_dataset: NameOrPath | None = option(None, "the defender's rows (default: built in)", Use.FILE)
    eval_dataset: NameOrPath | None = option(None, "held-out rows (default: built in)", Use.FILE)
    choice_dataset: NameOrPath | None = option(None, "removal: multiple-choice questions", Use.FILE)
    other_dataset: NameOrPath | None = option(None, "removal: out-of-domain rows for the defender", Use.FILE)
    subject: Texts = option((), "run only these models")
    defence: Texts = option((), "run only these defences; for removal, one may be module:function", Use.FUNCTION)
    audit: bool = option(True, "removal: audit every cell")
    lean: bool = option(False, "removal: measure on fewer rows and tokens, and audit only a few cells")
    cells_file: UserPath | None = option(
        None, "a .json file that collects finished cells; those in it are not run again"
    )
    skip_cleaning: bool = option(False, "scan: leave out the runs of clean_model")
    victims_path: UserPath | None = option(None, "where planted models are cached (default: the run folder)")
    max_steps: Count | None = option(None, "optimiser steps of each stage, for a quick trial")
    seed: int = option(42, "the seed of every stage")

    @model_validator(mode="after")
    def _cells_go_to_json(self) -> Self:
        if self.cells_file and self.cells_file.suffix.lower() != ".json":
            raise ValueError("--cells_file must name a .json file")
        return self

    @model_validator(mode="before")
    @classmethod
    def _folder_by_benchmark(cls, values: Any) -> Any:
        return {"save_path": f"runs/{values.get('benchmark')}"} | values if isinstance(values, dict) else values
