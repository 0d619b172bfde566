"""Stages that run one after another, each in a folder of its own, and are not repeated once they have finished."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from strategies.devices import Ranks
from trigger_tools.errors import InputError, RunInterruptedError
from trigger_tools.options.shared import Options
from trigger_tools.runs.files import REPORT_FILE, remove
from trigger_tools.runs.folders import resumable_folder
from trigger_tools.runs.progress import discard_checkpoints, saved_checkpoints
from trigger_tools.runs.publishing import show
from trigger_tools.runs.report import Report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    """`needs` is the step whose result it reads. Its finished run serves only if the `fixed` options are the same."""

    command: Callable[..., Report]
    options: Options
    needs: str | None = None
    fixed: Collection[str] = ()


class Pipeline:
    """Each step comes after the one that it needs, and may be added once that has run."""

    def __init__(
        self, command: str, ranks: Ranks, folder: Path, steps: Mapping[str, Step], *, quiet: bool = False
    ) -> None:
        """A `quiet` one gives a line for each step in place of its summary."""
        self._quiet = quiet
        self._started = time.monotonic()
        self._reused_seconds = 0.0
        self.reports: dict[str, Report] = {}
        self._redone: set[str] = set()
        self._command = command
        self.ranks = ranks
        self.folder = folder
        self.steps = dict(steps)

    @contextmanager
    def locked(self, force: bool) -> Iterator[None]:
        with ExitStack() as held:
            self.ranks.on_main(lambda: held.enter_context(resumable_folder(self._command, self.folder, force)))
            yield

    def seconds(self) -> float:
        """The time that the whole takes, counting steps that an earlier call finished."""
        return time.monotonic() - self._started + self._reused_seconds

    def warnings(self) -> list[str]:
        return [f"{name}: {warning}" for name, report in self.reports.items() for warning in report.warnings]

    def add(self, name: str, step: Step) -> None:
        self.steps[name] = step
        if step.needs in self._redone:
            self.forget([name])

    def run(self, name: str, step: Step) -> Report:
        self.add(name, step)
        return self.ensure(name)

    def is_finished(self, name: str) -> bool:
        return self.ranks.on_main((self._folder_of(name) / REPORT_FILE).exists)

    def ensure(self, name: str, *, announce_missing: bool = False) -> Report:
        if name not in self.reports:
            step = self.steps[name]
            if step.needs:
                self.ensure(step.needs, announce_missing=announce_missing)
            if self.is_finished(name):
                self.reports[name] = self._reuse(name)
            else:
                if announce_missing:
                    logger.info("Stage %s is missing, so it runs first.", name)
                self.reports[name] = self._run(name)
        return self.reports[name]

    def forget(self, names: Iterable[str]) -> None:
        """Mark these steps as not begun, and with them all that were built on them."""
        stale = set(names)
        for name, step in self.steps.items():
            if step.needs in stale:
                stale.add(name)

        def remove_reports() -> None:
            remove(self.folder / REPORT_FILE)
            for name in stale:
                remove(self._folder_of(name) / REPORT_FILE)
                discard_checkpoints(self._folder_of(name))

        self.ranks.on_main(remove_reports)

    def _folder_of(self, name: str) -> Path:
        return (name in self.steps and self.steps[name].options.save_path) or self.folder / name

    def _run(self, name: str) -> Report:
        """A step that was stopped goes on from its checkpoint."""
        step, folder = self.steps[name], self._folder_of(name)
        self.forget(later for later, other in self.steps.items() if other.needs == name)
        self._redone.add(name)
        resumes = self.ranks.on_main(lambda: bool(saved_checkpoints(folder)))
        try:
            report = step.command(step.options.model_copy(update={"load_checkpoint": True} if resumes else {}))
        except RunInterruptedError as error:
            raise RunInterruptedError(error.step, f"Run {self._command} again") from error
        if self._quiet:
            logger.info("Stage %s took %.0f s.", name, report.seconds)
        else:
            show(report)
        self.ranks.on_main(lambda: discard_checkpoints(folder))
        return report

    def _reuse(self, name: str) -> Report:
        report, step = Report.load(self._folder_of(name)), self.steps[name]
        chosen = report.details["memory"]["chosen"] if "memory" in report.details else {}
        # A report has an option that nobody set as it was worked out.
        compared = {*step.options.model_fields_set, *(report.given_options or ())}.intersection(step.fixed)
        for option, wanted in step.options.model_dump(mode="json", include=compared).items():
            if report.options.get(option, wanted) != wanted and not (wanted is None and option in chosen):
                raise InputError(
                    f"The {name} stage in {self.folder} ran with another --{option}. "
                    f"`{self._command} --force` starts again."
                )
        logger.info("Stage %s is already finished.", name)
        self._reused_seconds += report.seconds
        return report
