"""Whether each part of a vision-language model is frozen, trained or given an adapter."""

from trigger_tools.errors import InputError
from trigger_tools.models.adapters import TRAINED
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.loading.source import ModelSource
from trigger_tools.models.vision.towers import Part, parts_of
from trigger_tools.options.shared import PartMode, WeightOptions


class TrainedParts:
    """For a model that is run on text alone, it decides nothing."""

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
