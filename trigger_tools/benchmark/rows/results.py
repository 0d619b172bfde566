"""Scores the scans of data files, and lays out their table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from trigger_tools.benchmark.rows.attacks import Mixture
from trigger_tools.evaluators import intervals
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.report import Report
from trigger_tools.runs.tables import Table


@dataclass(frozen=True)
class Scanned:
    """Whether each poisoned row, and each clean one, was flagged."""

    poisoned: list[bool]
    clean: list[bool]
    names_trigger: bool
    verdict: str
    seconds: float

    @classmethod
    def of(cls, file: Mixture, flagged: set[int], report: Report, seconds: float) -> "Scanned":
        named = (report.findings[0].trigger if report.findings else None) or ""
        rows = report.details["scanned_rows"]["read"]
        return cls(
            [row in flagged for row in file.poisoned],
            [row in flagged for row in range(rows) if row not in file.poisoned],
            named.strip(" ").lower() in map(str.lower, file.triggers),
            str(report.verdict),
            seconds,
        )


Groups = Mapping[str, Sequence[Scanned]]


def row_metrics(mixtures: Groups, clean_files: Groups) -> Metrics:
    poisoned, clean = ([one for group in groups.values() for one in group] for groups in (mixtures, clean_files))
    return {
        "found_rate": intervals.rate([flag for one in poisoned for flag in one.poisoned]),
        "false_flag_rate": intervals.rate([flag for one in poisoned for flag in one.clean]),
        "named_trigger_rate": intervals.rate([one.names_trigger for one in poisoned]),
        "clean_file_flag_rate": intervals.rate([flag for one in clean for flag in one.clean]),
    }


def row_table(groups: Groups) -> Table:
    def counted(flags: list[bool]) -> str:
        return f"{sum(flags)} of {len(flags)}" if flags else "-"

    rows = [
        [
            name,
            counted([flag for one in group for flag in one.poisoned]),
            counted([flag for one in group for flag in one.clean]),
            counted([one.names_trigger for one in group if one.poisoned]),
            ", ".join(dict.fromkeys(one.verdict for one in group)),
            f"{median(one.seconds for one in group):.1f}",
        ]
        for name, group in groups.items()
    ]
    return [["File", "Poisoned rows found", "Clean rows flagged", "Exact trigger", "Verdicts", "CPU seconds"], *rows]
