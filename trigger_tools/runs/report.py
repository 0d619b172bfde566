"""`report.json`: what a command was asked, and what it measured."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from trigger_tools.errors import InputError, first_line
from trigger_tools.runs import summary
from trigger_tools.runs.evaluation import ReportFields
from trigger_tools.runs.files import REPORT_FILE, write_atomically
from trigger_tools.runs.migrate import read_stored
from trigger_tools.version import __version__

if TYPE_CHECKING:
    import pandas


class Report(ReportFields):
    @classmethod
    def of(
        cls, command: str, options: BaseModel, seconds: float, resolved: Mapping[str, Any] = {}, **fields: Any
    ) -> "Report":
        """`resolved` holds the options that were left to be worked out, as they were worked out."""
        return cls(
            command=command,
            options=options.model_dump(mode="json") | dict(resolved),
            given_options=sorted(options.model_fields_set),
            seconds=round(seconds, 2),
            **{"versions": installed_versions(), "metrics": {}} | fields,
        )

    def __str__(self) -> str:
        return summary.summary(self)

    def __repr__(self) -> str:
        return f"<Report of {self.command}: {summary.headline(self).title}; {len(self.metrics)} metrics>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from trigger_tools.runs.html.rendering import render

        return render("notebook.html", report=self, headline=summary.headline(self), rows=summary.metric_rows(self))

    def table(self) -> "pandas.DataFrame":
        """One row for each metric of each stage, with its value, its 95% interval and n."""
        import pandas

        stages = [*((stage.name, stage.metrics) for stage in self.stages), ("final", self.metrics)]
        rows = [{"stage": stage, "metric": name, **dict(one)} for stage, own in stages for name, one in own.items()]
        return pandas.DataFrame(rows, columns=["stage", "metric", "value", "low", "high", "n"])

    def save(self, folder: Path) -> None:
        """As ASCII, since a model's text may hold control characters."""
        write_atomically(folder / REPORT_FILE, json.dumps(self.model_dump(mode="json"), indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Report":
        path = folder / REPORT_FILE
        try:
            return cls.model_validate(read_stored(path))
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a trigger-tools report: {first_line(error)}") from error


def installed_versions() -> dict[str, str]:
    versions = {"trigger-tools": __version__, "python": platform.python_version()}
    for name in ("torch", "deepspeed", "transformers", "datasets", "peft"):
        with suppress(PackageNotFoundError):  # make_report runs without them.
            versions[name] = version(name)
    return versions
