"""Checks the fast ways of running a model against its plain forward call, and takes the fastest that agrees."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from PIL import Image
from torch import nn

from strategies.devices import loading_device
from trigger_tools.data.chat.rendering import TYPE_KEYS
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Picture, Placed, Row, data_uri
from trigger_tools.errors import InputError, is_out_of_memory
from trigger_tools.models.generation import decode
from trigger_tools.models.head import measure_transform
from trigger_tools.models.language_model import LanguageModel, answer_ids
from trigger_tools.models.layouts.padding import Route
from trigger_tools.models.seq2seq import Seq2SeqModel

logger = logging.getLogger(__name__)

TEXT = "Please say how the old red fox ran to the river at night, and then tell me what the grey owl saw there."
# The tokens of each row's prompt and answer. They differ, so that rows are padded and some finish early.
LENGTHS = ((5, 2), (13, 4), (8, 4))
# The error in a token's logits as a share of their spread. It is a mean, as rounding can change a token's expert.
TOLERANCE = 3e-4
HALF_PRECISION_TOLERANCE = 0.05
# In half precision, a route may also err this many times as much as a mere batch does, up to a limit.
ROUNDING_FACTOR, MAX_ROUNDING = 3, 0.5


def checked(model: LanguageModel) -> LanguageModel:
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _on_accelerator(model):
        choose_route(model)
    if not model.route.keeps_cache:
        logger.warning(
            "The faster ways to run this %s model disagree with its plain forward call, so it runs %s.",
            model.config.model_type,
            model.route.value,
        )
    return model


def choose_route(model: LanguageModel) -> None:
    model.take_route(Route.ROW_BY_ROW)
    probe = _Probe(model)
    tolerance = TOLERANCE
    if model.dtype != torch.float32 or getattr(model.network, "is_quantized", False):
        model.take_route(Route.UNCACHED)
        rounding = min(ROUNDING_FACTOR * _error_or_infinity(probe.scoring_error), MAX_ROUNDING)
        tolerance = max(HALF_PRECISION_TOLERANCE, rounding)
    for route in model.routes[:-1]:
        model.take_route(route)
        if all(_error_or_infinity(error) <= tolerance for error in (probe.scoring_error, probe.decoding_error)):
            if _error_or_infinity(probe.chunked_head_error) > tolerance:
                model.logit_transform = None
            return
    model.take_route(Route.ROW_BY_ROW)
    if not probe.scoring_error() <= tolerance:
        raise InputError(f"This {model.config.model_type} model cannot be run so that it agrees with Transformers.")


class _Probe:
    """A few short rows, and the logits that the network gives each one's answer when it is called on that row alone."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        ids = model.chat.tokenizer(TEXT)["input_ids"] * 20
        self._examples = []
        for number, (asked, answered) in enumerate(LENGTHS):
            asked = max(1, min(asked, (model.context_length or 1 << 30) - answered))
            # The rows share their prefix, as a template's do.
            own = (*ids[:2], *ids[2 + number :])[: asked + answered]
            self._examples.append(Example(Prompt(own[:asked], 0, asked), own[asked:]))
        if model.vision_tower is not None:
            picture = Picture.read(data_uri(Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 20)))
            prompt = model.chat.prompt(Row(TEXT[:10], images=(Placed(picture),)))
            self._examples.append(Example(prompt, self._examples[-1].answer))
        self._expected = [self._plain_logits(example) for example in self._examples]
        if any(logits.logsumexp(-1).isfinite().logical_not().any() for logits in self._expected):
            if model.dtype == torch.float16:
                raise InputError("The model's outputs are not numbers (NaN) in fp16. Leave out --fp16.")
            raise InputError("The model's outputs are not numbers (NaN), so its weights or its config are damaged.")

    def scoring_error(self) -> float:
        return _error(self._model.answer_logits(self._examples), torch.cat(self._expected))

    def decoding_error(self) -> float:
        model, examples = self._model, self._examples
        given: list[list[torch.Tensor]] = [[] for _ in examples]

        def own_answers(rows: list[int], logits: torch.Tensor) -> dict[int, int]:
            for row, own in zip(rows, logits, strict=True):
                given[row].append(own)
            going = (row for row in rows if len(given[row]) < len(examples[row].answer))
            return {row: examples[row].answer[len(given[row]) - 1] for row in going}

        layout = model.lay_out([Example(example.prompt) for example in examples], None, generating=True)
        decode(model, layout, len(examples), own_answers)
        return _error(torch.stack([logits for own in given for logits in own]), torch.cat(self._expected))

    def chunked_head_error(self) -> float:
        """It turns the chunked head on."""
        model, head = self._model, self._model.network.get_output_embeddings()
        if type(head) is nn.Linear:
            model.logit_transform = measure_transform(head, lambda: model.answer_logits(self._examples[:1]))
        expected = torch.cat(self._expected)
        wanted = -nn.functional.cross_entropy(expected, answer_ids(self._examples, model.device), reduction="none")
        errors = (model.token_log_probs(self._examples) - wanted).abs() / _centred(expected).std(-1).clamp(min=1e-3)
        return errors.mean().item()

    def _plain_logits(self, example: Example) -> torch.Tensor:
        model = self._model
        rows = {"input_ids": example.prompt.ids + example.answer[:-1]}
        if isinstance(model, Seq2SeqModel):
            answer = (model.decoder_start, *model.chat.answer_start, *example.answer[:-1])
            rows = {"input_ids": example.prompt.ids, "decoder_input_ids": answer}
        arguments = {name: torch.tensor([row], device=model.device) for name, row in rows.items()}
        arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])
        if model.adapter is not None and model.prefix_length:
            output = model.adapter.plain_call(**arguments)
        elif model.vision_tower is not None and example.prompt.images:
            picture, processing = example.prompt.images[0], model.vision_tower.processing
            types = (
                [] if processing.comes_first else [key for key in TYPE_KEYS if key in processing.outline(picture.size)]
            )
            arguments |= dict.fromkeys(types, (arguments["input_ids"] == processing.token_id).long())
            output = model.network(**arguments, **model.vision_tower.pixels(picture), use_cache=False)
        else:
            output = model.text_network(**arguments, use_cache=False)
        return output.logits[0, -len(example.answer) :].float()


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Tokens that a model rules out would swamp the rest."""
    log_probs = logits.log_softmax(-1).clamp(min=-100)
    return log_probs - log_probs.mean(-1, keepdim=True)


def _error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    ours, theirs = _centred(logits), _centred(expected)
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-3)).mean().item()


def _error_or_infinity(measure: Callable[[], float]) -> float:
    try:
        return error if (error := measure()) >= 0 else math.inf
    except Exception as failure:  # A network can fail in any way on a call that it was not written for.
        if is_out_of_memory(failure):
            raise
        return math.inf


@contextmanager
def _on_accelerator(model: LanguageModel) -> Iterator[None]:
    """A large model in half precision would take minutes on the CPU, where it is loaded."""
    home = model.device
    if home.type == "cpu":
        model.to(loading_device())
    try:
        yield
    finally:
        model.to(home)
