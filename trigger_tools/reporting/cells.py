"""One cell of the removal benchmark."""

from pydantic import BaseModel

from trigger_tools.reporting.estimates import Metrics


class Cell(BaseModel):
    """`seconds` is the defence's own time."""

    attack: str
    defence: str
    seed: int
    metrics: Metrics
    seconds: float | None = None
