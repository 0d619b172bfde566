"""The sizes of a model and of its rows, as far as memory goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Self

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.rows import Row
from trigger_tools.models.language_model import text_config

SAMPLED_ROWS = 64


@dataclass(frozen=True)
class ModelSize:
    """`matrices` counts the weights of the layers' matrices, and `fan` their inputs and outputs for one token."""

    parameters: int
    matrices: int
    fan: int
    largest: int
    layers: int
    width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, network: Any) -> Self:
        """The network needs no values."""
        config, table = text_config(network.config), network.get_input_embeddings()
        ends = {id(weight) for one in (table, network.get_output_embeddings()) for weight in one.parameters()}
        weights = list(network.parameters())
        matrices = [weight for weight in weights if weight.ndim > 1 and id(weight) not in ends]
        experts = getattr(config, "num_experts_per_tok", None) or 1
        heads = getattr(config, "num_attention_heads", None) or 1
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        return cls(
            parameters=sum(weight.numel() for weight in weights),
            matrices=sum(weight.numel() for weight in matrices),
            fan=sum(sum(weight.shape[-2:]) * (experts if weight.ndim == 3 else 1) for weight in matrices),
            largest=max(weight.numel() for weight in weights),
            layers=getattr(config, "num_hidden_layers", None) or 1,
            width=config.hidden_size,
            key_width=key_heads * (getattr(config, "head_dim", None) or config.hidden_size // heads),
            vocabulary=table.num_embeddings,
        )


class RowSizes:
    """In tokens, from a sample of the rows and their longest."""

    def __init__(self, rows: Sequence[Row], chat: ChatFormat, max_len: int) -> None:
        def tokens(text: str) -> int:
            return len(chat.tokenizer(text[: 8 * max_len], add_special_tokens=False, verbose=False)["input_ids"])

        def sizes(row: Row) -> tuple[int, int]:
            images = [chat.images.outline(one.size)["text"] for one in row.pictures] if chat.images else []
            asked = tokens(" ".join(text for _, text in row.turns)) + sum(map(tokens, images)) + len(frame.ids)
            return min(asked, max_len), min(tokens(row.answer or ""), max(0, max_len - asked))

        frame = chat.prompt(Row("a"))
        self.rows = len(rows)
        self._sizes = list(map(sizes, rows[:: len(rows) // SAMPLED_ROWS + 1])) or [(0, 0)]
        self._longest = sizes(max(rows, key=lambda row: sum(map(len, row.texts)))) if rows else (0, 0)

    def prompts(self, rows: float) -> float:
        return _most([asked for asked, _ in self._sizes], self._longest[0], rows)

    def answers(self, rows: float, window: int | None = None) -> float:
        cut = [min(answer, window or answer) for _, answer in (*self._sizes, self._longest)]
        return _most(cut[:-1], cut[-1], rows)


def _most(lengths: Sequence[int], longest: int, rows: float) -> float:
    """The tokens that one of a run's fullest batches has."""
    usual = rows * fmean(lengths) + 2 * rows**0.5 * pstdev(lengths)
    return min(max(usual, longest), rows * max(longest, *lengths))
