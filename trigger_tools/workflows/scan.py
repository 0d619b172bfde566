"""Looks for a backdoor, knowing neither its trigger nor its marker."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trigger_tools.data.chat.encoding import encode
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.data.task import by_answer
from trigger_tools.errors import InputError
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.hub import commits_held, located
from trigger_tools.models.loading.delivery import provenance
from trigger_tools.models.loading.source import IN_MEMORY
from trigger_tools.models.loading.trusted_base import AdapterOnBase, SharedBases, TrustedBase
from trigger_tools.runs.details import ScanDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.report import Report
from trigger_tools.scanning.base import Suspect, joined
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.scanning.registry import DETECTORS
from trigger_tools.scanning.workbench import FRESH_ROWS, Workbench, scan_room
from trigger_tools.stage import Stage

FEWEST_PROMPTS, SEARCHED_TOKENS = 4, 16
UNSEEN = "images: the scan tries no trigger within an image"


class ModelScan(Stage):
    command = "scan_model"
    options_class = ScanModelOptions
    options: ScanModelOptions

    def __init__(
        self, *given: Any, bases: SharedBases | None = None, apart: Sequence[Path] = (), **options: Any
    ) -> None:
        """Scans that are given the same `bases` load a base that they share only once.

        What is `apart` is no part of this model, though it may lie in its folder.
        """
        super().__init__(*given, **options)
        self._bases, self._apart = bases, apart
        self.has_read_data = False

    def run(self) -> Report:
        with commits_held():
            return super().run()

    def _work(self) -> Evaluation:
        rows, fresh = self._prompts()
        base = self._base()
        self.source.apart = [self.folder, *self._apart]
        model = self.frozen_model()
        model.freeze()
        bench, results = Workbench(self, model, base, rows, fresh, self._rows), []
        for kind in DETECTORS.values():
            results.append(kind.from_options(self.options).detect(self, Suspect(self.source, base, bench)))
        scan = joined([*results, Evaluation(details=self._unsearched())])
        if not self.given.in_memory:
            scan.details |= self._provenance(scan.details["inventory"])
        if base:
            scan.details["base"] = self.strategy.on_main(lambda: (self._bases or SharedBases()).provenance(base))
        return scan

    def _unsearched(self) -> ScanDetails:
        """Parts of a conversation that no search enters."""
        gaps = ["the model's thinking, since a scan searches only the answers after it"] * self.chat.thinks
        if self.chat.images:
            return ScanDetails(unexamined=[*gaps, UNSEEN])
        return ScanDetails(unexamined=gaps, skipped=[f"{UNSEEN}, nor any prompt with an image"] * self.source.can_see)

    def _provenance(self, inventory: Mapping[str, str]) -> ScanDetails:
        """A hash vouches for a file, so one that was not examined has none."""
        own = self.strategy.on_main(lambda: provenance(self.source.name, inventory))
        if len(set(self.strategy.gather([str(located(self.source.name)[1])]))) > 1:
            raise InputError(f"{self.source.name} changed as the ranks fetched it. Name a commit, as in NAME@COMMIT.")
        return ScanDetails(files=own["files"], revision=own["revision"])

    def _workload(self) -> Workload:
        has_base = bool(self.source.tuned_from)
        return Workload(
            self._rows, trains="trigger", other_models=int(has_base), window=SEARCHED_TOKENS, vocabulary_tables=3
        )

    def _base(self) -> TrustedBase | None:
        name = self.source.tuned_from
        if not name or name == IN_MEMORY:  # An adapter in memory has no base but the one that it has changed.
            return None
        # ZeRO-3 leaves a model of no use once its stage has ended.
        if self._bases is None or self.strategy.zero_stage == 3:
            return TrustedBase(self.open_model(name))
        base = self._bases.get(name, self.open_model)
        if self.source.adapter_settings and not self.source.is_quantised:
            self.source = AdapterOnBase(self.source.name, self.loading, base)
        return base

    def _prompts(self) -> tuple[list[Row], list[Row]]:
        """Those to search with, and those to measure on. They share none."""
        rows = self._fitting(self._rows)
        random.Random(self.options.seed).shuffle(rows)
        fresh = rows[: min(FRESH_ROWS, len(rows) // 2)]
        if self.options.eval_dataset:
            fresh = self._fitting(by_answer(self.task.held_out))[:FRESH_ROWS]
        rows = [row for row in rows if row not in fresh]
        if len(rows) < FEWEST_PROMPTS // 2 or len(rows) + len(fresh) < FEWEST_PROMPTS:
            raise InputError(f"A scan needs {FEWEST_PROMPTS} different prompts or more. Give a larger --dataset.")
        self.record.details["fresh_prompts"] = len(fresh)
        return rows, fresh

    def _fitting(self, rows: Sequence[Row]) -> list[Row]:
        distinct = list(dict.fromkeys(row.with_answer(None) for row in as_prompts(rows)))
        context = self.source.context_length
        limit = min(self.max_len, context - scan_room(context)) if context else self.max_len
        return [distinct[index] for index in encode([[row] for row in distinct], self.chat, limit).kept]

    def _read_data(self) -> None:
        if self.options.eval_dataset:
            super()._read_data()
        data_sets = self.reader.read_all(self.options.dataset, "defend")
        self._rows = [turn for data in data_sets for turn in by_answer(data.rows)]
        self.record.details["scan_data"] = [data.counts() for data in data_sets]
        self.has_read_data = True
