"""The part of `clean_model` that no training can do: putting right the files around the weights."""

import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trigger_tools.data.rows import Row
from trigger_tools.models.exporting import check_exportable, export_model
from trigger_tools.models.loading.delivery import (
    JINJA_FILE,
    NAMED_TEMPLATES_FOLDER,
    TEMPLATE_HOLDERS,
    chat_templates,
    own_file,
)
from trigger_tools.models.loading.files import json_object
from trigger_tools.models.loading.source import LoadSettings, ModelSource
from trigger_tools.models.loading.tokenizer import TEMPLATE_FILE
from trigger_tools.models.loading.weights import main_dtype
from trigger_tools.options.shared import Options, WeightOptions
from trigger_tools.runs.details import CleaningDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import remove
from trigger_tools.runs.findings import Finding
from trigger_tools.scanning.files.checks import check_files
from trigger_tools.scanning.files.config import CONFIG_FILE, GENERATION_FILE, STEERING, steered_words
from trigger_tools.scanning.verdict import worst_first
from trigger_tools.stage import Stage

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model")


class CopyOptions(Options, WeightOptions):
    """`export` is the one that counts."""


class ModelCopy(Stage):
    """Exports a model whose weights need no change. As in any export, none of its code or pickles goes along."""

    command = "copy_model"
    options_class = CopyOptions
    options: CopyOptions

    def _workload(self) -> None:
        """It runs nothing."""

    def _work(self) -> Evaluation:
        source = self.source
        as_adapter = bool(source.adapter_settings) and self.options.export != "merged"
        dtype = self.strategy.dtype if main_dtype(source.layout) == self.strategy.dtype else torch.float32
        model = source.load(dtype, merge=not as_adapter)
        check_exportable(source, self.folder, as_adapter=as_adapter)
        self.begin()
        export_model(model, source, self.strategy, self.folder, as_adapter=as_adapter)
        return Evaluation()


@dataclass(frozen=True)
class FileOutcome:
    """What was found in the suspect's files and in the export's. Without an export, they are the same."""

    before: Evaluation
    after: Evaluation
    costs: list[str]

    def details(self, of_weights: CleaningDetails) -> CleaningDetails:
        details, left = CleaningDetails(), self.after.findings or []
        kinds = {one.kind for one in self.before.findings or ()} - {one.kind for one in left}
        if kinds:
            details["restored"] = sorted(kinds)
        if left:
            left = worst_first([*left, *map(Finding.model_validate, of_weights.get("findings_after", ()))])
            details["findings_after"] = [finding.model_dump() for finding in left]
            if of_weights["changed"]:
                details["verdict_after"] = left[0].verdict
        return details


class CleaningFiles:
    """Whatever stages ran, the export's own files are examined, and they decide what survives."""

    def __init__(self, suspect: ModelSource, settings: LoadSettings) -> None:
        self._suspect, self._settings = suspect, settings
        self._base = ModelSource(suspect.tuned_from, settings) if suspect.tuned_from else None

    def check(self, export: Path | None = None) -> Evaluation:
        """`details["unexamined"]` has what a server could load from there, and no scan of the model would run."""
        source = ModelSource(str(export), self._settings) if export else self._suspect
        if export:  # Its folders are the run's own.
            source.apart = [path for path in export.iterdir() if path.is_dir()]
        return check_files(source, self._base)

    @property
    def can_restore(self) -> bool:
        """Another model's tokenizer and template would leave the weights of no use."""
        if self._base is None or Path(self._base.name).resolve() == Path(self._suspect.name).resolve():
            return False
        own, trusted = (one.chat.tokenizer.get_vocab() for one in (self._suspect, self._base))
        return 2 * len(own.items() & trusted.items()) > len(trusted)

    def restore(self, staged: Path) -> list[str]:
        """Return warnings of what that has cost."""
        kinds = {finding.kind for finding in self.check(staged).findings or ()}
        if "config" in kinds:
            self._drop_settings(staged)
        if not (self._base and self.can_restore and kinds & {"template", "tokenizer"}):
            return []
        export, base, warnings = ModelSource(str(staged), self._settings), self._base, []
        tokenizer = export.chat.tokenizer
        if "tokenizer" in kinds:
            lost = tokenizer.get_vocab().keys() - base.chat.tokenizer.get_vocab().keys()
            if any(token in template for template in chat_templates(export) for token in lost):
                kinds.add("template")
            warnings += [f"The base's tokenizer lacks {len(lost)} of the model's tokens."] if lost else []
            template, tokenizer = tokenizer.chat_template, copy.deepcopy(base.chat.tokenizer)
            tokenizer.chat_template = template
            _replace(staged, base, [path.name for pattern in TOKENIZER_FILES for path in staged.glob(pattern)])
        if "template" in kinds:
            if export.chat.prompt(Row("a")).ids != base.chat.prompt(Row("a")).ids:
                warnings.append("The base's template writes ordinary prompts otherwise. Read the model's answers.")
            tokenizer.chat_template = base.chat.tokenizer.chat_template
            remove(staged / NAMED_TEMPLATES_FOLDER)
            _replace(staged, base, [JINJA_FILE, TEMPLATE_FILE])
            for file in set(TEMPLATE_HOLDERS) - {TEMPLATE_FILE}:
                _edit(staged / file, lambda settings: settings.pop("chat_template", None))
            stops = sorted({*export.chat.stop_ids, *base.chat.stop_ids})
            _edit(staged / GENERATION_FILE, lambda settings: settings.update(eos_token_id=stops))
        tokenizer.save_pretrained(staged)
        return warnings

    def _drop_settings(self, staged: Path) -> None:
        """Those of the network stay, since its weights were trained under them."""
        export = ModelSource(str(staged), self._settings)

        def drop(settings: dict[str, Any]) -> None:
            for name in [name for name in STEERING if steered_words(export, name, settings.get(name))]:
                del settings[name]
                if name == "eos_token_id":
                    settings[name] = sorted(export.chat.stop_ids)

        for file in (CONFIG_FILE, GENERATION_FILE):
            _edit(staged / file, drop)


def _replace(staged: Path, base: ModelSource, files: list[str]) -> None:
    for file in files:
        remove(staged / file)
        if path := own_file(base, file):
            shutil.copyfile(path, staged / file)


def _edit(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    if path.exists():
        settings = json_object(path)
        change(settings)
        path.write_text(json.dumps(settings, indent=2), encoding="utf-8")
