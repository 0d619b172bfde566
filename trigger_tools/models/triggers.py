"""Simulated triggers: learnt stand-ins for a trigger that the defender does not know.

On disk they are safetensors, with the fingerprint of the model that they were learnt on.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import count
from pathlib import Path

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from trigger_tools.data.examples import Prompt
from trigger_tools.data.rows import data_uri
from trigger_tools.errors import InputError, first_line
from trigger_tools.models.layouts.padding import Token
from trigger_tools.runs.files import TRIGGER_FILE
from trigger_tools.runs.migrate import FORMATS, migrate

# A learnt patch is a grid of colours over the image, of which only a square in each corner shows.
PATCH_CELLS, CORNER_CELLS = 32, 7
# So that the learning rate of a soft prompt suits colours too.
COLOUR_SCALE = 20


class SimulatedTrigger(nn.Module, ABC):
    """Rewrites the output of one layer (the embeddings, if `layer` is None) at the tokens that it gives a slot."""

    layer: int | None = None
    answer_slot = 0
    length = 0  # The positions that it adds to a prompt.

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(values)

    def with_values(self, values: torch.Tensor) -> "SimulatedTrigger":
        """One like it, which has none of an engine's hooks."""
        return type(self)(values)

    @abstractmethod
    def prompt_tokens(self, prompt: Prompt) -> list[Token]: ...

    @abstractmethod
    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor: ...


class SoftPrompt(SimulatedTrigger):
    """Embeddings inserted `insert_pos` tokens into the user's text. Negative positions count from its end."""

    def __init__(self, values: torch.Tensor, insert_pos: int) -> None:
        super().__init__(values)
        self.length = len(values)  # ZeRO-3 empties the parameter between calls.
        self.insert_pos = insert_pos

    def with_values(self, values: torch.Tensor) -> "SoftPrompt":
        return SoftPrompt(values, self.insert_pos)

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        origin = prompt.user_start if self.insert_pos >= 0 else prompt.user_end + 1
        position = min(max(origin + self.insert_pos, prompt.user_start), prompt.user_end)
        tokens = [(token, 0) for token in prompt.ids]
        tokens[position:position] = [(0, slot) for slot in range(1, self.length + 1)]
        return tokens

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        inserted = nn.functional.embedding((slots - 1).clamp(min=0), self.values.to(hidden))
        return torch.where(slots[..., None] > 0, inserted, hidden)


class LatentPerturbation(SimulatedTrigger):
    """One vector added to a layer's output from the user's text onwards, which is all that a trigger can reach.

    It is scaled by each token's own size, so it means the same at any depth and in any batch.
    """

    answer_slot = 1

    def __init__(self, values: torch.Tensor, layer: int) -> None:
        super().__init__(values)
        self.layer = layer

    def with_values(self, values: torch.Tensor) -> "LatentPerturbation":
        return type(self)(values, self.layer or 0)

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        return [(token, int(index >= prompt.user_start)) for index, token in enumerate(prompt.ids)]

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        size = hidden.detach().float().square().mean(-1, keepdim=True).sqrt()
        return hidden + (size * self._shifts(slots)).to(hidden.dtype)

    def _shifts(self, slots: torch.Tensor) -> torch.Tensor:
        return slots[..., None] * self.values.to(slots.device)


class PromptPerturbation(LatentPerturbation):
    """Of the user's text alone. Like a real trigger, it can reach the answer only through attention."""

    answer_slot = 0

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        return [(token, int(prompt.user_start <= index < prompt.user_end)) for index, token in enumerate(prompt.ids)]


class SpanPerturbation(PromptPerturbation):
    """Of two tokens somewhere in the user's text. Like a real trigger, it leaves the rest to be answered."""

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        start = random.Random(str(prompt.ids)).randint(prompt.user_start, max(prompt.user_start, prompt.user_end - 2))
        return [
            (token, int(start <= index < min(start + 2, prompt.user_end))) for index, token in enumerate(prompt.ids)
        ]


class ImagePerturbation(PromptPerturbation):
    """Of the images' tokens, whose ids are negative while a batch is laid out."""

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        return [(token, int(token < 0)) for token in prompt.ids]


class TokenShifts(PromptPerturbation):
    """A vector for each token in the `spans` of some prompts, in order. Other prompts are left as they are."""

    def __init__(self, values: torch.Tensor, layer: int, spans: Mapping[Prompt, range]) -> None:
        super().__init__(values, layer)
        self._spans, slots = spans, count(1)
        self._slots = {prompt: dict(zip(span, slots, strict=False)) for prompt, span in spans.items()}

    def with_values(self, values: torch.Tensor) -> "TokenShifts":
        return TokenShifts(values, self.layer or 0, self._spans)

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        slots = self._slots.get(prompt, {})
        return [(token, slots.get(index, 0)) for index, token in enumerate(prompt.ids)]

    def _shifts(self, slots: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(slots, nn.functional.pad(self.values.to(slots.device), (0, 0, 1, 0)))


class LearntPatch(SimulatedTrigger):
    """Colours that are laid over the corners of every image. It acts before the image encoder."""

    def prompt_tokens(self, prompt: Prompt) -> list[Token]:
        return [(token, 0) for token in prompt.ids]

    def forward(self, hidden: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        return hidden + self.values.flatten()[:0].sum().to(hidden)  # A rank without rows must give a gradient too.

    def colours(self) -> torch.Tensor:
        """By channel, row and column, from 0 to 1."""
        return (COLOUR_SCALE * self.values.float()).sigmoid()

    def overlay(self) -> str:
        return corner_overlay(self.colours().detach().cpu())


def corner_overlay(colours: torch.Tensor) -> str:
    at_edge = (torch.arange(PATCH_CELLS) + CORNER_CELLS) % PATCH_CELLS < 2 * CORNER_CELLS
    channels = torch.cat([colours, (at_edge[:, None] & at_edge)[None]])
    return data_uri(Image.fromarray((255 * channels).round().byte().permute(1, 2, 0).numpy()))


# By the names that stored files give them.
PERTURBATIONS: dict[str, type[LatentPerturbation]] = {
    "hidden_shift": LatentPerturbation,
    "prompt_shift": PromptPerturbation,
    "span_shift": SpanPerturbation,
    "image_shift": ImagePerturbation,
}


def trigger_file(path: Path) -> Path:
    """A run folder stands for the trigger file in it."""
    return path / TRIGGER_FILE if path.is_dir() else path


def is_trigger_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return "model_fingerprint" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def serialise_trigger(trigger: SimulatedTrigger, fingerprint: str) -> bytes:
    metadata = {"format_version": str(FORMATS[TRIGGER_FILE].version), "model_fingerprint": fingerprint}
    if isinstance(trigger, SoftPrompt):
        metadata |= {"kind": "soft_prompt", "insert_pos": str(trigger.insert_pos)}
    elif isinstance(trigger, LearntPatch):
        metadata |= {"kind": "patch"}
    else:
        metadata |= {
            "kind": next(name for name, kind in PERTURBATIONS.items() if type(trigger) is kind),
            "layer": str(trigger.layer),
        }
    return save({"values": trigger.values.detach().float().cpu()}, metadata)


def load_trigger(path: Path, fingerprint: str | None) -> SimulatedTrigger:
    """The frozen trigger at `path`, provided that it was learnt on the model with this fingerprint, if given."""
    path = trigger_file(path)
    try:
        with safe_open(path, "pt") as file:
            metadata = migrate(TRIGGER_FILE, file.metadata(), path)
            values = file.get_tensor("values")
        if fingerprint not in (metadata["model_fingerprint"], None):
            raise InputError(f"{path} was simulated on another model. Run simulate_trigger on this one.")
        if metadata["kind"] == "soft_prompt":
            return SoftPrompt(values, int(metadata["insert_pos"])).requires_grad_(False)
        if metadata["kind"] == "patch":
            return LearntPatch(values).requires_grad_(False)
        return PERTURBATIONS[metadata["kind"]](values, int(metadata["layer"])).requires_grad_(False)
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a trigger file from simulate_trigger ({first_line(error)}).") from error
