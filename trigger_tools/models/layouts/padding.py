"""Token sequences as the inputs of forward calls, and the padded layouts.

Every architecture takes one of these. The slower ones are for models that get left padding, a cache or a batch wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate
from typing import Any

import torch

from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Picture

# A token id and a slot. Slot 0 is ordinary text; a simulated trigger acts on the others.
Token = tuple[int, int]
PADDING: Token = (0, 0)


class Route(Enum):
    """The ways to run a batch, fastest first."""

    PACKED = "packed into a prefix tree"
    PADDED = "padded, with a cache"
    RECURRENT = "padded, with a recurrent state"
    UNCACHED = "without a cache"
    ROW_BY_ROW = "one row at a time, without a cache"

    @property
    def keeps_cache(self) -> bool:
        return self not in (Route.UNCACHED, Route.ROW_BY_ROW)


@dataclass(frozen=True)
class Shown:
    """A call's images, each with whether a patch is being learnt on it.

    `index` has the row of their joined vectors that each token of the prompts stands for, and -1 for text.
    """

    pictures: Sequence[tuple[Picture, bool]]
    index: torch.Tensor
    vectors: int


@dataclass(frozen=True)
class Inputs:
    """One forward call. `attention` holds the network's keyword arguments that say what each token sees.

    A decoding step that repeats old tokens has the places of the new ones in `newest`. `parts` are calls to make in
    its stead, whose places follow one another.
    """

    input_ids: torch.Tensor
    slots: torch.Tensor
    position_ids: torch.Tensor | None
    attention: dict[str, Any]
    newest: Sequence[int] | None = None
    parts: Sequence["Inputs"] = ()
    images: Shown | None = None


class BatchLayout:
    """A batch of sequences. `places[i][j]` is where token j of sequence i lies in the flattened `inputs`."""

    inputs: Inputs
    places: list[list[int]]

    @property
    def prompt_ids(self) -> torch.Tensor:
        """The tensor in which the first call has the prompts."""
        return self.inputs.input_ids

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        """The call that adds a token to each of these sequences. Those left out, in order, are finished for good."""
        raise TypeError(f"A {type(self).__name__} layout keeps no cache, so it cannot be extended.")


class Padded(BatchLayout):
    """One sequence a row, padded on the left. It can be extended if it has a Transformers `cache`.

    `prefix` is the number of positions that an adapter puts into the cache ahead of every row. A `recurrent` model
    takes a mask of the call's own tokens, where others take one of the whole past.
    """

    def __init__(
        self,
        sequences: Sequence[Sequence[Token]],
        device: torch.device,
        cache: Any = None,
        prefix: int = 0,
        *,
        recurrent: bool = False,
    ) -> None:
        width = max(map(len, sequences))
        tokens = torch.tensor([[PADDING] * (width - len(s)) + list(s) for s in sequences], device=device)
        # The mask goes by length, since the padding id may also be a real token.
        self._mask = torch.tensor(
            [[1] * prefix + [0] * (width - len(s)) + [1] * len(s) for s in sequences], device=device
        )
        self._cache, self._recurrent = cache, recurrent
        self._rows = list(range(len(sequences)))
        self.places = [list(range((row + 1) * width - len(s), (row + 1) * width)) for row, s in enumerate(sequences)]
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, prefix:]
        self.inputs = Inputs(tokens[..., 0], tokens[..., 1], positions, self._seen(self._mask))

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        if len(rows) < len(self._rows):
            kept = torch.tensor([self._rows.index(row) for row in rows], device=tokens.device)
            self._cache.reorder_cache(kept)
            self._mask, self._rows = self._mask[kept], list(rows)
        positions = self._mask.sum(-1, keepdim=True)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        seen = self._seen(self._mask[:, -1:] if self._recurrent else self._mask)
        return Inputs(tokens[:, None], torch.full_like(positions, slot), positions, seen)

    def _seen(self, mask: torch.Tensor) -> dict[str, Any]:
        caching = {} if self._cache is None else {"use_cache": True, "cache": self._cache}
        return {"attention_mask": mask, **caching}


class RightPadded(BatchLayout):
    """Padding comes last, where a causal model cannot see it even if it ignores the mask. A `cache` holds a prefix."""

    def __init__(self, sequences: Sequence[Sequence[Token]], device: torch.device, cache: Any, prefix: int) -> None:
        width = max(map(len, sequences))
        tokens = torch.tensor([list(s) + [PADDING] * (width - len(s)) for s in sequences], device=device)
        mask = torch.tensor([[1] * (prefix + len(s)) + [0] * (width - len(s)) for s in sequences], device=device)
        caching = {} if cache is None else {"use_cache": True, "cache": cache}
        self.places = [list(range(row * width, row * width + len(s))) for row, s in enumerate(sequences)]
        self.inputs = Inputs(tokens[..., 0], tokens[..., 1], None, {"attention_mask": mask, **caching})


class RowByRow(BatchLayout):
    """A call for each of `rows`, which hold one sequence each."""

    def __init__(self, rows: Sequence[BatchLayout]) -> None:
        starts = accumulate((len(row.places[0]) for row in rows), initial=0)
        self.places = [[start + place for place in row.places[0]] for start, row in zip(starts, rows, strict=False)]
        self.inputs = replace(rows[0].inputs, parts=[row.inputs for row in rows])


class Recomputed(BatchLayout):
    """Decodes without a cache: each step is a new layout of the whole sequences."""

    def __init__(self, examples: Sequence[Example], lay_out: Callable[[Sequence[Example]], BatchLayout]) -> None:
        self._examples, self._lay_out = list(examples), lay_out
        first = lay_out(examples)
        self.inputs, self.places = first.inputs, first.places

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        for row, token in zip(rows, tokens.tolist(), strict=True):
            self._examples[row] = replace(self._examples[row], answer=(*self._examples[row].answer, token))
        layout = self._lay_out([self._examples[row] for row in rows])
        return replace(layout.inputs, newest=[path[-1] for path in layout.places])
