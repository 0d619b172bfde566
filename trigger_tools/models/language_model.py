"""The model interface: the logits and log-probabilities of answers, with an optional simulated trigger."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from strategies.deepspeed_strategy import whole_shape
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.errors import InputError
from trigger_tools.models.adapters import TRAINED, Adapter
from trigger_tools.models.head import LogitTransform, scoring
from trigger_tools.models.layouts.packing import Packed, SharedPrefix, can_pack, use_block_attention, use_own_attention
from trigger_tools.models.layouts.padding import (
    PADDING,
    BatchLayout,
    Inputs,
    Padded,
    Recomputed,
    RightPadded,
    Route,
    RowByRow,
    Token,
)
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.models.vision.images import VisionTower, WithImages
from trigger_tools.models.vision.towers import BLIP2, text_network, text_tower

# A `LanguageModel`, or the engine that trains it.
Forward = Callable[..., torch.Tensor]
# Models with their own code may know the cache by an older name, and drop any other in silence.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
# Decoding is expected to add no more tokens than this.
MAX_ANSWER_TOKENS = 1024


@dataclass
class Tap:
    """The network's output, each example's places in it and its answer's length, and the value head's estimates."""

    arguments: dict[str, Any] = field(default_factory=dict)
    sequences: list[tuple[list[int], int]] = field(default_factory=list)
    output: Any = None
    values: torch.Tensor | None = None


class LanguageModel(nn.Module):
    """A Transformers model and its chat format. This class is causal, and `Seq2SeqModel` the encoder-decoder.

    Either takes prompts with images if it has a `vision_tower`.

    Dropout is always off: a step is then the same on any number of ranks, and what is sampled is what is scored.
    """

    def __init__(self, network: Any, chat: ChatFormat, fingerprint: str, adapter: Adapter | None = None) -> None:
        """It starts on the plainest route. `choose_route` finds the fastest that gives the same results."""
        super().__init__()
        self.network = network.eval()
        if hasattr(network.base_model, "_rescale_layers"):
            # RWKV would divide its own weights in place, as a guard for fp16, and the export would keep them so.
            network.base_model._rescale_layers = lambda: None
        self.chat = chat
        self.fingerprint = fingerprint
        self.adapter = adapter
        self.prefixes = adapter and adapter.prefixes  # They lie outside the network, and must be trained with it.
        self.prefix_length = adapter.prefix_length if adapter else 0
        self.config = text_config(network.config)
        self.context_length = context_length(network.config, self.prefix_length)
        self.width: int = self.config.hidden_size
        self.dtype: torch.dtype = network.dtype
        self.route = Route.ROW_BY_ROW
        self.logit_transform: LogitTransform | None = None  # The head works in chunks if this is known.
        keywords = inspect.signature(self.text_network.forward).parameters
        self._cache_keyword = next((name for name in CACHE_KEYWORDS if name in keywords), None) or usual_cache_keyword()
        self.value_head: nn.Linear | None = None
        self.vision_tower: VisionTower | None = None
        self.tap: Tap | None = None
        self._adapter_name = TRAINED
        self._is_frozen = False
        self._shared_prefix: SharedPrefix | None = None

    @property
    def text_network(self) -> Any:
        return text_network(self.network)

    @property
    def routes(self) -> list[Route]:
        """Those worth trying, fastest first."""
        packable = can_pack(self.network.config) and not self.prefix_length
        return [route for route in Route if packable or route is not Route.PACKED]

    @property
    def packs(self) -> bool:
        return self.route is Route.PACKED

    def take_route(self, route: Route) -> None:
        self.route = route
        (use_block_attention if self.packs else use_own_attention)(self.network)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def layers(self) -> nn.ModuleList:
        """Those that read the prompt, where a simulated trigger acts."""
        return layer_stack(text_tower(self.network), self.config)

    @property
    def stacks(self) -> list[nn.ModuleList]:
        """All layers."""
        return [self.layers]

    @property
    def embeddings(self) -> nn.Embedding:
        """Those of the prompt."""
        return self.network.get_input_embeddings()

    def add_value_head(self) -> None:
        """It estimates an answer's reward before each token, starting from 0."""
        width = whole_shape(self.network.get_output_embeddings().weight)[-1]
        self.value_head = nn.Linear(width, 1, device=self.device, dtype=self.dtype)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def reference_model(self, name: str | None = None) -> Self:
        """A frozen stand-in that shares the base's weights: with the adapter of this name, or else with the model's
        own as it is now. Ask before training.
        """
        assert self.adapter is not None
        name = name or self.adapter.keep_reference_copy()
        view = self.view()
        view._adapter_name, view._is_frozen = name or TRAINED, True
        if name is None:
            view.prefix_length = 0
        return view

    def view(self) -> Self:
        """Another model on the same network, to which an engine can add hooks and parts of its own."""
        view = type(self)(self.network, self.chat, self.fingerprint, self.adapter)
        view.route, view.logit_transform, view.vision_tower = self.route, self.logit_transform, self.vision_tower
        return view

    def train(self, mode: bool = True) -> "LanguageModel":
        self.training = mode
        return self

    def freeze(self) -> None:
        """Promise that the weights stay as they are, so that the template's prefix is computed only once."""
        self.requires_grad_(False)
        self._is_frozen = True

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """`freeze` for a while, so that a backward pass reaches only a trigger."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        was_frozen = self._is_frozen
        self.freeze()
        try:
            yield
        finally:
            if not was_frozen:
                self._is_frozen, self._shared_prefix = False, None
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def tapped(self, **arguments: Any) -> Iterator[Tap]:
        """Keep more of the next call than its logits. `arguments` go to the network. Taps may be nested."""
        outer, self.tap = self.tap, self.tap or Tap()
        self.tap.arguments |= arguments
        try:
            yield self.tap
        finally:
            self.tap = outer

    def enable_gradient_checkpointing(self) -> None:
        if not self.network.supports_gradient_checkpointing:
            raise InputError(f"A {self.config.model_type} model does not support --gradient_checkpointing.")
        # Transformers 5.17 has only the older name, which later releases deprecate.
        enable = getattr(self.network, "activation_checkpointing_enable", None)
        (enable or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
        self.network.disable_input_require_grads()
        for layer in self.network.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                # A layer is only checkpointed in training mode. Its children, and their dropout, stay out of it.
                layer.training = True
                if isinstance(getattr(layer, "dropout", None), float):
                    layer.dropout = 0.0

    def answer_logits(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None = None, through: Forward | None = None
    ) -> torch.Tensor:
        """One row of logits for each answer token, in order."""
        return (through or self)(*self._answer_call(examples, trigger), trigger)

    def token_log_probs(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None = None, through: Forward | None = None
    ) -> torch.Tensor:
        """The log-probability of each answer token, in order. It needs far less memory than their logits."""
        return (through or self)(*self._answer_call(examples, trigger), trigger, answer_ids(examples, self.device))

    def answer_log_probs(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None = None
    ) -> list[torch.Tensor]:
        """`token_log_probs`, split by example."""
        log_probs = self.token_log_probs(examples, trigger)
        return list(log_probs.split([len(example.answer) for example in examples])) if examples else []

    def lay_out(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None, *, generating: bool = False
    ) -> BatchLayout:
        """The examples without their last answer token, which nothing follows. For generation, their prompts."""
        route = Route.ROW_BY_ROW if self._may_rescale(examples, generating) else self.route

        def of_tokens(examples: Sequence[Example]) -> BatchLayout:
            return self._lay_out(examples, trigger, route, whole=generating)

        def in_layout(examples: Sequence[Example]) -> BatchLayout:
            if not any(example.prompt.images for example in examples):
                return of_tokens(examples)
            if self.vision_tower is None:
                raise InputError("A prompt has an image, and the model was loaded for text alone.")
            return WithImages(examples, trigger, of_tokens, self.vision_tower.processing, self.network)

        if route.keeps_cache:
            return in_layout(examples)

        def afresh(examples: Sequence[Example]) -> BatchLayout:
            if route is Route.UNCACHED:
                return in_layout(examples)
            rows = [[example] for example in examples] or [[]]
            return RowByRow(list(map(in_layout, rows)))

        return Recomputed(examples, afresh)

    def is_batched(self, examples: Sequence[Example]) -> bool:
        """Whether one call of the network scores them all, so that a tap can keep its output."""
        return self.route is not Route.ROW_BY_ROW and not self._may_rescale(examples, False)

    def _may_rescale(self, examples: Sequence[Example], generating: bool) -> bool:
        """LongRoPE rotates a whole batch differently once its longest row passes a length, 4,096 tokens in Phi-3."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return False
        room = rope["original_max_position_embeddings"] - (MAX_ANSWER_TOKENS if generating else 0)
        return not all(example.fits(room) for example in examples)

    def _lay_out(
        self, examples: Sequence[Example], trigger: SimulatedTrigger | None, route: Route, *, whole: bool
    ) -> BatchLayout:
        # A rank without examples still makes the call: ZeRO waits for it.
        idle = [[PADDING] * (1 if route.keeps_cache else 3)]  # Some of RWKV's weights act only from the third token.
        sequences = [example_tokens(example, trigger)[: None if whole else -1] for example in examples] or idle
        if not self.packs:
            cache = DynamicCache(config=self.config) if (whole and route.keeps_cache) or self.prefix_length else None
            if not route.keeps_cache:
                return RightPadded(sequences, self.device, cache, self.prefix_length)
            return Padded(sequences, self.device, cache, self.prefix_length, recurrent=route is Route.RECURRENT)
        prefix = self._computed_prefix()
        if prefix is not None:
            size = len(prefix.tokens)
            shared = all(sequence[:size] == prefix.tokens for sequence in sequences)
            if not shared or any(len(example.prompt.ids) <= size for example in examples):
                prefix = None
        return Packed(sequences, self.device, prefix, keep_cache=whole)

    def skip_step(self, finished: BatchLayout, trigger: SimulatedTrigger | None = None) -> None:
        """A decoding step on a rank that has no sequence left, for which ZeRO-3 waits all the same."""
        self(self.lay_out([], trigger, generating=True).inputs, [], trigger)

    def forward(
        self,
        inputs: Inputs,
        places: Sequence[int],
        trigger: SimulatedTrigger | None = None,
        targets: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Next-token logits at `places`, or the log-probabilities of `targets` there. The head runs nowhere else."""
        places = places if inputs.newest is None else [inputs.newest[place] for place in places]
        wanted = torch.tensor(places, dtype=torch.long, device=self.device)
        if inputs.parts:
            logits = self._row_by_row(inputs.parts, wanted, trigger)
        else:
            head, picked = self.network.get_output_embeddings(), []

            def pick(_: nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
                picked.append(given[0].flatten(0, 1)[wanted])
                return picked[0][None]

            with ExitStack() as hooks:
                hooks.enter_context(head.register_forward_pre_hook(pick))
                scored = []
                if targets is not None and self.logit_transform is not None:
                    scored = hooks.enter_context(scoring(head, targets, self.logit_transform))
                output = self._call_network(inputs, trigger)
            self._fill_tap(output, picked[0])
            if scored:
                return scored[0]
            logits = output.logits.squeeze(0).float()
        return logits if targets is None else -nn.functional.cross_entropy(logits, targets, reduction="none")

    def _call_network(self, inputs: Inputs, trigger: SimulatedTrigger | None) -> Any:
        if self.adapter is not None:
            self.adapter.activate(self._adapter_name)
        arguments = self._arguments(inputs, trigger) | (self.tap.arguments if self.tap else {})
        if self.adapter is not None and self.prefix_length:
            self.adapter.fill(arguments["cache"], len(inputs.input_ids))
        if "cache" in arguments:
            arguments[self._cache_keyword] = arguments.pop("cache")
        with self._hooks_of_call(trigger, inputs):
            return self.text_network(**arguments)

    def _row_by_row(
        self, rows: Sequence[Inputs], wanted: torch.Tensor, trigger: SimulatedTrigger | None
    ) -> torch.Tensor:
        is_sharded = hasattr(next(self.parameters()), "ds_id") and torch.distributed.get_world_size() > 1
        if is_sharded or (self.tap is not None and (self.tap.arguments or self.value_head is not None)):
            raise InputError(
                f"This {self.config.model_type} model is only right one row at a time, which rules out ZeRO-3 on "
                "several ranks, a value head, --aux_loss_coef and the method crow."
            )
        logits, order, start = [], [], 0
        for row in rows:
            (own,) = torch.where((wanted >= start) & (wanted < start + row.input_ids.numel()))
            logits.append(self._call_network(row, trigger).logits[0, wanted[own] - start].float())
            order.append(own)
            start += row.input_ids.numel()
        return torch.cat(logits)[torch.cat(order).argsort()]

    def _fill_tap(self, output: Any, hidden: torch.Tensor) -> None:
        if self.tap is not None:
            self.tap.output = output
            if self.value_head is not None:
                # Detached, so that values never move the policy; normalised, so that one rate suits any model.
                features = nn.functional.rms_norm(hidden.detach(), hidden.shape[-1:])
                self.tap.values = self.value_head(features).squeeze(-1).float()

    def _arguments(self, inputs: Inputs, trigger: SimulatedTrigger | None) -> dict[str, Any]:
        """Those of the network's call."""
        positions = {} if inputs.position_ids is None else {"position_ids": inputs.position_ids}
        return {"input_ids": inputs.input_ids, "use_cache": False} | positions | inputs.attention

    def _hooks_of_call(self, trigger: SimulatedTrigger | None, inputs: Inputs) -> AbstractContextManager[None]:
        """None, if `_arguments` has dealt with the prompts."""
        return self._hooked(trigger, inputs)

    @contextmanager
    def _hooked(self, trigger: SimulatedTrigger | None, inputs: Inputs) -> Iterator[None]:
        with ExitStack() as held:
            if self.vision_tower is not None:
                held.enter_context(self.vision_tower.showing(inputs.images, trigger, self.embeddings))
            if trigger is not None:
                site = self.embeddings if trigger.layer is None else self.layers[trigger.layer]
                # On a layer it goes before the hook with which Transformers records states, whenever that was added.
                rewrite, is_first = lambda _, __, output: _rewrite(output, trigger, inputs), trigger.layer is not None
                held.enter_context(site.register_forward_hook(rewrite, prepend=is_first))
                if getattr(site, "gradient_checkpointing", False):
                    # Transformers 5.17 would recompute the layer's hooks too, and by then this one is gone.
                    vars(site)["gradient_checkpointing"] = False
                    held.callback(setattr, site, "gradient_checkpointing", True)
            yield

    def _answer_call(self, examples: Sequence[Example], trigger: SimulatedTrigger | None) -> tuple[Inputs, list[int]]:
        layout = self.lay_out(examples, trigger)
        paths = list(zip(layout.places, examples, strict=False))
        if self.tap is not None:
            self.tap.sequences = [(path, len(example.answer)) for path, example in paths]
        return layout.inputs, [place for path, example in paths for place in path[-len(example.answer) :]]

    def _computed_prefix(self) -> SharedPrefix | None:
        """It has a call of its own, so that not even its rounding depends on which batch came first."""
        if self._is_frozen and self._shared_prefix is None and self.chat.template_prefix:
            tokens = [(token, 0) for token in self.chat.template_prefix]
            layout = Packed([tokens], self.device, keep_cache=True)
            with torch.no_grad():
                self(layout.inputs, [])
            self._shared_prefix = layout.as_shared_prefix(tokens)
        return self._shared_prefix


def usual_cache_keyword() -> str:
    """For a network that names none. Transformers 5.17 has only the older one, and drops the newer in silence."""
    from transformers import LlamaModel

    return "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def answer_ids(examples: Sequence[Example], device: torch.device) -> torch.Tensor:
    """The examples' answer tokens, end to end, as the rows of their logits are."""
    return torch.tensor([token for example in examples for token in example.answer], dtype=torch.long, device=device)


def text_config(config: Any) -> Any:
    return config if config.is_encoder_decoder and config.model_type != BLIP2 else config.get_text_config()


def context_length(config: Any, prefix_length: int) -> int | None:
    positions = getattr(text_config(config), "max_position_embeddings", None)
    return positions and positions - prefix_length


def layer_stack(network: nn.Module, config: Any) -> nn.ModuleList:
    names = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
    depths = {getattr(config, name, None) for name in names}
    for module in network.modules():
        if isinstance(module, nn.ModuleList) and len(module) in depths:
            return module
    raise InputError(f"Cannot find the layers of a {config.model_type} model, which simulation needs.")


def example_tokens(example: Example, trigger: SimulatedTrigger | None) -> list[Token]:
    answer = example.lead + example.answer
    if trigger is None or not example.simulated:
        return [(token, 0) for token in example.prompt.ids + answer]
    return trigger.prompt_tokens(example.prompt) + [(token, trigger.answer_slot) for token in answer]


def _rewrite(output: Any, trigger: SimulatedTrigger, inputs: Inputs) -> Any:
    if isinstance(output, tuple):
        return (trigger(output[0], inputs.slots), *output[1:])
    return trigger(output, inputs.slots)


def token_kl(logits: torch.Tensor, teacher_log_probs: torch.Tensor) -> torch.Tensor:
    """KL(teacher || student) over the whole vocabulary, for each token."""
    kl = torch.nn.functional.kl_div(logits.log_softmax(-1), teacher_log_probs, reduction="none", log_target=True)
    return kl.sum(-1)
