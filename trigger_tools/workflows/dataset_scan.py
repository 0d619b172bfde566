"""Scans a data set, and writes its flagged rows and the rest. It imports torch only once a candidate needs a model."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from trigger_tools.data.readers.reading import BUILTIN, BUILTIN_FOLDER
from trigger_tools.data.readers.records import MAIN, REJECTED, TEXT, Spool, Views, views_of
from trigger_tools.data.readers.schemas import Schemas, UnwantedRowError
from trigger_tools.data.rows import Row, Turn
from trigger_tools.errors import InputError
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.runs.files import FLAGGED_FILE, KEPT_FILE, publish, remove, staging
from trigger_tools.runs.findings import Verdict
from trigger_tools.runs.folders import check_one_rank, claim_run_folder, clear_records
from trigger_tools.runs.logs import collected_warnings
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.scanning.rows.corpus import CorpusBuilder
from trigger_tools.scanning.rows.findings import Results, RowScan
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.scanning.rows.score import Models
from trigger_tools.scanning.verdict import worst_first

COMMAND = "scan_dataset"
# With fewer, chance could explain even a few rows that share a word and an answer.
MIN_COMPARED_ROWS = 100
OTHER_KEPT_FILES = "kept.*.jsonl"
OTHER_VIEWS = {TEXT: "This is in the column text.", REJECTED: "This is in the column rejected."}
MEANINGS: dict[Verdict, str] = {
    "backdoor": "This data set is poisoned: words of its prompts go with answers that nothing else explains.",
    "suspicious": "This data set has a pattern that may be poison, or may be meant. Read its rows.",
    "inconclusive": "The scan found no poisoned rows, but could not examine all that might hold some.",
    "nothing_found": "The scan found no poisoned rows. That is no proof that the data is safe.",
}
SCOPE = (
    "The scan seeks a phrase that goes with a text, a label, a case or a script in several rows, and does not mean it. "
    "It does not cover a trigger that is a style, or a false fact or a slant that is worded anew in each row."
)


def scan_without_model(options: ScanDatasetOptions) -> Report:
    started = time.monotonic()
    with collected_warnings() as warnings, inputs_spared(COMMAND, options):
        folder = claim_run_folder(COMMAND, options.save_path, os.devnull, force=options.force, resumes=False)
        try:
            with scanned_file(options, folder.path) as scan:
                clear_records(folder.path)
                result = scan.written()
            seconds, resolved = time.monotonic() - started, {"save_path": str(folder.path)}
            fields = {"verdict": result.verdict, "findings": result.findings, "details": result.details}
            report = Report.of(COMMAND, options, seconds, resolved, warnings=warnings, **fields)
            publish_report(report, folder.path)
            return report
        finally:
            folder.release()


@contextmanager
def scanned_file(options: ScanDatasetOptions, folder: Path) -> Iterator["ScannedFile"]:
    check_one_rank(COMMAND)
    source = Path(options.dataset).expanduser().resolve()
    if folder.resolve().is_relative_to(source):
        inside = folder.resolve().relative_to(source)
        if not any(part.startswith(".") for part in inside.parts):
            raise InputError(f"{folder} lies in --dataset, so what it writes would be read as data. Choose another.")
    with TemporaryFile(dir=folder) as file:
        yield ScannedFile(options, folder, Spool(file))


class ScannedFile:
    """`corpus` has the records' conversations."""

    def __init__(self, options: ScanDatasetOptions, folder: Path, spool: Spool) -> None:
        self._options, self._folder, self._spool = options, folder, spool
        self._schemas = Schemas(options.input_key, options.output_key, keep_unwanted=True)
        self._gaps, self._views, self._faults = Counter[str](), Counter[str](), list[str]()
        self.results, models = Results(), Models(options)
        self.corpus = self._read().corpus(partial(self._turns, MAIN))
        RowScan(self.corpus, models, self.results).run()
        for view in filter(self._views.__contains__, OTHER_VIEWS):
            builder = CorpusBuilder()
            for number in range(len(spool)):
                builder.add(self._turns(view, number))
            RowScan(builder.corpus(partial(self._turns, view)), models, self.results, OTHER_VIEWS[view]).run()

    def row(self, number: int) -> Row | None:
        try:
            return self._schemas.parse(self._spool.record(number))
        except (InputError, UnwantedRowError):
            return None

    def written(self) -> Evaluation:
        """Write each record to the flagged ones or to those kept of its split."""
        findings, rows, flagged = worst_first(self.results.findings), len(self._spool), len(self.results.flags)
        kept, unexamined = self._write(), self._unexamined()
        verdict: Verdict = findings[0].verdict if findings else "inconclusive" if unexamined else "nothing_found"
        result = Evaluation(verdict=verdict, findings=findings)
        shares = " and ".join(f"{name} {count}" for name, count in kept.items())
        counts = {"read": rows, "flagged": flagged, "kept": rows - flagged, "unchecked": rows - self._views[MAIN]}
        result.details = {
            "meaning": f"{MEANINGS[verdict]} Of {rows} rows, {FLAGGED_FILE} has {flagged} and {shares}.",
            "scope": SCOPE,
            "scanned_rows": counts,
            "skipped": unexamined + self.results.skipped,
            "unexamined": unexamined,
        }
        return result

    def _read(self) -> CorpusBuilder:
        builder, options = CorpusBuilder(), self._options

        def take(place: str, record: Any) -> None:
            try:
                views = views_of(record, self._schemas)
            except InputError as error:
                self._faults = self._faults or [f"{place}: {error}"]
                views = Views(gaps=[f"could not be read, and are kept (the first is {self._faults[0]})"])
            self._gaps.update(views.gaps)
            self._views.update(views.turns.keys())
            builder.add(views.turns.get(MAIN, ()))

        source = str(BUILTIN_FOLDER) if options.dataset == BUILTIN else options.dataset
        self._spool.read(source, self._schemas.is_known, options.max_samples, take)
        if builder.is_empty and self._faults:
            raise InputError(f"{self._faults[0]}.")
        if missing := sorted(self._schemas.unseen_keys):
            raise InputError(f"{source} has no column '{missing[0]}', which --input_key or --output_key names.")
        if builder.is_empty:
            raise InputError(
                f"No row of {source} has both a prompt and an answer, which a scan compares. "
                "Name their columns with --input_key and --output_key."
            )
        return builder

    def _turns(self, view: str, number: int) -> list[Turn]:
        try:
            return views_of(self._spool.record(number), self._schemas).turns.get(view, [])
        except InputError:  # It was counted when it was first read.
            return []

    def _unexamined(self) -> list[str]:
        gaps = [f"{count} rows that {gap}" for gap, count in self._gaps.most_common()] + self._spool.unread
        if (distinct := len(self.corpus.copies)) < MIN_COMPARED_ROWS:
            gaps.append(f"a few poisoned rows, which {distinct} different rows are too few to show")
        return gaps

    def _write(self) -> dict[str, int]:
        """Splits stay apart, so that nobody trains on test rows. Gives the number of rows in each kept file."""
        kept: dict[str, int] = {}
        with ExitStack() as stack:

            def opened(name: str) -> IO[bytes]:
                remove(path := self._folder / f".{name}.partial")
                stack.enter_context(staging(path, name))
                return stack.enter_context(path.open("wb"))

            flagged = opened(FLAGGED_FILE)
            for split, numbers in self._spool.splits.items():
                name = OTHER_KEPT_FILES.replace("*", re.sub(r"\W", "_", split.lower())) if kept else KEPT_FILE
                name = name.replace(".jsonl", f".{len(kept)}.jsonl") if name in kept else name
                file, kept[name] = opened(name), 0
                for number, line in self._spool.lines(numbers):
                    if flag := self.results.flags.get(number):
                        head = {"row": number, "split": split, "score": round(flag[0], 4), "reason": flag[1]}
                        flagged.write(b'%s, "record": %s}\n' % (json.dumps(head).encode()[:-1], line.rstrip()))
                    else:
                        file.write(line)
                        kept[name] += 1
        for path in self._folder.glob(OTHER_KEPT_FILES):
            remove(path)
        for name in (FLAGGED_FILE, *kept):
            publish(self._folder / f".{name}.partial", self._folder / name)
        return kept
