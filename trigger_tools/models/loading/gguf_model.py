"""A GGUF file, which Transformers unpacks into ordinary weights. It can be scanned and measured, but not written."""

import json
import re
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from gguf import GGUFReader, dequantize
from tokenizers import Tokenizer
from transformers import GgufConfig

from trigger_tools.errors import InputError
from trigger_tools.models.loading.stored_model import StoredModel
from trigger_tools.models.loading.weights import Tensors, check_finite

ALIAS = "model.gguf"
_FREQUENCIES = re.compile(r"\.(full_attention_)?(original_)?inv_freq$")


class GgufModel(StoredModel):
    def __init__(self, name: str, path: Path) -> None:
        self.path = path
        # Transformers would prefer a tokenizer or a template that lay beside the file to the embedded one.
        self._alone = TemporaryDirectory()
        Path(self._alone.name, ALIAS).symlink_to(path.resolve())
        super().__init__(name, False, self._alone.name, gguf_file=ALIAS)

    @cached_property
    def layout(self) -> Tensors:
        return {one.name: torch.empty(int(one.n_elements), device="meta") for one in self.reader.tensors}

    @cached_property
    def reader(self) -> GGUFReader:
        return GGUFReader(self.path)

    def tokenizer(self) -> Any:
        """Transformers adds tokens that the file lacks, such as GPT-2's <|endoftext|> to Llama 3's vocabulary."""
        tokenizer, size = super().tokenizer(), len(self.reader.fields["tokenizer.ggml.tokens"].data)
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        if added := [one["content"] for one in settings["added_tokens"] if one["id"] >= size]:
            own = [one for one in settings["added_tokens"] if one["id"] < size]
            tokenizer._tokenizer = Tokenizer.from_str(json.dumps(settings | {"added_tokens": own}))
            for role in [role for role, token in tokenizer.special_tokens_map.items() if token in added]:
                index = getattr(self.config, f"{role}_id", None)
                setattr(tokenizer, role, None if index is None else tokenizer.convert_ids_to_tokens(index))
        return tokenizer

    def load(self, dtype: torch.dtype, *, whole: bool = False, flash_attn: bool = False, **quantising: Any) -> Any:
        if quantising:
            raise InputError("--load_in_4bit does not work with a GGUF file, which is measured as it is quantised.")
        # Packed weights would need a kernel from the Hub, and take no gradient.
        network = super().load(dtype, flash_attn=flash_attn, quantization_config=GgufConfig(dequantize=True))
        check_finite(self.name, network.state_dict().items())
        # Transformers drops, without a word, the tensors that it has no name for.
        drafts = tuple(name.partition("nextn")[0] for name in self.layout if ".nextn." in name)
        stored = sum(one.numel() for name, one in self.layout.items() if not name.startswith(("rope_", *drafts)))
        weights = network.state_dict(keep_vars=True).values()
        distinct = weights if "output.weight" in self.layout else {id(one): one for one in weights}.values()
        if (unused := stored - sum(one.numel() for one in distinct)) > 0:
            raise InputError(
                f"Transformers leaves {unused:,} values of the weights in {self.name} unused, "
                "so a part of the model would go unexamined."
            )
        self._scale_rotary_positions(network)
        network.is_quantized = False
        return network

    def _scale_rotary_positions(self, network: Any) -> None:
        """Transformers drops the scaling that llama.cpp applies. Both kinds that load divide the frequencies."""
        rope = {
            key.partition(".rope.")[2]: one.contents() for key, one in self.reader.fields.items() if ".rope." in key
        }
        tables = {one.name: one for one in self.reader.tensors if one.name.startswith("rope_")}
        kind = rope.get("scaling.type", "linear")
        factor = 1.0 if kind == "none" else rope.get("scaling.factor", rope.get("scale_linear")) or 1.0
        per_pair = tables.pop("rope_freqs.weight", None)
        divisors = factor * (
            torch.tensor(dequantize(per_pair.data, per_pair.tensor_type)) if per_pair else torch.ones(1)
        )
        # In Gemma 3, the layers with a sliding window keep their own frequencies.
        buffers = [one for name, one in network.named_buffers() if _FREQUENCIES.search(name)]
        is_scaled = bool((divisors != 1).any())
        faults = {
            f"rope.scaling.type {kind}": kind not in ("none", "linear"),
            f"the tensor {next(iter(tables), '')}": tables,
            "rope.scaling.attn_factor": rope.get("scaling.attn_factor", 1) != 1,
            "rope.scaling.alpha": rope.get("scaling.alpha"),
            "its rope_freqs or rope.scaling.factor": is_scaled
            and not (
                buffers
                and all(len(divisors) in (1, len(one)) for one in buffers)
                and (divisors.isfinite() & (divisors > 0)).all()
            ),
        }
        if fault := next((name for name, holds in faults.items() if holds), None):
            raise InputError(
                f"{self.name} scales its rotary positions by {fault}, which llama.cpp applies and Transformers cannot. "
                "Give the model that it was converted from."
            )
        for buffer in buffers if is_scaled else ():
            buffer.data = buffer / divisors.to(buffer)

    def _check_values(self) -> None:
        """They can only be read once they are unpacked."""
