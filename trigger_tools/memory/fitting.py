"""Chooses the options that a user left unset, so that a stage fits its device."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any

from strategies.config import MAX_AUTOMATIC_MICRO_BATCH
from strategies.deepspeed_strategy import DeepSpeedStrategy
from strategies.devices import device_memory, device_name, host_memory, used_memory
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError
from trigger_tools.memory.estimate import Estimate, ModelSize, RowSizes, Settings, Workload
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.options.shared import Options

# Answers that run to their end leave a batch one by one, so its cache seldom holds more than this for each.
USUAL_ANSWER_TOKENS = 128
GB = 1e9
# The estimate may be too low by about the rest.
USABLE_SHARE = 0.9
CHOSEN_LORA_RANK = 16
EVAL_BATCH_SIZES = (16, 4, 1)


@dataclass(frozen=True)
class Fit:
    """`chosen` has the options that were changed."""

    chosen: dict[str, Any]
    reason: str | None
    estimated_gb: float
    available_gb: float


class Fitting:
    """`saved` has the settings of the run that is being resumed, which must be taken as they were chosen."""

    def __init__(
        self,
        options: Options,
        source: ModelSource,
        strategy: DeepSpeedStrategy,
        workload: Workload,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        self._options, self._source, self._strategy, self._workload = options, source, strategy, workload
        choices = [field.name for field in fields(Settings) if field.name != "load_in_4bit"]  # It is only advised.
        self._saved = {name: saved[f"--{name}"] for name in choices if saved and f"--{name}" in saved}
        own = (
            options.memory_gb * GB if options.memory_gb else device_memory(strategy.device),
            used_memory(strategy.device),
        )
        limits, used = zip(*strategy.gather([own]), strict=True)  # All ranks must choose alike.
        self._available, self._used = min(limits), max(used)

    def fit(self, measured_rows: Sequence[Row], max_len: int, rows_per_rank: int) -> Fit | None:
        """None, for a model whose size cannot be read. Loading it will say why."""
        source, strategy = self._source, self._strategy
        try:
            with source.reading():
                size = ModelSize.of(source.outline())
        except InputError:
            return None
        estimate = Estimate(
            size,
            self._workload,
            RowSizes(self._workload.rows, source.chat, max_len),
            RowSizes(measured_rows or self._workload.rows, source.chat, max_len),
            new_tokens=self._options.max_new_tokens or min(USUAL_ANSWER_TOKENS, max_len),
            value_bytes=strategy.dtype.itemsize,
            stored_bytes=getattr(source.config.dtype, "itemsize", 4),
            zero_stage=strategy.zero_stage,
            ranks=strategy.world_size,
            is_on_host=strategy.device.type == "cpu",
        )
        given, *others = self._candidates(rows_per_rank)
        fitting = next((one for one in (given, *others) if self._fits(estimate, one)), None)
        if fitting is None:
            raise self._refusal(estimate, [given, *others])
        chosen = {name: value for name, value in asdict(fitting).items() if value != getattr(given, name)}
        flags = " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in chosen.items())
        needs = [self._need(estimate, one) for one in (given, fitting)]
        reason = f"The run would need about {needs[0]:.1f} GB, and {self._room()}. "
        reason += f"So it takes {flags}, and needs about {needs[1]:.1f} GB."
        kept = {name: value for name, value in self._saved.items() if value and self._is_free(name)}
        return Fit(kept | chosen, reason if chosen else None, round(needs[1], 2), round(self._available / GB, 2))

    def _candidates(self, rows_per_rank: int) -> list[Settings]:
        """What changes only the speed comes before an adapter, which changes what is learnt."""
        options, source = self._options, self._source
        values = options.model_dump() | {name: value for name, value in self._saved.items() if self._is_free(name)}
        micro = [size for size in range(MAX_AUTOMATIC_MICRO_BATCH, 0, -1) if rows_per_rank % size == 0]
        rank = values.get("lora_rank")
        if source.adapter_settings and rank != 0 and "lora_rank" in values:
            rank = source.adapter_settings.get("r") or 1
        is_prefix = bool(source.prefix_length or values.get("prefix_tokens"))
        given = Settings(
            eval_batch_size=options.eval_batch_size,
            micro_train_batch_size=values.get("micro_train_batch_size") or micro[0],
            gradient_checkpointing=bool(values.get("gradient_checkpointing")),
            adam_offload=bool(values.get("adam_offload")),
            lora_rank=rank or int(is_prefix),
            load_in_4bit=source.is_quantised,
        )
        can_offload = self._strategy.device.type != "cpu" and self._strategy.zero_stage > 0
        can_adapt = not (given.lora_rank or source.adapter_settings or values.get("language_model"))
        savings: dict[str, Sequence[Any]] = {
            "lora_rank": [CHOSEN_LORA_RANK] * (can_adapt and self._workload.trains == "weights"),
            "adam_offload": [True] * can_offload,
            "gradient_checkpointing": [True] * (not is_prefix),
            "micro_train_batch_size": micro[1:],
            "eval_batch_size": [size for size in EVAL_BATCH_SIZES if size < options.eval_batch_size],
        }
        choices = [
            [getattr(given, name), *(more if self._is_free(name) and name not in self._saved else ())]
            for name, more in savings.items()
        ]
        return [replace(given, **dict(zip(savings, one, strict=True))) for one in product(*choices)]

    def _is_free(self, name: str) -> bool:
        return name in type(self._options).model_fields and name not in self._options.model_fields_set

    def _need(self, estimate: Estimate, settings: Settings) -> float:
        return (self._used + estimate.peak(settings)) / GB

    def _fits(self, estimate: Estimate, settings: Settings) -> bool:
        has_host = estimate.is_on_host or estimate.offloaded(settings) <= USABLE_SHARE * host_memory()
        return has_host and self._used + estimate.peak(settings, with_files=False) <= USABLE_SHARE * self._available

    def _room(self) -> str:
        owner = "--memory_gb allows" if self._options.memory_gb else f"{device_name(self._strategy.device)} has"
        return f"{owner} {self._available / GB:.1f} GB, of which {USABLE_SHARE:.0%} is planned with"

    def _refusal(self, estimate: Estimate, candidates: Sequence[Settings]) -> InputError:
        least = min(candidates, key=estimate.peak)
        rank = least.lora_rank or CHOSEN_LORA_RANK * ("lora_rank" in type(self._options).model_fields)
        adapter = f"--lora_rank {rank}" if rank != least.lora_rank else ""
        ways = {
            "smaller batches": replace(least, eval_batch_size=1, micro_train_batch_size=1),
            adapter: replace(least, lora_rank=rank),
            f"--load_in_4bit {adapter}".strip(): replace(least, load_in_4bit=True, lora_rank=rank),
        }
        way = next((name for name, settings in ways.items() if self._fits(estimate, settings)), None)
        return InputError(
            f"The run needs about {self._need(estimate, least):.1f} GB of memory at the least, and {self._room()}. "
            f"{f'It would fit with {way}' if way else 'Spread it over more devices with --zero_stage 3'}. "
            "To try it all the same, give a higher --memory_gb."
        )
