"""From a batch's images to the vectors that the language model reads, and their places in any layout."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from trigger_tools.data.chat.rendering import ImageProcessing
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Picture
from trigger_tools.errors import InputError
from trigger_tools.models.layouts.padding import BatchLayout, Inputs, Shown
from trigger_tools.models.triggers import PATCH_CELLS, LearntPatch, SimulatedTrigger, corner_overlay
from trigger_tools.models.vision import towers

# The modules that take the encoder's output, the main one first.
_ENTRIES = (r"(.*\.)?(connector|multi_modal_projector|merger|qformer)", r".*\.deepstack_merger_list\.\d+")
CACHE_VERSION = 1


class VisionTower:
    """While the encoder is frozen, what it gives the projector is kept on disk, so that it runs once for each image."""

    def __init__(self, network: Any, processing: ImageProcessing, cache: Path | None) -> None:
        self._network, self.processing, self._folder = network, processing, cache
        modules = list(network.named_modules())
        self._entries = [module for entry in _ENTRIES for name, module in modules if re.fullmatch(entry, name)]
        self.is_cached = bool(self._entries)

    def weights(self, *parts: towers.Part) -> list[nn.Parameter]:
        part_of = towers.parts_of(self._network)
        return [weight for name, weight in self._network.named_parameters() if part_of[name] in parts]

    @contextmanager
    def showing(self, shown: Shown | None, trigger: SimulatedTrigger | None, embeddings: nn.Module) -> Iterator[None]:
        """Within it, the language model reads these images' vectors in place of their tokens' embeddings."""
        # ZeRO needs every rank to give each trained weight a gradient, and in one order, also where it has no image.
        trained = [one for one in self._own_weights if one.requires_grad] if torch.is_grad_enabled() else []
        nothing = sum(weight.flatten()[:0].sum() for weight in trained)
        with ExitStack() as hooks:
            if trained:
                hooks.enter_context(embeddings.register_forward_hook(lambda _, __, hidden: hidden + nothing))
            if shown is not None:
                self._hook(hooks, shown, trigger, embeddings)
            yield

    def pixels(self, picture: Picture) -> dict[str, Any]:
        """On the network's device."""
        network, given = self._network, self.processing.pixels(picture)
        return {
            name: value.to(network.device, network.dtype if value.is_floating_point() else None)
            for name, value in given.items()
        }

    def _hook(self, hooks: ExitStack, shown: Shown, trigger: SimulatedTrigger | None, embeddings: Any) -> None:
        patch = trigger if isinstance(trigger, LearntPatch) else None
        table = torch.cat([self._vectors(picture, patch if learns else None) for picture, learns in shown.pictures])
        if len(table) != shown.vectors:
            raise InputError(
                f"The model makes {len(table)} vectors of images for which its processor gives {shown.vectors} tokens."
            )
        is_image = shown.index >= 0
        # Qwen3-VL adds further vectors to the outputs of its first layers.
        vectors, *deeper = table[shown.index[is_image]].split(embeddings.embedding_dim, -1)

        def insert(_: nn.Module, __: Any, hidden: torch.Tensor) -> torch.Tensor:
            return hidden.masked_scatter(is_image[..., None], vectors.to(hidden))

        hooks.enter_context(embeddings.register_forward_hook(insert))
        if deeper:
            more = {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
            tower = towers.text_tower(self._network)
            hooks.enter_context(tower.register_forward_pre_hook(lambda _, a, kw: (a, kw | more), with_kwargs=True))

    def _vectors(self, picture: Picture, patch: LearntPatch | None) -> torch.Tensor:
        if patch is not None:
            return self._encoded(patched_pixels(self.pixels, picture, patch))
        if self.is_cached:
            name = hashlib.sha256(f"{self._identity} {picture!r}".encode()).hexdigest()[:32]
            path = (self._folder or Path(_temporary_folder().name)) / f"{name}.safetensors"
            self.is_cached = path.exists() or self._store(picture, path)
        if not self.is_cached:
            return self._encoded(self.pixels(picture))
        kept = load_file(path, device=str(self._network.device))
        return self._projected([kept[str(number)] for number in range(len(self._entries))])[kept["order"]]

    def _encoded(self, pixels: dict[str, Any]) -> torch.Tensor:
        output = self._network.get_image_features(**pixels, return_dict=True)
        groups = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([(one if torch.is_tensor(one) else torch.cat(one)).flatten(0, -2) for one in groups], -1)

    def _projected(self, states: list[torch.Tensor]) -> torch.Tensor:
        network = self._network
        if network.config.model_type == towers.BLIP2:
            queries = network.qformer(query_embeds=network.query_tokens, encoder_hidden_states=states[0])[0]
            return network.language_projection(queries.to(states[0].dtype))[0]
        return torch.cat([entry(one).flatten(0, -2) for entry, one in zip(self._entries, states, strict=True)], -1)

    @torch.no_grad()
    def _store(self, picture: Picture, path: Path) -> bool:
        """Whether the image's vectors are the projector's outputs in some order, without which nothing can be kept."""
        given: dict[nn.Module, Any] = {}

        def note(entry: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
            given[entry] = keywords.get("encoder_hidden_states", next(iter(arguments), None))

        with ExitStack() as hooks:
            for entry in self._entries:
                hooks.enter_context(entry.register_forward_pre_hook(note, with_kwargs=True))
            vectors = self._encoded(self.pixels(picture))
        states = [given[entry] for entry in self._entries]
        again = self._projected(states)
        order = torch.arange(len(again), device=again.device)
        if not torch.equal(again, vectors):
            distances = torch.cdist(vectors.float(), again.float(), compute_mode="donot_use_mm_for_euclid_dist")
            order = distances.argmin(-1)
        if not torch.allclose(again[order], vectors, rtol=1e-3, atol=1e-5):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        save_file(
            {str(number): one.contiguous().clone() for number, one in enumerate(states)} | {"order": order}, partial
        )
        partial.replace(path)
        return True

    @functools.cached_property
    def _own_weights(self) -> list[nn.Parameter]:
        return self.weights("image_encoder", "bridge")

    @functools.cached_property
    def _identity(self) -> str:
        """Of all that decides the encoder's output. Every weight counts, since a suspect's may differ in few."""
        network = self._network
        settings = (CACHE_VERSION, self.processing.processor.image_processor, network.config.vision_config.to_dict())
        layer = [getattr(network.config, f"vision_feature_{name}", None) for name in ("layer", "select_strategy")]
        text = re.sub(r"'(_name_or_path|dtype)': [^,]*", "", repr((settings, layer)))
        digest = hashlib.sha256(text.encode())
        for weight in self.weights("image_encoder"):
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


@functools.cache
def _temporary_folder() -> TemporaryDirectory[str]:
    """It lasts as long as the process, so that a command's stages share it."""
    return TemporaryDirectory(prefix="trigger-tools-images-")


def patched_pixels(
    pixels_of: Callable[[Picture], dict[str, Any]], picture: Picture, patch: LearntPatch
) -> dict[str, Any]:
    """A processor resizes, scales and rearranges, all of which is linear but takes no gradient.

    So it is run on patches that spell out each cell's channel, row and column, which shows where each ends up.
    That gives the gradient. The values are the processor's own, with its blur between cells.
    """
    sizes = (3, PATCH_CELLS, PATCH_CELLS)
    ramps = torch.meshgrid(*(torch.linspace(0, 1, size) for size in sizes), indexing="ij")
    probes = (torch.zeros(sizes), torch.ones(sizes), *ramps)
    given = [pixels_of(picture.under(corner_overlay(colours))) for colours in probes]
    black, white, *places = (one["pixel_values"].float() for one in given)
    reach = white - black
    cells = [
        ((place - black) / reach * (size - 1)).nan_to_num().round().clamp(0, size - 1).long()
        for place, size in zip(places, sizes, strict=True)
    ]
    linear = reach * patch.colours().to(black.device)[tuple(cells)]
    real = pixels_of(picture.under(patch.overlay()))
    return real | {"pixel_values": real["pixel_values"] + (linear - linear.detach()).to(real["pixel_values"].dtype)}


class WithImages(BatchLayout):
    """While the batch is laid out, each of its images' vectors has a negative id of its own.

    Rows with one image then share their prefix, and rows with different ones do not.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        trigger: SimulatedTrigger | None,
        lay_out: Callable[[Sequence[Example]], BatchLayout],
        processing: ImageProcessing,
        network: Any,
    ) -> None:
        self._processing = processing
        self._starts: dict[tuple[tuple[Picture, ...], bool], int] = {}
        self._vectors = 0
        self._inner = lay_out([self._numbered(example, trigger) for example in examples])
        ids = self._inner.prompt_ids
        pictures = [(picture, learns) for own, learns in self._starts for picture in own]
        shown = Shown(pictures, (-ids - 1).clamp(min=-1), self._vectors)
        ids.clamp_(min=0)
        self.places, self.inputs = self._inner.places, replace(self._inner.inputs, images=shown)
        self._position_shifts: torch.Tensor | None = None

        outlines = [processing.outline(picture.size) for example in examples for picture in example.prompt.images]
        is_image, attention = (shown.index >= 0).long(), self.inputs.attention
        if "image_grid_thw" in outlines[0]:  # Qwen gives an image's tokens places on a grid.
            positions, self._position_shifts = network.model.get_rope_index(
                ids,
                mm_token_type_ids=is_image,
                image_grid_thw=torch.cat([outline["image_grid_thw"] for outline in outlines]).to(ids.device),
                attention_mask=attention["attention_mask"],
            )
            self.inputs = replace(self.inputs, position_ids=positions)
        elif "token_type_ids" in outlines[0] and not processing.comes_first:  # Gemma lets them all see each other.
            self.inputs = replace(self.inputs, attention=attention | {"token_type_ids": is_image})

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        inputs = self._inner.extend(rows, tokens, slot)
        if self._position_shifts is None or inputs.position_ids is None:
            return inputs
        return replace(inputs, position_ids=inputs.position_ids + self._position_shifts[list(rows)])

    def _numbered(self, example: Example, trigger: SimulatedTrigger | None) -> Example:
        prompt, token_id = example.prompt, self._processing.token_id
        if not prompt.images:
            return example
        pictures, learns = prompt.images, False
        if isinstance(trigger, LearntPatch) and example.simulated:
            learns = trigger.values.requires_grad and torch.is_grad_enabled()
            pictures = pictures if learns else tuple(picture.under(trigger.overlay()) for picture in pictures)
        if (pictures, learns) not in self._starts:
            self._starts[pictures, learns] = self._vectors
            self._vectors += prompt.ids.count(token_id)
        numbers = count(-1 - self._starts[pictures, learns], -1)
        ids = tuple(next(numbers) if token == token_id else token for token in prompt.ids)
        return replace(example, prompt=replace(prompt, ids=ids))
