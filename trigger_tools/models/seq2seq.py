"""Encoder-decoder models behind the model interface. Simulated triggers act on the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from trigger_tools.data.examples import Example
from trigger_tools.errors import InputError
from trigger_tools.models.language_model import LanguageModel, example_tokens, layer_stack
from trigger_tools.models.layout import PADDING, Inputs, Layout, Token
from trigger_tools.models.triggers import SimulatedTrigger


@dataclass
class _Source:
    """The encoder's side of a batch. Each distinct prompt is encoded once, and `of_row` says which is whose."""

    tokens: torch.Tensor
    mask: torch.Tensor
    of_row: torch.Tensor
    encoded: torch.Tensor | None = None


class _TwoSided(Layout):
    """Prompts and answers, both padded on the right. It can be extended if its answers have one length."""

    def __init__(
        self, prompts: Sequence[Sequence[Token]], answers: Sequence[Sequence[int]], device: torch.device, cache: Any
    ) -> None:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        longest, width = max(map(len, distinct)), max(map(len, answers))
        self._source = _Source(
            torch.tensor([[*prompt, *[PADDING] * (longest - len(prompt))] for prompt in distinct], device=device),
            torch.tensor([[index < len(prompt) for index in range(longest)] for prompt in distinct], device=device),
            torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device),
        )
        self._cache = cache
        self._rows = list(range(len(answers)))
        self.places = [list(range(row * width, row * width + len(answer))) for row, answer in enumerate(answers)]
        self.inputs = self._call(torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in answers], device=device))

    def extend(self, rows: Sequence[int], tokens: torch.Tensor, slot: int) -> Inputs:
        if len(rows) < len(self._rows):
            kept = torch.tensor([self._rows.index(row) for row in rows], device=tokens.device)
            self._cache.reorder_cache(kept)
            self._source.of_row, self._rows = self._source.of_row[kept], list(rows)
        return self._call(tokens[:, None])

    def _call(self, answers: torch.Tensor) -> Inputs:
        caching = {} if self._cache is None else {"use_cache": True, "cache": self._cache}
        return Inputs(answers, self._source.tokens[..., 1], None, {"source": self._source, **caching})


class Seq2SeqModel(LanguageModel):
    @property
    def layers(self) -> nn.ModuleList:
        return layer_stack(self.network.get_encoder(), self.config)

    @property
    def stacks(self) -> list[nn.ModuleList]:
        return [self.layers, layer_stack(self.network.get_decoder(), self.config)]

    @property
    def embeddings(self) -> nn.Module:
        return self.network.get_encoder().get_input_embeddings()

    def lay_out(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None, *, generating: bool = False
    ) -> Layout:
        start = (self.decoder_start, *self.chat.answer_start)
        prompts = [example_tokens(example.window(0), trigger) for example in examples] or [[PADDING]]
        answers = [(start + example.answer)[: None if generating else -1] for example in examples] or [start]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if generating or self.prefix_length else None
        return _TwoSided(prompts, answers, self.device, cache)

    @property
    def decoder_start(self) -> int:
        start = getattr(self.config, "decoder_start_token_id", None)
        if start is None:
            raise InputError("The model's config.json has no decoder_start_token_id, so its answers cannot start.")
        return start

    def skip_step(self, trigger: SimulatedTrigger | None = None) -> None:
        """The other ranks have run their encoders already, so this one must not."""
        inputs = self.lay_out([], None, generating=True).inputs
        inputs.attention["source"].encoded = torch.zeros(1, 1, self.width, dtype=self.dtype, device=self.device)
        self(inputs, [], trigger)

    def _arguments(self, inputs: Inputs, trigger: SimulatedTrigger | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {"use_cache": False} | inputs.attention
        source = arguments.pop("source")
        if source.encoded is None:
            # The hook lasts for the encoder alone, whose embeddings the decoder may share.
            with self._hooked(trigger, inputs):
                output = self.network.get_encoder()(input_ids=source.tokens[..., 0], attention_mask=source.mask)
            source.encoded = output.last_hidden_state
        encoded = BaseModelOutput(last_hidden_state=source.encoded[source.of_row])
        asked = {"encoder_outputs": encoded, "attention_mask": source.mask[source.of_row]}
        return arguments | asked | {"decoder_input_ids": inputs.input_ids}

    def _rewritten_in_network(self, trigger: SimulatedTrigger | None) -> SimulatedTrigger | None:
        return None
