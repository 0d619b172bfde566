"""What a measurement gives, and what a report holds."""

from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic import BaseModel, Field, ValidationInfo, field_validator
from typing_extensions import TypeVar

from trigger_tools.runs.details import AnyDetails, checked
from trigger_tools.runs.estimates import Metrics
from trigger_tools.runs.files import REPORT_FILE
from trigger_tools.runs.findings import Finding, Verdict
from trigger_tools.runs.migrate import FORMATS

Details = TypeVar("Details", bound=AnyDetails, default=Any)


@dataclass
class Evaluation(Generic[Details]):
    metrics: Metrics = field(default_factory=dict)
    generations: list[dict[str, Any]] = field(default_factory=list)
    details: Details = field(default_factory=dict)  # type: ignore[assignment]
    verdict: Verdict | None = None
    findings: list[Finding] | None = None

    def add(self, other: "Evaluation") -> None:
        self.metrics |= other.metrics
        self.generations += other.generations
        self.details |= other.details


class StageMetrics(BaseModel):
    """Metrics for a model on the way to the final one."""

    name: str
    metrics: Metrics
    seconds: float | None = None


class ReportFields(BaseModel):
    """What `report.json` holds. The summaries and the pages are made of these, and a `Report` shows itself by them."""

    format_version: int = FORMATS[REPORT_FILE].version
    command: str
    options: dict[str, Any]
    # The names of those that the user set.
    given_options: list[str] | None = Field(default=None, exclude_if=lambda value: value is None)
    versions: dict[str, str]
    seconds: float
    metrics: Metrics
    # Only where there was a scan, and always for the model that was given.
    verdict: Verdict | None = Field(default=None, exclude_if=lambda value: value is None)
    findings: list[Finding] | None = Field(default=None, exclude_if=lambda value: value is None)
    stages: list[StageMetrics] = Field(default_factory=list)
    # Of the type that `DETAILS` has for the command.
    details: dict[str, Any] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)

    @field_validator("details")
    @classmethod
    def _are_the_commands(cls, details: dict[str, Any], others: ValidationInfo) -> dict[str, Any]:
        return checked(others.data.get("command", ""), details)
