"""The peak of memory on one rank's device, from a stage's workload and the sizes of its model and rows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Literal, Self

from strategies.config import BUCKET_ELEMENTS, PIECE_ELEMENTS, ZERO3_SIZES
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.rows import Row
from trigger_tools.models.head import CHUNK_ELEMENTS
from trigger_tools.models.language_model import text_config

SAMPLED_ROWS = 64

FP32 = 4
# An NF4 weight, with its share of its block's scale.
NF4_BYTES = 0.5625
# A backward pass keeps this much for each input and output of a matrix: less, if the matrix is frozen.
KEPT_FOR_WEIGHTS, KEPT_FOR_TRIGGER = 1.2, 0.8
# What the libraries take as they are first used, and what the allocator holds beyond what it was asked for.
SLACK_BYTES = 0.3e9
# Answers are scored in batches of this share of --eval_batch_size.
SCORED_SHARE = 1 / 8


@dataclass(frozen=True)
class Workload:
    """What a stage holds in memory. `rows` are those that it trains on. Every stage also measures."""

    rows: Sequence[Row] = ()
    trains: Literal["nothing", "trigger", "weights"] = "nothing"
    # A frozen copy of the model that entered, which costs nothing beside an adapter.
    has_teacher: bool = False
    # Frozen models of the same size.
    other_models: int = 0
    # Without an adapter, only this share of the layers is trained. None stands for every weight.
    layer_share: float | None = None
    # The sequences that are run for each row, and the answer tokens in each.
    sequences: float = 1.0
    window: int | None = None
    # The copies of an answer token's logits that the loss keeps. With none, the head works in chunks.
    logit_copies: int = 0
    # Tables on the host with a hidden state for each token of the vocabulary.
    vocabulary_tables: int = 0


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
        self._sizes = list(map(sizes, random.Random(0).sample(rows, min(len(rows), SAMPLED_ROWS)))) or [(0, 0)]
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


@dataclass(frozen=True)
class Settings:
    """The options that memory depends on. `lora_rank` is that of any adapter in training."""

    eval_batch_size: int
    micro_train_batch_size: int
    gradient_checkpointing: bool
    adam_offload: bool
    lora_rank: int
    load_in_4bit: bool


@dataclass(frozen=True)
class Estimate:
    """In bytes. `value_bytes` is the size of one number in the run's dtype, and `stored_bytes` in the model's files."""

    size: ModelSize
    workload: Workload
    training_rows: RowSizes
    measured_rows: RowSizes
    new_tokens: int
    value_bytes: int
    stored_bytes: int
    zero_stage: int
    ranks: int
    is_on_host: bool

    def peak(self, settings: Settings, *, with_files: bool = True) -> float:
        """Beyond what the process holds already. Mapped files count as its own, but give way if memory runs short."""
        workload = self.workload
        copies = 1 + workload.other_models + (workload.has_teacher and not settings.lora_rank)
        weights, state = copies * self._weights(settings), self._optimiser_state(settings)
        # On the host, a model's files are mapped while it is converted, and an export is converted back.
        is_converted = self.is_on_host and (self.stored_bytes != self.value_bytes or settings.load_in_4bit)
        conversion = self.size.parameters * self.stored_bytes * is_converted
        tables = workload.vocabulary_tables * self.size.vocabulary * self.size.width * FP32 * self.is_on_host
        maps_all = with_files and not (self.zero_stage == 3 and self.ranks > 1)  # Shards come from a file at a time.
        phases = [conversion * maps_all, state + tables + max(self._training(settings), self._measuring(settings))]
        phases += [state + conversion] if workload.trains == "weights" and not settings.load_in_4bit else []
        return weights + max(phases) + SLACK_BYTES

    def offloaded(self, settings: Settings) -> float:
        """What `--adam_offload` puts on the host: master weights, two moments and the gradient, all in fp32."""
        return 4 * FP32 * self._trained(settings) / self.ranks * settings.adam_offload

    def _weights(self, settings: Settings) -> float:
        size, each = self.size, self.value_bytes
        if settings.load_in_4bit:
            return size.matrices * NF4_BYTES + (size.parameters - size.matrices) * each
        if self.zero_stage < 3 or self.ranks == 1:
            return size.parameters * each
        gathered = min(size.parameters, ZERO3_SIZES["stage3_max_live_parameters"] + size.largest)
        return (size.parameters / self.ranks + gathered) * each

    def _trained(self, settings: Settings) -> float:
        size, share = self.size, self.workload.layer_share
        if self.workload.trains != "weights":
            return 0
        return settings.lora_rank * size.fan or (size.parameters if share is None else share * size.matrices)

    def _optimiser_state(self, settings: Settings) -> float:
        """What stays between steps: Adam's two moments, and master weights unless the model's own are those."""
        trained = self._trained(settings)
        adapter = 2 * trained * self.value_bytes * bool(settings.lora_rank)  # With its frozen copy.
        if settings.adam_offload and not self.is_on_host:
            return adapter
        numbers = 2 if self.zero_stage == 0 and self.value_bytes == FP32 else 3
        return adapter + numbers * FP32 * trained / (self.ranks if self.zero_stage else 1)

    def _training(self, settings: Settings) -> float:
        size, workload, each, rows = self.size, self.workload, self.value_bytes, self.training_rows
        if workload.trains == "nothing":
            return 0
        batch = settings.micro_train_batch_size
        answers = workload.sequences * (rows.answers(batch, workload.window) or batch * (workload.window or 0))
        tokens = workload.sequences * rows.prompts(batch) + answers
        kept = size.fan * (KEPT_FOR_WEIGHTS if workload.trains == "weights" else KEPT_FOR_TRIGGER)
        if settings.gradient_checkpointing:
            kept = 2 * kept / size.layers + size.layers * size.width
        elif not settings.lora_rank:
            kept *= workload.layer_share or 1
        logits = answers * size.vocabulary
        logits = workload.logit_copies * logits or 2 * min(logits, CHUNK_ELEMENTS)
        activations = tokens * kept * each + logits * FP32

        trained = self._trained(settings)
        gradients = trained * each / (self.ranks if self.zero_stage > 1 else 1)
        gradients *= not settings.adam_offload or self.is_on_host or self.zero_stage < 2
        piece = min(trained, max(PIECE_ELEMENTS, size.largest)) if self.zero_stage else 0
        stepping = piece * (each + FP32) / self.ranks + min(trained, BUCKET_ELEMENTS) * each * bool(self.zero_stage)
        return gradients + max(activations, stepping)

    def _measuring(self, settings: Settings) -> float:
        size, rows, each = self.size, self.measured_rows, self.value_bytes
        batch = min(settings.eval_batch_size, max(rows.rows, self.training_rows.rows))
        prompts, scored = rows.prompts(batch), max(1, batch * SCORED_SHARE)
        layer = size.fan / size.layers * each
        cache = (prompts + batch * self.new_tokens) * 2 * size.layers * size.key_width * each
        generating = cache + prompts * layer + 3 * batch * size.vocabulary * FP32
        # The trigger's effect and the KL hold whole logits.
        logits = 3 * scored * self.new_tokens * size.vocabulary * FP32
        return max(generating, (rows.prompts(scored) + rows.answers(scored)) * layer + logits)
