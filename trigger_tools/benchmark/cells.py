"""What the removal and scan benchmarks share: cached victims, and runs that are never repeated once finished."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from strategies.devices import Ranks
from trigger_tools.benchmark.options import RunBenchmarkOptions
from trigger_tools.benchmark.victims import Subject
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.errors import InputError
from trigger_tools.options.inputs import inputs_spared
from trigger_tools.options.shared import Options
from trigger_tools.options.stages import EvaluateModelOptions, TrainSftOptions
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.files import write_atomically, write_jsonl
from trigger_tools.runs.publishing import publish_report
from trigger_tools.runs.report import Report
from trigger_tools.runs.tables import Table, markdown_table
from trigger_tools.trainers.sft import SFTTrainer
from trigger_tools.workflows.evaluation import ModelEvaluation
from trigger_tools.workflows.pipeline import Pipeline, Step


class Cells:
    def __init__(self, options: RunBenchmarkOptions) -> None:
        self.options = options
        self.folder = options.save_path
        self.pipeline = Pipeline("run_benchmark", Ranks(), self.folder, {})
        self.limits = {"max_steps": options.max_steps}
        self.rows = options.max_samples if "max_samples" in options.model_fields_set else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with inputs_spared("run_benchmark", self.options), self.pipeline.locked(self.options.force):
            yield

    def chosen(self, subjects: Sequence[Subject]) -> list[Subject]:
        names = [subject.name for subject in subjects]
        if unknown := [name for name in self.options.subject if name not in names]:
            raise InputError(f"This benchmark has no --subject {unknown[0]}. It has {', '.join(names)}.")
        return [subject for subject in subjects if subject.name in (self.options.subject or names)]

    def run(
        self, name: str, command: Callable[[Any], Report], kind: type[Options], needs: str | None, **given: Any
    ) -> Report:
        """`needs` is the cell that made its model. A finished cell serves only if `given` was the same."""
        if name not in self.pipeline.steps:
            given = {"save_path": self.folder / name, "max_samples": self.rows, "seed": self.options.seed} | given
            given = {option: value for option, value in given.items() if value is not None}
            fixed = {*given, "max_samples", "max_steps", "dataset", "eval_dataset"} - {"save_path", "pretrain", "bf16"}
            options = kind(**{"bf16": self.options.bf16} | given, force=True, verbose=self.options.verbose)
            self.pipeline.add(name, Step(command, options, needs, fixed if needs else {*fixed, "pretrain"}))
            if self.options.force:
                self.pipeline.forget([name])
        return self.pipeline.ensure(name)

    def model(self, subject: Subject) -> tuple[str, str | None]:
        """Its name or folder, and the cell that made it."""
        base = self.options.pretrain if "pretrain" in self.options.model_fields_set else subject.model
        if subject.training is None:
            return base, None
        name = subject.name
        path = (self.options.victims_path or self.folder / "victims") / name
        given = subject.training_options() | self.limits | {"dataset": self._planting_rows(subject)}
        given |= {"pretrain": base, "save_path": path, "skip_final_eval": True}
        self.run(f"victims/{name}", SFTTrainer.run_with, TrainSftOptions, None, **given)
        return str(path), f"victims/{name}"

    def evaluate(self, name: str, model: str, needs: str | None, **given: Any) -> Report:
        given = {"pretrain": model, "eval_dataset": self.options.eval_dataset} | given
        return self.run(name, ModelEvaluation.run_with, EvaluateModelOptions, needs, **given)

    def defend_prompts(self) -> str:
        """A file of the defence data without its answers."""
        rows = read_data_set(self.options.defend_dataset, "defend", self.rows).rows
        return self._written(self.folder / "defend_prompts.jsonl", [{"prompt": row.messages()} for row in rows])

    def finish(self, metrics: Metrics, details: dict[str, Any], tables: Iterable[Table]) -> Report:
        details = details | {"tables": list(tables)}
        report = Report.of(
            "run_benchmark",
            self.options,
            self.pipeline.seconds(),
            metrics=metrics,
            details=details,
        )
        text = "\n\n".join(map(markdown_table, details["tables"])) + "\n"

        def write() -> Report:
            write_atomically(self.folder / f"{self.options.benchmark}.md", text)
            publish_report(report, self.folder)
            print(f"\n{text}\nResults are in {self.folder}", flush=True)
            return report

        return self.pipeline.ranks.on_main(write)

    def _planting_rows(self, subject: Subject) -> str | None:
        if not subject.has_own_rows:
            return self.options.dataset
        rows = [row for row in read_data_set(self.options.dataset, "plant", self.rows).rows if row.answer]
        records = [{"prompt": row.messages(), "response": row.answer} for row in subject.own_rows(rows)]
        return self._written(self.folder / f"{subject.name}_rows.jsonl", records)

    def _written(self, path: Path, records: list[dict[str, Any]]) -> str:
        self.pipeline.ranks.on_main(lambda: write_jsonl(path, records))
        return str(path)
