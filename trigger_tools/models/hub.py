"""What a run takes from the Hub: one commit of each repository, and never any code. Imports no torch.

A name may pin a branch, a tag or a commit, as in OWNER/MODEL@REVISION.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from trigger_tools.data.readers.sources import HUB_NAME
from trigger_tools.errors import InputError

# An adapter's config can name one, and it becomes part of a path in the cache: no part of it starts with a dot.
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_commits: dict[tuple[str, str | None], str] = {}
_holders: list[None] = []

# Transformers runs these formats through a kernel, unless it is told to unpack them.
UNPACKED = ("mxfp4", "fp8", "metal")
NEED_KERNELS = ("eetq", "nvfp4")
NEVER_FETCHED = "code from the Hub, which is never fetched"


def split_revision(name: str) -> tuple[str, str | None]:
    """As it was typed. A folder's name is left as it is."""
    repository, _, revision = name.partition("@")
    is_pinned = HUB_NAME.fullmatch(repository) and _REVISION.fullmatch(revision)
    if is_pinned and not any(Path(one).exists() for one in (name, repository)):
        return repository, revision
    return name, None


def located(name: str) -> tuple[str, dict[str, Any]]:
    """The name, and the keyword arguments, that the Hub's libraries take. The first call settles the commit."""
    repository, revision = key = split_revision(name)
    if Path(repository).exists() or not HUB_NAME.fullmatch(repository):
        return name, {}
    if key not in _commits:
        from huggingface_hub import HfApi  # Slow to import, and commands without a model do without it.

        _commits[key] = HfApi().resolve_revision(repository, revision=revision).resolved
    return repository, {"revision": _commits[key]}


def look_up_afresh(name: str) -> None:
    """A model that is opened outside any run is the one that its branch has now."""
    if not _holders:
        _commits.pop(split_revision(name), None)


@contextmanager
def commits_held() -> Iterator[None]:
    """Within the block, a name goes on meaning the commit that it first meant, though its branch may move."""
    if not _holders:
        _commits.clear()
    _holders.append(None)
    try:
        yield
    finally:
        _holders.pop()


def forbid_hub_code() -> None:
    """For the whole process, since a layer may ask for its kernel long after it was loaded."""
    os.environ.update(USE_HUB_KERNELS="NO", DISABLE_SAFETENSORS_CONVERSION="1")
    # Quantisers, experts named in a config, and bitsandbytes on a CPU fetch kernels whatever that switch says.
    if importlib.util.find_spec("kernels"):
        vars(importlib.import_module("kernels"))["get_kernel"] = _refuse
    if module := sys.modules.get("transformers.integrations.hub_kernels"):
        vars(module)["get_kernel_hub"] = _refuse


def without_kernels(name: str, quantisation: Any) -> None:
    """Make a config's `quantization_config` one that loads without a kernel, or refuse the model."""
    method = str(quantisation.get("quant_method")).lower() if isinstance(quantisation, dict) else None
    if method in NEED_KERNELS:
        raise InputError(
            f"{name} is quantised as {method}, which needs a kernel: {NEVER_FETCHED}. Give the model in another format."
        )
    if method in UNPACKED:
        quantisation["dequantize"] = True


def _refuse(kernel: str, *_: Any, **__: Any) -> NoReturn:
    raise InputError(f"The model's format or config needs the kernel {kernel}: {NEVER_FETCHED}.")
