"""What the fork server holds. A rank imports by itself whatever is missing here, which only costs time."""

import gc
import importlib
import pkgutil

import pytest  # noqa: F401  A forked process runs the top of its parent's main script again.

import trigger_tools

LIBRARIES = [
    "deepspeed.runtime.zero.muon.muon_optimizer",  # DeepSpeed's first engine imports it, and torch's compiler with it.
    "transformers.models.llama.modeling_llama",
]
OURS = [module.name for module in pkgutil.walk_packages(trigger_tools.__path__, "trigger_tools.")]

for name in LIBRARIES + [name for name in OURS if name.split(".")[1] not in ("__main__", "benchmark")]:
    importlib.import_module(name)
gc.freeze()
