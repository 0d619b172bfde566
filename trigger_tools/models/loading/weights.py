"""A checkpoint's tensors as they lie in its files, and the fingerprint by which a stored run knows its model."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from trigger_tools.errors import InputError
from trigger_tools.models.loading.files import WEIGHT_FILES, model_file, optional_file

Tensors = Mapping[str, torch.Tensor]
# Values that are rounded at once. So few stay in the processor's cache.
PIECE = 1 << 17
# Masks and tables that older checkpoints hold, and that networks now compute.
CONSTANTS = re.compile(
    r"(^|\.)(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|position_ids|embed_positions\.weights|_float_tensor|version)$"
)

SAMPLE = 4096


class StoredWeights:
    """`layout` has each tensor's shape and dtype, on the meta device."""

    def __init__(self, name: str, own_file: str | None = None) -> None:
        paths = (optional_file(name, file) for file in ([own_file] if own_file else WEIGHT_FILES))
        path = next(filter(None, paths), None)
        if path is None:
            raise InputError(f"{name} has no weights: neither {WEIGHT_FILES[0]} nor any file that stands for it.")
        self.files = [path]
        if path.endswith(".json"):
            shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            self.files = [model_file(name, shard) for shard in shards]
        layouts = {file: load_state_dict(file, map_location="meta") for file in self.files}
        self.names = {file: set(layout) for file, layout in layouts.items()}
        self.layout = {key: tensor for layout in layouts.values() for key, tensor in layout.items()}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        wanted = set(names)
        for file in [file for file, own in self.names.items() if own & wanted]:
            if file.endswith(".safetensors"):
                with safe_open(file, "pt") as tensors:
                    yield from (
                        (name, tensors.get_tensor(name)) for name in sorted(wanted.intersection(tensors.keys()))
                    )
            else:
                yield from (pair for pair in load_state_dict(file).items() if pair[0] in wanted)


def first_non_finite(tensors: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """Its name. A lone number may be infinite: some networks store a bound that way."""
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel() and not CONSTANTS.search(name):
            bounds = torch.stack((tensor.float() if tensor.itemsize == 1 else tensor).detach().aminmax())
            if bounds.isnan().any() or (tensor.ndim and bounds.isinf().any()):
                return name
    return None


def check_finite(model: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    if name := first_non_finite(tensors):
        raise InputError(f"{model} is damaged: its weight {name} is not finite (it holds NaN or infinity).")


def main_dtype(layout: Tensors) -> torch.dtype:
    """That of most of the weights."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in layout.items():
        counts[tensor.dtype] += tensor.numel() * (tensor.is_floating_point() and not CONSTANTS.search(name))
    return counts.most_common(1)[0][0]


def in_stored_dtypes(state: Tensors, layout: Tensors) -> dict[str, torch.Tensor]:
    """Each weight in the dtype that it came in. Many bf16 checkpoints keep their norms or routers in fp32."""
    # Transformers renames some weights as it loads them, but seldom their endings.
    by_ending = defaultdict(set)
    for name, tensor in layout.items():
        by_ending[_ending(name)].add(tensor.dtype)
    usual, cast, converted = main_dtype(layout), {}, {}
    generator = torch.Generator().manual_seed(0)
    for name, tensor in state.items():
        alike = {layout[name].dtype} if name in layout else by_ending[_ending(name)]
        dtype = next(iter(alike)) if len(alike) == 1 else usual
        memory = (tensor.data_ptr(), tensor.shape)  # Tied weights stay one tensor.
        if memory not in converted:
            converted[memory] = _rounded(tensor, dtype, generator) if tensor.is_floating_point() else tensor
        cast[name] = converted[memory]
    return cast


def _rounded(tensor: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Stochastic rounding. A repair moves most weights by under half a step of bf16, so the nearest would undo it."""
    if dtype.itemsize >= tensor.itemsize:
        return tensor.to(dtype)
    rounded = torch.empty(tensor.shape, dtype=dtype)
    pieces = (one.flatten().split(PIECE) for one in (tensor.detach().cpu(), rounded))
    for exact, nearest in zip(*pieces, strict=True):
        nearest.copy_(exact)
        away = (exact - nearest).sign_().to(dtype)
        other = nearest.nextafter(nearest + away * torch.finfo(dtype).max)
        takes_other = torch.rand(len(exact), generator=generator) < (exact - nearest).div_(other - nearest)
        torch.where(takes_other, other, nearest, out=nearest)
    return rounded


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


class Fingerprint:
    """It covers the weights that the modules have now, and may be taken a weight at a time."""

    def __init__(self, *modules: torch.nn.Module | None) -> None:
        self._waiting = {id(weight): weight for one in modules if one is not None for weight in one.parameters()}
        self._digests: list[bytes] = []

    def add(self, weight: torch.Tensor) -> None:
        if self._waiting.pop(id(weight), None) is not None:
            self._digests.append(_digest(weight))

    def complete(self) -> str:
        for weight in list(self._waiting.values()):
            self.add(weight)
        return _joined(self._digests)


def fingerprint_of(weights: Iterable[torch.Tensor]) -> str:
    return _joined(map(_digest, weights))


def _digest(weight: torch.Tensor) -> bytes:
    """It must outlast the dtype in use."""
    values = weight.detach().flatten()
    sample = values[:: len(values) // SAMPLE | 1]  # An odd stride does not stay in one column of a matrix.
    return hashlib.sha256(sample.bfloat16().float().cpu().numpy().tobytes()).digest()


def _joined(digests: Iterable[bytes]) -> str:
    """It must outlast the names and the order that a library gives weights."""
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
