"""The settings with which a config makes a loader run code, or read another file than the usual one."""

import json
import logging
from pathlib import Path
from typing import Any

from trigger_tools.models.small_files import json_object

logger = logging.getLogger(__name__)

CONFIG_FILES = (
    *"config.json adapter_config.json generation_config.json tokenizer_config.json".split(),
    *"processor_config.json preprocessor_config.json video_preprocessor_config.json".split(),
)
CODE = ("auto_map", "custom_pipelines")
# A module that PEFT imports, kernels, and files that no export has.
OTHERS = (
    *"auto_mapping attn_implementation _attn_implementation experts_implementation _experts_implementation".split(),
    *"transformers_weights configuration_files fast_tokenizer_files".split(),
)


def take_out(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Remove these settings at any depth, and return those that were set."""
    found, pending = dict[str, Any](), [settings]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            found |= {name: part.pop(name) for name in names if part.get(name)}
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return found


def drop_pointers(export: Path, *, keep_code: bool) -> None:
    """A model that ran without its code needs none. One that ran with it keeps it, and says so."""
    for path in sorted(export.glob("*config.json")):
        settings = json_object(path)
        others = take_out(settings, OTHERS)
        code = take_out(json_object(path) if keep_code else settings, CODE)
        if code and keep_code:
            logger.warning("The export's %s keeps %s, whose code no check has examined.", path.name, " and ".join(code))
        elif code:
            logger.warning("The export's %s leaves out %s, which named code to run.", path.name, " and ".join(code))
        if code or others:
            path.write_text(json.dumps(settings, indent=2), encoding="utf-8")
