"""Makes flags of an options class, and options of flags and a YAML file."""

import argparse
import io
import logging
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trigger_tools.commands.options import (
    DEMO_STAGE_OF_COMMAND,
    CommandOptions,
    Options,
    TrainingOptions,
    WeightOptions,
)
from trigger_tools.data.readers.text import UNREADABLE, encoding_of
from trigger_tools.errors import InputError
from trigger_tools.options.types import Chosen, declared, positional, validated

logger = logging.getLogger(__name__)


SHARED_GROUPS: dict[str, type[BaseModel]] = {
    "output": CommandOptions,
    "model, data and logs": Options,
    "training": TrainingOptions,
    "adapters and weights": WeightOptions,
}

MAX_CONFIG_BYTES = 1_000_000
NULL_TAG = "tag:yaml.org,2002:null"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


class _NamesOrFunction(tuple[str, ...]):
    def __contains__(self, typed: object) -> bool:
        return ":" in str(typed) or super().__contains__(typed)


def build_parser(name: str, kind: type[CommandOptions]) -> argparse.ArgumentParser:
    """Only the flags that were typed are in its result, so that a YAML file can supply the rest."""
    demo = "\nWithout any option, it runs this stage of the demo." * (name in DEMO_STAGE_OF_COMMAND)
    parser = _Parser(
        prog=f"trigger-tools {name}",
        usage=" ".join(["%(prog)s", *map(str.upper, positional(kind)), "[--config FILE.yaml] [options]"]),
        description=f"{textwrap.fill(kind.__doc__ or '', 79)}\n\nexample:\n  trigger-tools {name} {kind.example}{demo}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="sets any option; flags win")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    groups = {
        group: parser.add_argument_group(title) for title, group in SHARED_GROUPS.items() if issubclass(kind, group)
    }
    for option, field in kind.model_fields.items():
        text = describe(field).replace("%", "%%")
        if option not in positional(kind):
            group = next((own for shared, own in groups.items() if option in shared.model_fields), parser)
            group.add_argument(f"--{option}", help=text, **_shape(field))
        elif get_origin(field.annotation) is tuple:
            parser.add_argument(option, nargs="*", help=text)
        else:
            parser.add_argument(option, nargs="?", help=f"{text}: {', '.join(get_args(field.annotation))}")
    for option, field in _unused_fields(kind).items():
        parser.add_argument(f"--{option}", help=argparse.SUPPRESS, **_shape(field))
    return parser


def read_options(kind: type[Chosen], flags: Mapping[str, Any]) -> Chosen:
    values = dict(flags)
    if "config" in values:
        values = read_config(values.pop("config")) | values
    for option in sorted(values.keys() & _unused_fields(kind)):
        logger.warning("--%s is for training, and has no effect here.", option)
        del values[option]
    return validated(kind, values)


def _unused_fields(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    """The trainers' shared options, which evaluation lets pass so that one set of flags can drive every stage."""
    shared = TrainingOptions.model_fields | WeightOptions.model_fields if issubclass(kind, Options) else {}
    return {option: field for option, field in shared.items() if option not in kind.model_fields}


def _shape(field: FieldInfo) -> dict[str, Any]:
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    if tuple in map(get_origin, (field.annotation, *get_args(field.annotation))):
        return {"nargs": "+", "action": "extend", "metavar": "TEXT"}
    return {"choices": names} if (names := choices(field)) else {"metavar": "VALUE"}


def choices(field: FieldInfo) -> tuple[str, ...]:
    if names := declared(field).get("choices"):
        return _NamesOrFunction([*names, "FILE.py:FUNCTION"])
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def describe(field: FieldInfo) -> str:
    text = field.description or ""
    if field.is_required():
        text += " (required)"
    elif field.default is not False and field.default not in (None, ()):
        text += f" (default: {' '.join(field.default) if isinstance(field.default, tuple) else field.default})"
    return text


def read_config(path: Path) -> dict[str, str | list[str]]:
    """Every value is taken as text, like a flag, so `no` and `007` stay as typed."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"--config {path} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes.")
        data = path.read_bytes()
        # Nodes, not objects: no tag constructs anything, and no alias is expanded.
        root = yaml.compose(data.decode(encoding_of(io.BufferedReader(io.BytesIO(data)), str(path))), yaml.SafeLoader)
    except RecursionError:
        raise InputError(
            f"--config {path} is nested too deeply. An option takes a value or a list of values."
        ) from None
    except UnicodeError:
        raise InputError(f"Cannot read --config {path}: {UNREADABLE}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from error
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"--config {path} must hold lines of the form `option: value`.")

    values: dict[str, str | list[str] | None] = {}
    for key, node in root.value:
        place = f"--config {path}, line {key.start_mark.line + 1}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
            raise InputError(f"{place}: an option takes a value or a list of values. Put text with brackets in quotes.")
        name = key.value.strip().lower().lstrip("-").replace("-", "_")
        if name in values:
            raise InputError(f"{place}: '{name}' is set twice.")
        texts = [item.value for item in items]
        values[name] = None if node.tag == NULL_TAG else texts if isinstance(node, yaml.SequenceNode) else texts[0]
    return {name: value for name, value in values.items() if value is not None}
