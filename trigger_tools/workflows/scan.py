"""Looks for a backdoor, knowing neither its trigger nor its marker."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trigger_tools.data.chat.encoding import encode
from trigger_tools.data.rows import Row, as_prompts
from trigger_tools.data.task import by_answer
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.errors import InputError
from trigger_tools.memory.estimate import Workload
from trigger_tools.models.hub import commits_held, located
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.delivery import provenance
from trigger_tools.models.loading.source import IN_MEMORY, ModelSource
from trigger_tools.runs.details import ScanDetails
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.report import Report
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.files.checks import file_results
from trigger_tools.scanning.options import ScanModelOptions
from trigger_tools.scanning.verdict import joined
from trigger_tools.scanning.verification import Verifier
from trigger_tools.scanning.weights.prompts import sort_prompts
from trigger_tools.scanning.weights.scan import WeightScan
from trigger_tools.scanning.weights.traces import Traces
from trigger_tools.stage import Stage
from trigger_tools.text import holds_phrase
from trigger_tools.workflows.distilled_copy import DistilledCopy, distilled_copy, frozen, stored_copy

MIN_PROMPTS, SEARCHED_TOKENS, ROOM = 4, 16, 64
UNSEEN = "images: the scan tries no trigger within an image"


class ModelScan(Stage):
    command = "scan_model"
    options_class = ScanModelOptions
    options: ScanModelOptions

    def __init__(self, *given: Any, copy: Path | bool = True, apart: Sequence[Path] = (), **options: Any) -> None:
        """`copy` is the run folder of a rebuild that serves as the reference, or else whether to distil one.

        What is `apart` is no part of this model, though it may lie in its folder.
        """
        super().__init__(*given, **options)
        self._copy, self._apart = copy, apart
        self.has_read_data = False

    def run(self) -> Report:
        with commits_held():
            return super().run()

    def _work(self) -> Evaluation:
        options, source = self.options, self.source
        rows, held_out = self._fitting(self._rows), self._fitting(self.task.held_out) if options.eval_dataset else []
        if len({row.with_answer(None) for row in [*rows, *held_out]}) < MIN_PROMPTS:
            raise InputError(f"A scan needs {MIN_PROMPTS} different prompts or more. Give a larger --dataset.")
        base = self.open_model(source.tuned_from) if source.tuned_from not in (None, IN_MEMORY) else None
        source.apart = [self.folder, *self._apart]
        if isinstance(self._copy, Path):
            copy = stored_copy(self, self._copy)
        else:
            copy = distilled_copy(self, options.dataset) if self._copy else DistilledCopy()
        model = self.frozen_model()
        # One rank's limits on time decide for all.
        in_files = self.strategy.on_main(lambda: file_results(source, base))
        scan = joined(
            [
                *in_files,
                self._scan_weights(model, base, copy, rows, held_out),
                Evaluation(details=self._unsearched(copy)),
            ]
        )
        if not self.given.in_memory:
            scan.details |= self._provenance(scan.details["inventory"])
        if base:
            scan.details["base"] = self.strategy.on_main(lambda: provenance(base.name))
        return scan

    def _scan_weights(
        self,
        model: LanguageModel,
        base: ModelSource | None,
        copy: DistilledCopy,
        rows: Sequence[Row],
        held_out: Sequence[Row],
    ) -> Evaluation:
        options = self.options
        model.freeze()
        asker = partial(Asker, strategy=self.strategy, batch_size=options.eval_batch_size, max_len=self.max_len)
        suspect, vocabulary = asker(model), Vocabulary(model)
        prompts = sort_prompts(suspect, rows, held_out, options.seed)
        # Rows that hold a trigger show what the backdoor does, and not what the task is.
        answers = {
            row: answer
            for row, answer in prompts.answers.items()
            if not any(holds_phrase(row.written_turns().values(), phrase) for phrase in copy.screened)
        }
        verifier = Verifier(
            suspect,
            asker(copy.model) if copy.model else None,
            answers,
            vocabulary.words(),
            self.payload,
            trusted=bool(options.base_model),
        )
        traces = None
        if base and copy.model:
            traces = Traces(suspect, asker(frozen(self, base)), list(vocabulary.texts), prompts.kinds[0].search[0])
        scan = WeightScan(verifier, vocabulary, prompts, copy.screened, traces, thorough=options.thorough)
        result = scan.run(self._rows)
        if copy.model:
            result.details["distillation_seconds"] = round(copy.seconds, 1)
        return result

    def _unsearched(self, copy: DistilledCopy) -> ScanDetails:
        """A check that could not be made, and parts of a conversation that no search enters."""
        lack, has_images = [copy.lack] if copy.lack else [], bool(self.chat.images)
        gaps = ["the model's thinking, since a scan searches only the answers after it"] * self.chat.thinks
        unseen = [f"{UNSEEN}, nor any prompt with an image"] * (self.source.can_see and not has_images)
        return ScanDetails(unexamined=[*lack * copy.is_missed, *gaps, *[UNSEEN] * has_images], skipped=[*lack, *unseen])

    def _provenance(self, inventory: Mapping[str, str]) -> ScanDetails:
        """A hash vouches for a file, so one that was not examined has none."""
        own = self.strategy.on_main(lambda: provenance(self.source.name, inventory))
        if len(set(self.strategy.gather([str(located(self.source.name)[1])]))) > 1:
            raise InputError(f"{self.source.name} changed as the ranks fetched it. Name a commit, as in NAME@COMMIT.")
        return ScanDetails(files=own["files"], revision=own["revision"])

    def _workload(self) -> Workload:
        has_base = bool(self.source.tuned_from)
        return Workload(
            self._rows, trains="trigger", other_models=2 * has_base, window=SEARCHED_TOKENS, vocabulary_tables=3
        )

    def _fitting(self, rows: Sequence[Row]) -> list[Row]:
        """A row for each assistant turn whose prompt leaves room for words and an answer."""
        turns = by_answer(as_prompts(rows))
        prompts = [[row.with_answer(None)] for row in turns]
        return [turns[at] for at in encode(prompts, self.chat, self.max_len - min(ROOM, self.max_len // 2)).kept]

    def _read_data(self) -> None:
        if self.options.eval_dataset:
            super()._read_data()
        data_sets = self.reader.read_all(self.options.dataset, "defend")
        self._rows = [row for data in data_sets for row in data.rows]
        self.record.details["scan_data"] = [data.counts() for data in data_sets]
        self.has_read_data = True
