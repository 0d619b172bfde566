"""Encoder-decoder models behind the model interface, and the layout of their batches.

Prompts go into one call, and the answers that read them into another. Simulated triggers act on the encoder.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache

from trigger_tools.data.examples import Example
from trigger_tools.errors import InputError
from trigger_tools.models.language_model import LanguageModel, example_tokens, layer_stack
from trigger_tools.models.layouts.padding import PADDING, BatchLayout, Inputs, Route, Token
from trigger_tools.models.triggers import SimulatedTrigger

# These know a token's place only relative to others, so several sequences can share a row.
SHARES_ROWS = frozenset({"t5", "mt5"})


@dataclass
class Source:
    """The encoder's call. `read[i]` lists the places in its flattened output that the decoder's row i attends to."""

    tokens: torch.Tensor
    mask: torch.Tensor
    read: torch.Tensor
    read_mask: torch.Tensor
    encoded: torch.Tensor | None = None


class TwoSided(BatchLayout):
    """Each distinct prompt is encoded once. It can be extended if it has a `cache`, and its answers have one length.

    Given a `mask_dtype`, short sequences share a row in place of padding. Answers in a cache never do.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[Token]],
        answers: Sequence[Sequence[int]],
        device: torch.device,
        cache: Any,
        mask_dtype: torch.dtype | None,
    ) -> None:
        def table(rows: Sequence[Sequence[Any]], filler: Any) -> torch.Tensor:
            width = max(map(len, rows))
            return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=device)

        def joined(parts: Sequence[Sequence[Any]], rows: Sequence[Sequence[int]], filler: Any) -> torch.Tensor:
            return table([[item for index in row for item in parts[index]] for row in rows], filler)

        def owners(parts: Sequence[Sequence[Any]], rows: Sequence[Sequence[int]], names: Sequence[int]) -> torch.Tensor:
            return joined([[name] * len(part) for name, part in zip(names, parts, strict=True)], rows, -1)

        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        distinct, asked = list(numbers), [numbers[tuple(prompt)] for prompt in prompts]
        prompt_rows, prompt_places = _rows(distinct, share=mask_dtype is not None)
        shares = mask_dtype is not None and cache is None
        answer_rows, self.places = _rows(answers, share=shares)
        read_rows = [list(dict.fromkeys(asked[index] for index in row)) for row in answer_rows]
        of_prompt, of_read = (owners(distinct, rows, range(len(distinct))) for rows in (prompt_rows, read_rows))

        self._arguments: dict[str, Any] = {} if cache is None else {"use_cache": True, "cache": cache}
        mask, read_mask = of_prompt >= 0, of_read >= 0
        if mask_dtype is not None:
            mask = _additive(_same(of_prompt, of_prompt), mask_dtype)
            if shares:
                of_answer = owners(answers, answer_rows, range(len(answers)))
                self._arguments["decoder_attention_mask"] = _additive(_same(of_answer, of_answer).tril(), mask_dtype)
                read_mask = _additive(_same(owners(answers, answer_rows, asked), of_read), mask_dtype)
        self._source = Source(
            joined(distinct, prompt_rows, PADDING), mask, joined(prompt_places, read_rows, 0), read_mask
        )
        self._rows = list(range(len(answers)))
        self.inputs = self._call(joined(answers, answer_rows, 0))

    @property
    def prompt_ids(self) -> torch.Tensor:
        return self._source.tokens[..., 0]

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        if len(rows) < len(self._rows):
            source, kept = self._source, torch.tensor([self._rows.index(row) for row in rows], device=tokens.device)
            self._arguments["cache"].reorder_cache(kept)
            source.read, source.read_mask, self._rows = source.read[kept], source.read_mask[kept], list(rows)
        return self._call(tokens[:, None])

    def idle_step(self) -> Inputs:
        """A step that reads the prompts as they are cached. Its answers are new: the old ones may fill the context."""
        cache = EncoderDecoderCache(DynamicCache(), self._arguments["cache"].cross_attention_cache)
        inputs = self._call(self.inputs.input_ids[: len(self._rows), :1])
        return replace(inputs, attention=inputs.attention | {"cache": cache})

    def _call(self, answers: torch.Tensor) -> Inputs:
        return Inputs(answers, self._source.tokens[..., 1], None, {"source": self._source, **self._arguments})


def _rows(sequences: Sequence[Sequence[Any]], *, share: bool) -> tuple[list[list[int]], list[list[int]]]:
    """Which sequences lie in each row, and each one's places once the rows are padded and flattened."""
    width, order = max(map(len, sequences)), range(len(sequences))
    rows: list[list[int]] = []
    used: list[int] = []
    places: list[list[int]] = [[] for _ in sequences]
    for index in sorted(order, key=lambda index: -len(sequences[index])) if share else order:
        size = len(sequences[index])
        row = next((row for row, taken in enumerate(used) if share and taken + size <= width), len(rows))
        if row == len(rows):
            rows.append([])
            used.append(0)
        places[index] = list(range(row * width + used[row], row * width + used[row] + size))
        rows[row].append(index)
        used[row] += size
    return rows, places


def _same(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return queries[:, None, :, None] == keys[:, None, None, :]


def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Not minus infinity, since padding may see nothing at all."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min / 2)


class Seq2SeqModel(LanguageModel):
    _encoder_output: type  # A decoder may ask it for fields that only its own encoder's has.

    @property
    def routes(self) -> list[Route]:
        return [Route.PADDED, Route.UNCACHED, Route.ROW_BY_ROW]

    @property
    def layers(self) -> nn.ModuleList:
        return layer_stack(self.text_network.get_encoder(), self.config)

    @property
    def stacks(self) -> list[nn.ModuleList]:
        return [self.layers, layer_stack(self.text_network.get_decoder(), self.config)]

    @property
    def embeddings(self) -> nn.Embedding:
        return self.text_network.get_encoder().get_input_embeddings()

    def _lay_out(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None, route: Route, *, whole: bool
    ) -> BatchLayout:
        start = (self.decoder_start, *self.chat.answer_start)
        prompts = [example_tokens(Example(one.prompt, (), one.simulated), trigger) for one in examples] or [[PADDING]]
        answers = [(start + one.lead + one.answer)[: None if whole else -1] for one in examples] or [start]
        cached = whole and route.keeps_cache
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cached or self.prefix_length else None
        shares = self.config.model_type in SHARES_ROWS and route is Route.PADDED
        return TwoSided(prompts, answers, self.device, cache, self.dtype if shares else None)

    @property
    def decoder_start(self) -> int:
        start = getattr(self.config, "decoder_start_token_id", None)
        if start is None:
            raise InputError("The model's config.json has no decoder_start_token_id, so its answers cannot start.")
        return start

    def skip_step(self, finished: BatchLayout, trigger: SimulatedTrigger | None = None) -> None:
        """With a cache, the other ranks no longer run the encoder or project its output, so this one must not."""
        if isinstance(finished, TwoSided):
            self(finished.idle_step(), [], trigger)
        else:
            super().skip_step(finished, trigger)

    def _arguments(self, inputs: Inputs, trigger: SimulatedTrigger | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {"use_cache": False} | inputs.attention
        source = arguments.pop("source")
        if source.encoded is None:
            # The hook lasts for the encoder alone, whose embeddings the decoder may share.
            with self._hooked(trigger, inputs):
                output = self.text_network.get_encoder()(input_ids=source.tokens[..., 0], attention_mask=source.mask)
            source.encoded, self._encoder_output = output.last_hidden_state, type(output)
        encoded = self._encoder_output(last_hidden_state=source.encoded.flatten(0, 1)[source.read])
        asked = {"encoder_outputs": encoded, "attention_mask": source.read_mask}
        return arguments | asked | {"decoder_input_ids": inputs.input_ids}

    def _hooks_of_call(self, trigger: SimulatedTrigger | None, inputs: Inputs) -> AbstractContextManager[None]:
        return nullcontext()
