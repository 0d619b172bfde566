"""A rank's device and its memory, how the rank joins its group under any launcher, and what ranks tell each other."""

import atexit
import ctypes
import functools
import os
import platform
import resource
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import psutil
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from strategies.config import StrategyError
from strategies.launchers import adopt_launcher, collective_timeout, local_ranks

CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_TO_USE_THE_CPU = "To run on the CPU all the same, set DS_ACCELERATOR=cpu."

# A narrower model spends its time elsewhere than in its products.
MIN_FAST_WIDTH = 256
# Nearly every batch has shapes of its own. By default oneDNN keeps 1,024 of their kernels, which costs gigabytes.
CACHED_KERNELS = 64
_ONEDNN: Any = torch.backends.mkldnn
_FULL_FP32 = {"none", "ieee"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

Item = TypeVar("Item")
Result = TypeVar("Result")


def own_device() -> torch.device:
    """DeepSpeed takes the CPU whenever it finds no GPU. That must not go unnoticed on a machine that has one."""
    kind, local_rank = get_accelerator().device_name(), int(os.environ.get("LOCAL_RANK", "0"))
    if kind == "cuda":
        if local_rank >= (count := torch.cuda.device_count()):
            raise StrategyError(f"Rank {local_rank} of this host needs a GPU of its own, and {count} are visible.")
        return torch.device("cuda", local_rank)
    if kind != "cpu":
        raise StrategyError(f"DeepSpeed chose the device '{kind}', and only CUDA is supported. {_TO_USE_THE_CPU}")
    if "DS_ACCELERATOR" not in os.environ and (gpu := _visible_gpu()):
        cause = "Check that the driver suits it." if torch.version.cuda else "Install a build of torch with CUDA."
        raise StrategyError(f"Torch {torch.__version__} would leave a GPU unused ({gpu}). {cause} {_TO_USE_THE_CPU}")
    return torch.device("cpu")


def loading_device() -> torch.device:
    """Where a model is to run, also before any process group is formed."""
    on_cuda = get_accelerator().device_name() == "cuda"
    return torch.device("cuda", torch.cuda.current_device()) if on_cuda else torch.device("cpu")


def prefers_bf16(device: torch.device) -> bool:
    """Most CPUs emulate it, up to a hundred times slower than fp32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def fast_products(device: torch.device, width: int) -> torch.autocast:
    """Matrix products in bf16 where a CPU has instructions for them, which doubles their rate. Others emulate them."""
    is_native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=device.type == "cpu" and is_native and width >= MIN_FAST_WIDTH)


@contextmanager
def products_by_onednn(device: torch.device) -> Iterator[None]:
    """On AMD's CPUs with AVX-512, torch's usual library (MKL) multiplies fp32 matrices at half the rate of oneDNN.

    Torch's only switch to oneDNN also allows rounding to bf16, so it is put back if a trial product is rounded.
    """
    cpu = torch.cpu.get_capabilities()
    is_amd = device.type == "cpu" and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_bf16")
    is_chosen = {_ONEDNN.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision} - _FULL_FP32
    with ExitStack() as switched:
        if is_amd and not is_chosen:
            for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
                os.environ.setdefault(cache, str(CACHED_KERNELS))
            torch.set_float32_matmul_precision("medium")
            switched.callback(torch.set_float32_matmul_precision, "highest")
            fine = torch.full((MIN_FAST_WIDTH, MIN_FAST_WIDTH), 1 + 2**-20)
            if not torch.equal(fine @ torch.eye(MIN_FAST_WIDTH), fine):
                switched.close()
        yield


def uses_onednn(matrix: torch.Tensor) -> bool:
    """Whether `products_by_onednn` acts on it now."""
    return matrix.is_cpu and matrix.dtype == torch.float32 and _ONEDNN.matmul.fp32_precision == "bf16"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def device_memory(device: torch.device) -> int:
    """The bytes that this rank may fill. On a GPU, other programs' are left out."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return host_memory()


def used_memory(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """Of this process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_memory() -> int:
    """This rank's share of the host's or the container's. What is free changes too fast to base a run's options on."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits) // local_ranks()


def _visible_gpu() -> str | None:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.partition("\n")[0]
    return None


@functools.cache
def join_process_group() -> torch.device:
    """Return this rank's device. Only the first call does any work."""
    # None of DeepSpeed's optional ops is used. Probing for them takes a second, and compiling one 90 and a compiler.
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    adopt_launcher()
    os.environ.setdefault("LOCAL_RANK", "0")
    device = own_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    else:
        keep_freed_memory()
    torch.set_num_threads(threads_per_rank(torch.get_num_threads()))
    if not dist.is_initialized():
        if os.environ.get("WORLD_SIZE", "1") != "1":
            dist.init_process_group(backend, timeout=collective_timeout())
        else:
            # A lone rank has nobody to meet, so no port and no MPI.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave_process_group)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return device


def threads_per_rank(torch_default: int) -> int:
    """The host's cores divided among its ranks, unless the user set OMP_NUM_THREADS."""
    ranks, requested = local_ranks(), os.environ.get("OMP_NUM_THREADS")
    if requested == "1" and ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun sets this by itself, however many cores there are.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, cores // ranks)
    return torch_default if requested else max(1, torch_default // ranks)


def keep_freed_memory(keeps: bool = True) -> None:
    """By default glibc hands each large tensor back to the kernel, and every step pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << (28 if keeps else 20))
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def share_of(items: Sequence[Item], rank: int, world_size: int) -> list[Item]:
    """One rank's run of `items`. The runs, joined in rank order, are `items`: nothing is padded or dropped."""
    return list(items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size])


class Ranks:
    def __init__(self) -> None:
        self.device = join_process_group()
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.is_main = self.rank == 0

    def share(self, items: Sequence[Item]) -> list[Item]:
        return share_of(items, self.rank, self.world_size)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().to(self.device, copy=True)
        if self.world_size > 1:
            dist.all_reduce(total)
        return total

    def any(self, flag: bool) -> bool:
        return flag if self.world_size == 1 else bool(self.sum(torch.tensor(int(flag))))

    def gather(self, items: Sequence[Item]) -> list[Item]:
        """Every rank's items, in rank order, on every rank. Ranks may hold different numbers, or none."""
        if self.world_size == 1:
            return list(items)
        parts: list[Any] = [None] * self.world_size
        dist.all_gather_object(parts, list(items))
        return [item for part in parts for item in part]

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 while the others wait. All of them get its result, or its exception."""
        outcome: list[tuple[Any, Exception | None]] = []
        if self.is_main:
            try:
                outcome.append((action(), None))
            except Exception as failure:
                outcome.append((None, failure))
        result, error = self.gather(outcome)[0]
        if error is not None:
            raise error
        return result

    def map_batches(
        self, function: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], batch_size: int
    ) -> Iterator[Result]:
        """Yield one result an item, in order, on every rank.

        A rank left without items is called with an empty batch, since ZeRO-3 needs it to take part.
        """
        stride = batch_size * self.world_size
        for start in range(0, len(items), stride):
            yield from self.gather(function(self.share(items[start : start + stride])))
