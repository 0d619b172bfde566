"""Works out from the options which of a model's weights are trained, and in what form they are exported."""

import logging
from pathlib import Path

import torch

from strategies.deepspeed_strategy import DeepSpeedStrategy
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import TRAINED, NewAdapter, freeze_modules
from trigger_tools.models.exporting import check_exportable, check_writable
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelInMemory, ModelSource
from trigger_tools.models.vision.towers import Part, parts_of
from trigger_tools.options.learning_rates import AdapterKind
from trigger_tools.options.shared import PartMode, TrainingOptions, WeightOptions
from trigger_tools.training.objective import experts_per_token

logger = logging.getLogger(__name__)


class TrainedParts:
    """Whether each part of a vision-language model is frozen, trained or adapted. On text alone, it decides nothing."""

    def __init__(self, wanted: WeightOptions, source: ModelSource, *, has_adapter: bool) -> None:
        self._modes: dict[Part, PartMode] = {}
        if source.chat.images is not None:
            self._modes = {
                "image_encoder": wanted.image_encoder or "frozen",
                "bridge": wanted.bridge or "frozen",
                "language_model": wanted.language_model or ("adapter" if has_adapter else "trained"),
            }
        self.adapted = tuple(part for part, mode in self._modes.items() if mode == "adapter")
        # Such weights are in no adapter, so they leave only in a merged export, and a frozen copy cannot share them.
        self.beside_adapter = has_adapter and "trained" in self._modes.values()
        if not self._modes:
            return
        refusals = {
            "A part that gets an adapter needs --lora_rank.": self.adapted and not has_adapter,
            "With --lora_rank, or an adapter as --pretrain, one part must be `adapter`.": has_adapter
            and not self.adapted,
            "Every part is frozen, which leaves nothing to train.": set(self._modes.values()) == {"frozen"},
            "A prefix does not work with images. Use --lora_rank.": wanted.prefix_tokens or source.prefix_length,
            "A part that is `trained` leaves only with --export merged, and not from quantised weights.": (
                self.beside_adapter and (wanted.export == "adapter" or source.is_quantised)
            ),
        }
        if refusal := next((message for message, holds in refusals.items() if holds), None):
            raise InputError(refusal)

    def apply(self, model: LanguageModel) -> None:
        if model.vision_tower is None:
            return
        part_of = parts_of(model.network)
        for name, weight in model.network.named_parameters():
            own = "adapter" if TRAINED in name.split(".") else "trained"
            weight.requires_grad_(self._modes[part_of[name]] == own)
        model.vision_tower.is_cached &= self._modes["image_encoder"] == "frozen"


class TrainedWeights:
    """Made before any weights load, so that a combination which cannot work is refused early."""

    def __init__(self, options: TrainingOptions, source: ModelSource, folder: Path | None = None) -> None:
        self._trains_model = isinstance(options, WeightOptions)
        self._wanted = wanted = options if isinstance(options, WeightOptions) else WeightOptions()
        self._folder = folder
        self.aux_loss_coef = wanted.aux_loss_coef
        self._came_as_adapter = bool(source.adapter_settings)
        is_prefix = bool(source.prefix_length or wanted.prefix_tokens)
        self._keeps_adapter = self._trains_model and self._came_as_adapter and wanted.lora_rank != 0
        gets_adapter = not self._came_as_adapter and bool(wanted.lora_rank or wanted.prefix_tokens)
        self.has_adapter = self._keeps_adapter or gets_adapter
        self.parts = parts = TrainedParts(wanted, source, has_adapter=self.has_adapter)
        self._new = None
        if gets_adapter:
            settings = (wanted.lora_rank, wanted.lora_alpha, wanted.target_modules, wanted.prefix_tokens)
            self._new = NewAdapter(*settings, options.seed, parts.adapted)
        came, targets = source.adapter_settings, source.adapter_settings.get("target_modules")
        targets = tuple(targets) if isinstance(targets, list | set) else ()
        shape = (came.get("r"), came.get("lora_alpha"), targets, source.prefix_length)
        self._alike = NewAdapter(*shape, options.seed, parts.adapted)
        cannot_merge = is_prefix or source.is_quantised
        self.exports_adapter = wanted.export == "adapter" or (
            wanted.export is None and (cannot_merge or self._keeps_adapter) and not parts.beside_adapter
        )

        self.adapter_kind: AdapterKind | None = ("prefix" if is_prefix else "lora") if self.has_adapter else None

        refusals = {
            "Quantised weights and prefixes train only an adapter. Give --lora_rank a rank above 0.": (
                self._trains_model and cannot_merge and not self.has_adapter
            ),
            "--export merged would lose what was learnt: neither a prefix nor quantised weights can take it up.": (
                cannot_merge and wanted.export == "merged"
            ),
            "Quantised weights cannot be sharded. Use --zero_stage 0, 1 or 2.": (
                source.is_quantised and options.zero_stage == 3
            ),
            "--export adapter needs --lora_rank or --prefix_tokens.": self.exports_adapter
            and self._trains_model
            and not self.has_adapter,
            "--gradient_checkpointing does not work with a prefix.": is_prefix and options.gradient_checkpointing,
            "--prefix_tokens cannot be added to a LoRA. Export the model merged first.": (
                self._came_as_adapter and wanted.prefix_tokens and not source.prefix_length
            ),
            "A model in memory takes back whole weights, or the LoRA that it came with. Give its folder instead.": (
                isinstance(source, ModelInMemory)
                and self._trains_model
                and (cannot_merge or wanted.export == "adapter" or self._came_as_adapter != self._keeps_adapter)
            ),
            "A model in memory takes back only the LoRA that it came with, so no part can be `trained`.": (
                isinstance(source, ModelInMemory) and self._came_as_adapter and parts.beside_adapter
            ),
            "--aux_loss_coef needs a causal mixture-of-experts model.": (
                self.aux_loss_coef and not experts_per_token(source.config)
            ),
            "--save_path is the folder of the adapter's base. Choose another.": (
                folder is not None and Path(source.base).resolve() == folder.resolve()
            ),
        }
        if refusal := next((message for message, holds in refusals.items() if holds), None):
            raise InputError(refusal)
        if self._trains_model and source.stored is not None:
            check_writable(source)
        if self._keeps_adapter and wanted.lora_rank not in (None, source.adapter_settings.get("r")):
            logger.warning("--pretrain is an adapter, which goes on training in its own shape. --lora_rank is ignored.")
        if not self.has_adapter and (wanted.lora_alpha or wanted.target_modules):
            logger.warning("--lora_alpha and --target_modules have no effect without --lora_rank.")

    def load(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        *,
        afresh: bool = False,
        shard_by: DeepSpeedStrategy | None = None,
    ) -> LanguageModel:
        """With `afresh`, `source` is the base, which gets a new adapter in the shape of one that came."""
        add = self._alike if afresh and self._keeps_adapter else self._new
        stays_apart = self._keeps_adapter or bool(shard_by and shard_by.shards and not self._trains_model)
        model = source.load(dtype, merge=not stays_apart, add=add, shard_by=shard_by)
        if self._trains_model:
            if model.adapter and not self.exports_adapter:
                model.adapter.check_can_merge()
            check_exportable(source, self._folder, as_adapter=self.exports_adapter)
        self.parts.apply(model)
        freeze_modules(model.network, self._wanted.freeze_modules)
        if self._wanted.freeze_modules and not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("--freeze_modules leaves nothing to train.")
        return model
