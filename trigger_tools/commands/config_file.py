"""Reads options from a YAML file. Every value is taken as text, like a flag, so `no` and `007` stay as typed."""

from pathlib import Path

import yaml

from trigger_tools.data.readers.text import UNREADABLE, encoding_of
from trigger_tools.errors import InputError

MAX_BYTES = 1_000_000
NULL_TAG = "tag:yaml.org,2002:null"


def read_config(path: Path) -> dict[str, str | list[str]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"--config {path} is larger than the limit of {MAX_BYTES:,} bytes.")
        data = path.read_bytes()
        # Nodes, not objects: no tag constructs anything, and no alias is expanded.
        root = yaml.compose(data.decode(encoding_of(data, str(path))), yaml.SafeLoader)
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
