"""Keeps the libraries from fetching code from the Hub, and from telling a third party of a model."""

import importlib.util
import os
import sys
from typing import Any, NoReturn

from trigger_tools.errors import InputError

# Transformers runs these formats through a kernel, unless it is told to unpack them.
UNPACKED = ("mxfp4", "fp8", "metal")
NEED_KERNELS = ("eetq", "nvfp4")
NEVER_FETCHED = "code from the Hub, which is never fetched"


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
