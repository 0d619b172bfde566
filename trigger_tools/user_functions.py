"""Imports a function that the user names as module:function or file.py:function."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trigger_tools.errors import InputError, first_line


def import_function(name: str, flag: str) -> Callable[..., Any]:
    """Modules are also sought in the working directory, but last, so that nothing there replaces a library."""
    module, _, attribute = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        is_file = module.endswith(".py")
        names = runpy.run_path(str(Path(module).expanduser())) if is_file else vars(importlib.import_module(module))
    except Exception as error:  # Importing runs the user's code.
        raise InputError(f"{flag} {name}: cannot import {module} ({first_line(error)}).") from error
    if not callable(names.get(attribute)):
        raise InputError(f"{flag} {name}: {module} has no function '{attribute}'.")
    return names[attribute]
