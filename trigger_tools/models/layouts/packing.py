"""The packed layout: a batch as one prefix tree, without padding, so that shared prefixes are computed once.

Attention runs block by block, so that its cost grows with a batch and not with its square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface

from strategies.devices import uses_onednn
from trigger_tools.models.layouts.padding import BatchLayout, Inputs, Token

IMPLEMENTATION = "trigger_tools_blocks"
# Up to this many tokens, the heads that share keys make one product: several small ones would be slower.
FEW_QUERIES = 64
# The fused kernel calls oneDNN once for each head. Up to this many scores a head, one product for all is faster.
FEW_SCORES = 1 << 17
# Here a key may stand for several heads by a stride of 0. With a mask, CUDA's kernel gets that wrong, and silently.
SHARES_KEYS = frozenset({"cpu"})
# CUDA's kernel copies, in every layer, a mask whose rows do not start at a multiple of this.
MASK_ALIGNMENT = 16

# Keys and values are (head, token, width). Transformers' batch axis is dropped: a pack is one row.
States = tuple[torch.Tensor, torch.Tensor]

# The architectures on which packing is tested to equal the plain computation.
PACKABLE = frozenset({"llama", "gpt2", "gpt_neox", "qwen2", "qwen3", "mistral", "mixtral", "gemma2"})
# These give their language model an image's vectors as they would a text's.
PLAIN_WITH_IMAGES = frozenset({"idefics3", "smolvlm", "llava"})
# A block is closed at this many tokens or sequences. Small blocks save arithmetic, and large ones save kernel launches.
BLOCK_LIMITS = {"cpu": (128, 16), "cuda": (2048, 64)}
# A cache grows by so many decoding steps at first, and later by up to so many. It is written in place between.
FIRST_GROWTH, GROWTH_STEPS = 4, 16


@dataclass(frozen=True)
class Block:
    """A run of packed tokens. `visible[i, j]` says whether its token i attends to its key j."""

    visible: torch.Tensor
    query_positions: torch.Tensor
    key_positions: torch.Tensor
    _masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, queries: torch.Tensor) -> torch.Tensor:
        """To be added to the scores of `queries`, which may be the block's tokens several times over."""
        if window not in self._masks:
            visible = self.visible
            if window is not None:
                visible = visible & (self.query_positions[:, None] - self.key_positions < window)
            hidden = ~visible.to(queries.device).repeat(queries.shape[2] // len(visible), 1)
            rows, keys = hidden.shape
            spare = 0 if queries.device.type in SHARES_KEYS else -keys % MASK_ALIGNMENT
            self._masks[window] = queries.new_zeros(rows, keys + spare)[:, :keys].masked_fill_(hidden, -torch.inf)
        return self._masks[window]


@dataclass(frozen=True)
class Blocks:
    """The blocks of one forward call. `states` takes a layer and its new keys and values, and gives each block's."""

    blocks: Sequence[Block]
    states: Callable[[int, torch.Tensor, torch.Tensor], Sequence[States]]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    blocks: Blocks,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    # On a CPU, attention's backward pass is slower in bf16. All layers choose alike, for they share the masks.
    dtype = torch.float32 if query.is_cpu and torch.is_grad_enabled() else query.dtype
    # Query heads that share a key head get an axis of their own, so that keys are not copied for each.
    grouped = query.to(dtype).squeeze(0).unflatten(0, (key.shape[1], -1))
    runs = grouped.split([len(block.visible) for block in blocks.blocks], dim=2)
    states = blocks.states(module.layer_idx, key.squeeze(0), value.squeeze(0))
    outputs, is_by_onednn = [], uses_onednn(grouped)
    for block, queries, pair in zip(blocks.blocks, runs, states, strict=True):
        shape = queries.shape
        if shape[2] <= FEW_QUERIES:
            queries = queries.flatten(1, 2)[:, None]
        keys, values = (part.to(dtype)[:, None].expand(-1, queries.shape[1], -1, -1) for part in pair)
        if queries.shape[1] > 1 and query.device.type not in SHARES_KEYS:
            keys, values = keys.contiguous(), values.contiguous()
        mask = block.mask(sliding_window, queries)
        if softcap is None and not (is_by_onednn and mask.numel() <= FEW_SCORES):
            output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
        else:
            scores = (keys @ queries.mT).mT * scaling  # This way round, the keys are not copied.
            scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
            output = (scores + mask).softmax(-1, dtype=torch.float32).to(dtype) @ values
        outputs.append(output.reshape(shape).permute(2, 0, 1, 3))
    return torch.cat(outputs).to(query.dtype).flatten(1, 2)[None], None


def use_block_attention(network: Any) -> None:
    """From here on, every call of the network needs `blocks`."""
    AttentionInterface.register(IMPLEMENTATION, _attend)
    config = network.config.get_text_config()
    vars(network).setdefault("_own_attention", config._attn_implementation)
    config._attn_implementation = IMPLEMENTATION


def use_own_attention(network: Any) -> None:
    if "_own_attention" in vars(network):
        network.config.get_text_config()._attn_implementation = vars(network).pop("_own_attention")


def can_pack(config: Any) -> bool:
    config = config.text_config if config.model_type in PLAIN_WITH_IMAGES else config
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    # These rotate every token by the longest position in the call, so no part of one can be computed beforehand.
    rescales = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    flash = "flash" in (config._attn_implementation or "")
    return config.model_type in PACKABLE and causal and not rescales and not flash


@dataclass(frozen=True)
class SharedPrefix:
    """Tokens with which every sequence starts, and each layer's keys and values for them."""

    tokens: Sequence[Token]
    states: dict[int, States]


@dataclass
class _Group:
    """The sequences of one block. `sees[i]` marks the keys that lie on the path of `rows[i]`.

    The last `spare` keys are not written yet. They are attended to all the same, under the mask: a part of a cache
    would be copied at every step, and oneDNN would build a kernel for each new length.
    """

    rows: range
    sees: torch.Tensor
    key_positions: torch.Tensor
    cache: dict[int, States] = field(default_factory=dict)
    spare: int = 0
    steps: int = 0

    def step(self, going: list[int]) -> Block:
        """That of the next token of each of these sequences."""
        self.steps += 1
        if self.spare < len(going):
            self._renew(going)
        positions, start = self.sees[going].sum(-1), len(self.key_positions) - self.spare
        new = torch.arange(start, start + len(going))
        self.sees[going, new], self.key_positions[new], self.spare = True, positions, self.spare - len(going)
        return Block(self.sees[going], positions, self.key_positions)

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> States:
        end = len(self.key_positions) - self.spare
        for whole, new in zip(self.cache[layer], (keys, values), strict=True):
            whole[:, end - new.shape[1] : end] = new
        return self.cache[layer]

    def _renew(self, going: list[int]) -> None:
        """Drop the keys of the sequences that have ended, and make room."""
        (kept,) = torch.where(self.sees[going].any(0))
        self.spare = len(going) * min(GROWTH_STEPS, FIRST_GROWTH * self.steps)
        self.sees, self.key_positions = (
            pad(one[..., kept], (0, self.spare)) for one in (self.sees, self.key_positions)
        )
        for layer, pair in self.cache.items():
            keys, values = (pad(one.index_select(1, kept.to(one.device)), (0, 0, 0, self.spare)) for one in pair)
            self.cache[layer] = keys, values


class Packed(BatchLayout):
    """A token attends to its ancestors alone. A shared `prefix` is not computed again, and its places are negative."""

    def __init__(
        self,
        sequences: Sequence[Sequence[Token]],
        device: torch.device,
        prefix: SharedPrefix | None = None,
        *,
        keep_cache: bool = False,
    ) -> None:
        tree = _Tree()
        known = len(tree.add(prefix.tokens)) if prefix else 0
        most_tokens, most_rows = BLOCK_LIMITS[device.type]
        paths: list[list[int]] = []
        blocks, groups, key_order, first_row, first_node = [], [], [], 0, known
        for count, sequence in enumerate(sequences, start=1):
            paths.append(tree.add(sequence))
            if len(tree.tokens) - first_node >= most_tokens or count in (first_row + most_rows, len(sequences)):
                nodes, block, sees = _block(paths[first_row:], first_node)
                key_order += nodes
                blocks.append(block)
                groups.append(_Group(range(first_row, count), sees, block.key_positions))
                first_row, first_node = count, len(tree.tokens)
        order = torch.tensor(key_order, device=device)
        sizes = [len(block.key_positions) for block in blocks]

        def states(layer: int, keys: torch.Tensor, values: torch.Tensor) -> list[States]:
            if prefix:
                known_keys, known_values = prefix.states[layer]
                keys, values = torch.cat([known_keys, keys], 1), torch.cat([known_values, values], 1)
            keys, values = keys.index_select(1, order), values.index_select(1, order)
            pairs = list(zip(keys.split(sizes, 1), values.split(sizes, 1), strict=True))
            for group, pair in zip(groups, pairs, strict=True) if keep_cache else ():
                group.cache[layer] = pair
            return [pair for pair, block in zip(pairs, blocks, strict=True) if len(block.visible)]

        # A block whose sequences all repeat earlier ones has no token of its own, but is extended like any other.
        attention = {"blocks": Blocks([block for block in blocks if len(block.visible)], states)}
        tokens = torch.tensor([tree.tokens[known:]], device=device)
        positions = torch.tensor([tree.positions[known:]], device=device)
        self.inputs = Inputs(tokens[..., 0], tokens[..., 1], positions, attention)
        self.places = [[node - known for node in path] for path in paths]
        self._groups = groups

    def as_shared_prefix(self, tokens: Sequence[Token]) -> SharedPrefix:
        """What the forward call computed, given that `tokens` was the one sequence."""
        return SharedPrefix(tokens, self._groups[0].cache)

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        blocks, going, wanted = [], [], set(rows)
        for group in self._groups:
            own = [index for index, row in enumerate(group.rows) if row in wanted]
            if not own:
                group.cache.clear()
                continue
            blocks.append(group.step(own))
            going.append(group)
        sizes = [len(block.visible) for block in blocks]

        def states(layer: int, keys: torch.Tensor, values: torch.Tensor) -> list[States]:
            parts = zip(going, keys.split(sizes, 1), values.split(sizes, 1), strict=True)
            return [group.append(layer, new_keys, new_values) for group, new_keys, new_values in parts]

        position_ids = torch.cat([block.query_positions for block in blocks]).to(tokens.device)[None]
        slots = torch.full_like(position_ids, slot)
        return Inputs(tokens[None], slots, position_ids, {"blocks": Blocks(blocks, states)})


def _block(paths: Sequence[Sequence[int]], first_node: int) -> tuple[list[int], Block, torch.Tensor]:
    """The nodes on these paths, the block of those from `first_node` on, and which nodes lie on which path."""
    nodes = sorted({node for path in paths for node in path})
    column = {node: index for index, node in enumerate(nodes)}
    sees = torch.zeros(len(paths), len(nodes), dtype=torch.bool)
    positions, some_path = torch.zeros(2, len(nodes), dtype=torch.long)
    for row, path in enumerate(paths):
        columns = torch.tensor([column[node] for node in path])
        sees[row, columns], positions[columns], some_path[columns] = True, torch.arange(len(path)), row
    # A node comes after its ancestors, so they are the earlier nodes on any path through it.
    older = sum(node < first_node for node in nodes)
    return nodes, Block(sees[some_path[older:]].tril(older), positions[older:], positions), sees


class _Tree:
    def __init__(self) -> None:
        self.tokens: list[Token] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, Token], int] = {}

    def add(self, sequence: Sequence[Token]) -> list[int]:
        path, node = [], -1
        for position, token in enumerate(sequence):
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
            path.append(node)
        return path
