"""The types of option that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _comma_separated(value: Any) -> Any:
    """OpenRLHF's users type a,b where a list is meant. A path that exists keeps its commas."""
    items = [value] if isinstance(value, str | Path | float | int) else value or ()
    texts = [str(item) for item in items]
    return [part.strip() for text in texts for part in ([text] if os.path.exists(text) else text.split(","))]  # noqa: PTH110


def _none_blank(texts: tuple[str, ...]) -> tuple[str, ...]:
    if not all(text.strip() for text in texts):
        raise ValueError("must not be blank")
    return texts


def _usable_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            if re.search(pattern, ""):
                raise ValueError("matches even an empty answer")
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from error
    return patterns


Texts = Annotated[tuple[str, ...], BeforeValidator(as_list), AfterValidator(_none_blank)]
Regexes = Annotated[Texts, AfterValidator(_usable_patterns)]
SystemPrompt = Annotated[str | None, Field(min_length=1, description="the system turn of rows that have none")]
CommaSeparated = Annotated[tuple[str, ...], BeforeValidator(_comma_separated), AfterValidator(_none_blank)]
Weights = Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(_comma_separated)]
NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
# No shell has expanded a path that comes from YAML or Python.
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Count = Annotated[int, Field(gt=0)]
LearningRate = Annotated[float, Field(ge=0, description="peak learning rate")]
BatchSize = Annotated[Count, Field(description="rows in one optimiser step, over all ranks")]
Scheduler = Annotated[
    Literal["constant", "constant_with_warmup", "linear", "cosine"],
    Field(description="all but constant warm up over the first 5% of the steps"),
]
POSITIONAL: dict[str, Any] = {"positional": True}
