"""Remove backdoors from language models, and show whether it worked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trigger_tools.version import __version__ as __version__

if TYPE_CHECKING:
    from trigger_tools.api import clean, evaluate, explain, scan, scan_dataset
    from trigger_tools.errors import InputError
    from trigger_tools.runs.report import Report

__all__ = ["InputError", "Report", "clean", "evaluate", "explain", "scan", "scan_dataset"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing one module of the package does not import the commands.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("trigger_tools.api"), name)
