"""How an option is declared: its type, the stages that take it, and errors that name its flag."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from trigger_tools.errors import InputError

Chosen = TypeVar("Chosen", bound=BaseModel)


class Use(Flag):
    """What its field says of an option. A subclass that restates a field, for its default or its help, keeps this."""

    # It decides what a stage learns, measures or finds, so a finished one serves again only with the same value.
    # Models and data are not marked, since they are compared by their content.
    TRAINING = auto()
    MEASURING = auto()
    SCANNING = auto()
    ANY_RESULT = TRAINING | MEASURING | SCANNING
    # It says which model and task are meant, so whatever stage or command follows is given it.
    SUBJECT = auto()
    # A removal also gives it to the simulation that it starts.
    SIMULATION = auto()
    # A checkpoint goes on with another value of it. A change of any other option is refused.
    FREE_ON_RESUME = auto()
    # It names an input, which no run removes or overwrites. A run folder may lie within a model's folder.
    MODEL = auto()
    FILE = auto()
    FUNCTION = auto()
    # It is typed without its flag.
    POSITIONAL = auto()


def option(default: Any, description: str, use: Use | None = None, choices: Iterable[str] = (), **limits: Any) -> Any:
    """A field. `choices` are the names that it takes beside FILE.py:FUNCTION. With `...` as default, it is required."""
    extra: dict[str, Any] = {"use": use.value if use else 0, "choices": list(choices)}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def options_for(kind: type[BaseModel], use: Use) -> set[str]:
    """The names of those that have any of these uses."""
    owners = [owner for owner in kind.__mro__ if issubclass(owner, BaseModel)]
    fields = (pair for owner in owners for pair in owner.model_fields.items())
    return {name for name, field in fields if Use(declared(field).get("use", 0)) & use}


def declared(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def function_name(function: str | Callable[..., Any]) -> str:
    """What reports and messages call a function that was given by name, or from Python as it is."""
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else getattr(function, "func", type(function))
    return f"{named.__module__}:{named.__qualname__}"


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
CommaSeparated = Annotated[tuple[str, ...], BeforeValidator(_comma_separated), AfterValidator(_none_blank)]
Weights = Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(_comma_separated)]
NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
# No shell has expanded a path that comes from YAML or Python.
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Count = Annotated[int, Field(gt=0)]
Scheduler = Literal["constant", "constant_with_warmup", "linear", "cosine"]


def validated(kind: type[Chosen], values: Mapping[str, Any]) -> Chosen:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("; ".join(_explain(problem, kind) for problem in error.errors()) + ".") from error


def positional(kind: type[BaseModel]) -> list[str]:
    return sorted(options_for(kind, Use.POSITIONAL))


def typed_name(kind: type[BaseModel], name: str) -> str:
    return name.upper() if name in positional(kind) else f"--{name}"


def _explain(problem: Mapping[str, Any], kind: type[BaseModel]) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])
    typed = typed_name(kind, name)
    if problem["type"] == "missing":
        return f"{typed} is required"
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(name, kind.model_fields, n=1)
        return f"there is no option '{name}'" + "".join(f" (the nearest is '{other}')" for other in nearest)
    return f"{typed} {repr(problem['input'])[:100]}: {message[0].lower()}{message[1:]}"
