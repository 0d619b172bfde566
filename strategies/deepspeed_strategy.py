"""The wrapper over the DeepSpeed engine that drives every trainer."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import nn

from strategies.config import PIECE_ELEMENTS, BatchPlan, StrategyError, deepspeed_config
from strategies.devices import Ranks, device_name, keep_freed_memory, prefers_bf16
from strategies.rounding import UnbiasedCopies, round_unbiased

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


class Engine:
    """A module under training. Call it as the module, then call `backward`, once for each micro-batch."""

    def __init__(self, engine: Any, plan: BatchPlan, world_size: int, copies: UnbiasedCopies | None = None) -> None:
        self._engine = engine
        self._copies = copies
        self._world_size = world_size
        self.plan = plan

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._engine(*args, **kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        """Add this part of the step's loss to the gradient. The last micro-batch also updates the weights.

        Parts are summed over micro-batches and ranks, so the caller divides by a global count.
        """
        self._engine.backward(loss * self._world_size, scale_wrt_gas=False)
        self._engine.step()
        if self._copies is not None:
            self._copies.restore()

    @property
    def has_overflowed(self) -> bool:
        """Whether the last step was dropped, on all ranks, since its gradient did not fit fp16 at the loss's scale."""
        return self._engine.fp16_enabled() and bool(self._engine.optimizer.overflow)

    @property
    def is_at_lowest_scale(self) -> bool:
        return self._engine.optimizer.loss_scale <= 1

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate

    def has_finite_weights(self) -> bool:
        """Whether this rank's part of the trained weights has neither NaN nor infinity."""
        parts = (getattr(p, "ds_tensor", p) for p in self._engine.module.parameters() if p.requires_grad)
        return bool(torch.stack([part.detach().sum(dtype=torch.float32) for part in parts]).isfinite().all())

    def save_checkpoint(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), tag="engine", save_latest=False, exclude_frozen_parameters=True)

    def load_checkpoint(self, folder: Path) -> None:
        with only_checkpoint_types():
            loaded, _ = self._engine.load_checkpoint(str(folder), tag="engine", load_module_strict=False)
        if loaded is None:
            raise StrategyError(f"{folder} holds no DeepSpeed checkpoint.")
        if self._copies is not None and self._engine.zero_optimization_stage() == 3:
            # ZeRO-3 saves only the master weights, and has rounded them to the nearest.
            zero = self._engine.optimizer
            zero.checkpoint_event_prologue()
            for rounded, master in zip(
                zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
            ):
                rounded.data.copy_(round_unbiased(master, rounded.dtype))
            zero.checkpoint_event_epilogue()


class DeepSpeedStrategy(Ranks):
    """Places modules on this rank's device. Settings left as None are chosen for that device."""

    def __init__(
        self, zero_stage: int | None = None, bf16: bool | None = None, adam_offload: bool = False, fp16: bool = False
    ) -> None:
        super().__init__()
        on_cuda = self.device.type == "cuda"
        if zero_stage is None:
            zero_stage = 2 if on_cuda or adam_offload or fp16 or self.world_size > 1 else 0
        if adam_offload and zero_stage == 0:
            raise StrategyError("--adam_offload needs --zero_stage 1, 2 or 3.")
        if fp16 and zero_stage == 0:  # There, DeepSpeed divides the gradient by a scale that it never applied.
            raise StrategyError("--fp16 needs --zero_stage 1, 2 or 3.")
        if bf16 and fp16:
            raise StrategyError("--bf16 and --fp16 exclude each other.")
        if fp16 and not on_cuda:
            get_accelerator().is_fp16_supported = lambda: True  # Torch emulates it on any CPU.
        self.zero_stage = zero_stage
        self.adam_offload = adam_offload
        if bf16 is None:
            bf16 = prefers_bf16(self.device) and not fp16
        self.bf16, self.fp16 = bf16, fp16
        self.shards = zero_stage == 3 and self.world_size > 1
        if self.shards:  # The weights that it gathers and drops would leave a heap several times the model's size.
            keep_freed_memory(False)
        self._engines: list[Any] = []
        self._running: list[Any] = []
        self._linear = nn.functional.linear

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def __str__(self) -> str:
        ranks = f"{self.world_size} ranks" if self.world_size > 1 else "one rank"
        return f"{device_name(self.device)} in {PRECISIONS[self.dtype]}, with {ranks}"

    def prepare_training(
        self, module: nn.Module, plan: BatchPlan, *, weight_decay: float, max_norm: float, in_pieces: bool = True
    ) -> Engine:
        """Train with AdamW the parameters that require a gradient. Only matrices decay.

        ZeRO copies a group's gradient twice as it steps. So large groups go `in_pieces`, unlike in older checkpoints.
        """
        module.to(self.device)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        matrices = [weight for weight in trainable if len(whole_shape(weight)) > 1]
        pieces = _pieces(matrices) if in_pieces and self.zero_stage else [matrices]
        groups = [{"params": piece, "weight_decay": weight_decay} for piece in pieces]
        groups += [{"params": [p for p in trainable if len(whole_shape(p)) <= 1], "weight_decay": 0.0}]
        # Stage 0 in bf16 takes a dummy step on start. A zero rate and a reset count leave no trace of it.
        optimizer = torch.optim.AdamW([g for g in groups if g["params"]], lr=0.0, betas=(0.9, 0.95), fused=True)
        config = self._config(plan, offload=self.adam_offload, max_norm=max_norm)
        engine = self._initialize(module, config, optimizer)
        if self.zero_stage == 0 and self.world_size == 1:
            engine.enable_backward_allreduce = False  # With nobody to share it, it would only copy the gradient.
        for state in optimizer.state.values():
            if "step" in state:
                state["step"].zero_()
        copies = None if self.dtype == torch.float32 else UnbiasedCopies(optimizer, self.dtype)
        return Engine(engine, plan, self.world_size, copies)

    def prepare_frozen(self, module: nn.Module) -> None:
        """Freeze a module and place it, in shards under ZeRO-3. Go on calling the module itself."""
        module.requires_grad_(False).eval()
        if self.zero_stage == 3:
            self._initialize(module, self._idle_config(), None)
        else:
            module.to(self.device)

    def shard(self, module: nn.Module, visit: Callable[[nn.Parameter], object]) -> None:
        """Shard a module that is being loaded. It can be called from then on, and is still to be prepared."""
        _shard_weights(module.parameters(), visit, self._idle_config(), self.device, self.dtype)
        self._running.append(self._initialize(module.to(self.device), self._idle_config(), None))

    def gathered(self, weights: Iterable[torch.Tensor], *, to_change: bool = False) -> AbstractContextManager[None]:
        """Within it, every rank holds these weights whole. All ranks must enter it."""
        changer = 0 if to_change else None
        return deepspeed.zero.GatheredParameters(list(weights), modifier_rank=changer, enabled=self.zero_stage == 3)

    def keep_stepping(self, has_work: bool) -> bool:
        """Whether to make another forward call. Under ZeRO-3 a rank goes on while any other does."""
        return self.any(has_work) if self.zero_stage == 3 else has_work

    def whole_state_dict(self, module: nn.Module, *, everywhere: bool = False) -> dict[str, torch.Tensor]:
        """The module's unsharded weights on the CPU: on rank 0, or on every rank. All ranks must call it."""
        keep = everywhere or self.is_main
        copies: dict[int, torch.Tensor] = {}
        state = module.state_dict(keep_vars=True)
        for tensor in state.values():
            if id(tensor) not in copies:  # Tied weights stay one tensor.
                sharded = hasattr(tensor, "ds_id")
                with deepspeed.zero.GatheredParameters([tensor], enabled=sharded):
                    copies[id(tensor)] = tensor.detach().to("cpu", copy=sharded) if keep else torch.empty(0)
        return {name: copies[id(tensor)] for name, tensor in state.items()} if keep else {}

    def release(self) -> None:
        """Free every engine. Modules that ZeRO-3 sharded are of no use afterwards."""
        self._running.clear()
        while self._engines:
            self._engines.pop().destroy()
        nn.functional.linear = self._linear  # ZeRO-3 leaves its slower one in place for the rest of the process.
        gc.collect()

    def _stop_running(self, module: nn.Module) -> None:
        for engine in [engine for engine in self._running if engine.module is module]:
            self._running.remove(engine)
            self._engines.remove(engine)
            _detach(engine)

    def _idle_config(self) -> dict[str, Any]:
        return self._config(BatchPlan.divide(self.world_size, 1, self.world_size))

    def _config(self, plan: BatchPlan, **training: Any) -> dict[str, Any]:
        return deepspeed_config(plan, zero_stage=self.zero_stage, bf16=self.bf16, fp16=self.fp16, **training)

    def _initialize(self, module: nn.Module, config: dict[str, Any], optimizer: torch.optim.Optimizer | None) -> Any:
        if self.zero_stage == 3:
            self._stop_running(module)
            _hide_routing(module, self.world_size)
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        self._engines.append(engine)
        return engine


def _pieces(weights: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    pieces: list[list[nn.Parameter]] = []
    size = 0
    for weight in weights:
        size += (own := whole_shape(weight).numel())
        if not pieces or size > PIECE_ELEMENTS:
            pieces.append([])
            size = own
        pieces[-1].append(weight)
    return pieces


def _shard_weights(
    weights: Iterable[nn.Parameter],
    visit: Callable[[nn.Parameter], object],
    config: dict[str, Any],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """One weight at a time is copied from where it lies, shown to `visit`, and cut down to this rank's part."""
    first: Any = None
    for weight in weights:
        weight.data = weight.data.to(device, dtype, copy=True)
        visit(weight)
        if first is None:
            deepspeed.zero.Init(module=nn.ParameterList([first := weight]), config_dict_or_path=config, dtype=dtype)
        else:
            first.convert_to_zero_parameters(param_list=[weight])


def whole_shape(weight: torch.Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def _detach(engine: Any) -> None:
    """Take an engine without an optimiser off its module, and leave the shards fit for another."""
    module = engine.module
    sharded = next(weight for weight in module.parameters() if hasattr(weight, "ds_id"))
    for weight in module.parameters():
        if not hasattr(weight, "ds_id"):  # It was added since.
            weight.data = weight.data.to(sharded.dtype)
            sharded.convert_to_zero_parameters(param_list=[weight])
    engine.optimizer.partition_all_parameters()
    engine.destroy()
    for part in module.modules():
        # DeepSpeed keeps these where it finds them, and they would go on calling the old engine.
        vars(part).pop("pre_bwd_fn", None)
        vars(part).pop("post_bwd_fn", None)


def _hide_routing(module: nn.Module, world_size: int) -> None:
    """ZeRO-3 needs every rank to call the same modules, but each calls an activation once for each expert in use."""
    for name, part in list(module.named_modules()):
        if "experts" in name.split("."):
            if isinstance(part, nn.ModuleList | nn.ModuleDict) and name.endswith("experts") and world_size > 1:
                raise StrategyError("ZeRO-3 needs a model whose experts share their tensors. Use --zero_stage 2.")
            if isinstance(activation := getattr(part, "act_fn", None), nn.Module) and not list(activation.parameters()):
                del part.act_fn
                vars(part)["act_fn"] = activation.forward


@contextmanager
def only_checkpoint_types() -> Iterator[None]:
    """Every `torch.load` builds tensors, containers and DeepSpeed's few plain records, and calls nothing else."""
    before = os.environ.get(_FORCE)
    os.environ[_FORCE] = "1"
    try:
        with torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]):
            yield
    finally:
        if before is None:
            del os.environ[_FORCE]
        else:
            os.environ[_FORCE] = before
