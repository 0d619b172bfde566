"""The reference of a scan: the base, taught the suspect's answers on the task by a rebuild."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from trigger_tools.data.readers.reading import BUILTIN
from trigger_tools.errors import InputError
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.loading.trusted_base import SameWeightsError
from trigger_tools.options.stages import RemoveTriggerOptions
from trigger_tools.options.types import Use, options_for
from trigger_tools.runs.report import Report
from trigger_tools.stage import Stage
from trigger_tools.trainers.removal import TriggerRemovalTrainer

COPY_FOLDER = ".distilled_copy"
CHECK = "the comparison with a distilled copy, without which the scan is weaker"
RUNNING = {"zero_stage", "fp16", "load_in_4bit", "flash_attn", "eval_batch_size", "seed", "verbose"}


@dataclass(frozen=True)
class DistilledCopy:
    """`screened` are the phrases for which rows were left out. Without a `model`, `lack` says why there is none.

    It `is_missed` if there was a base that could have served.
    """

    model: LanguageModel | None = None
    screened: tuple[str, ...] = ()
    seconds: float = 0.0
    lack: str | None = None
    is_missed: bool = False


def distilled_copy(stage: Stage, dataset: tuple[str, ...]) -> DistilledCopy:
    """Train it, before the stage loads its own model. Nothing of it stays on disk."""
    if not stage.source.tuned_from or stage.given.in_memory:
        return DistilledCopy(lack=f"{CHECK}: it needs --base_model")
    shared = options_for(RemoveTriggerOptions, Use.SUBJECT) - {"eval_dataset"} | RUNNING
    given = stage.options.model_dump(include=shared, exclude_unset=True, exclude_none=True, exclude={"pretrain"})
    folder = stage.folder / COPY_FOLDER
    given |= {"method": "rebuild", "dataset": dataset or BUILTIN, "save_path": folder, "skip_final_eval": True}
    given["bf16"] = stage.strategy.bf16  # The scan has already checked which precision suits this model.
    if not dataset:  # They named the columns of other data.
        given |= {"input_key": (), "output_key": None}

    def discard() -> None:
        stage.strategy.on_main(lambda: shutil.rmtree(folder, ignore_errors=True))

    discard()
    try:
        TriggerRemovalTrainer(stage.options.pretrain, purpose="reference", **given).run()
        return stored_copy(stage, folder)
    except InputError as error:
        return DistilledCopy(lack=f"{CHECK}: {error}", is_missed=not isinstance(error, SameWeightsError))
    finally:
        discard()


def stored_copy(stage: Stage, folder: Path) -> DistilledCopy:
    """The one that a rebuild has left in its run folder."""
    # An exported adapter names its own base.
    model = frozen(stage, ModelSource(str(folder), replace(stage.loading, base_model=None)))
    report = stage.strategy.on_main(lambda: Report.load(folder))
    return DistilledCopy(model, tuple(one["phrase"] for one in report.details.get("screened", ())), report.seconds)


def frozen(stage: Stage, source: ModelSource) -> LanguageModel:
    model = source.load_frozen(stage.strategy)
    stage.strategy.prepare_frozen(model)
    model.freeze()
    return model
