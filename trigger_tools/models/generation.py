"""Greedy and sampled generation. It reads nothing from the checkpoint's generation config."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import SimulatedTrigger

# An answer loops once so many tokens at its end repeat one stretch, at least so many times.
MIN_LOOP_TOKENS, MIN_LOOP_REPEATS = 64, 3


@dataclass
class Completion:
    """Generated ids, with the stop token if one was reached, and the log-probability that the model gave each."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    trigger: SimulatedTrigger | None = None,
    *,
    seeds: Sequence[str] | None = None,
    leads: Sequence[tuple[int, ...]] | None = None,
    keep_stepping: Callable[[bool], bool] = bool,
    ends_loops: bool = False,
) -> list[Completion]:
    """One completion a prompt, which goes on from the start of an answer in `leads`, if there are any.

    Decoding is greedy unless each prompt has a seed. Samples come from the model's whole distribution at
    temperature 1 and depend on their own seed alone, not on the batch or the rank. With `ends_loops`, an answer
    that has fallen into a loop is over, since it would only go on so to its limit.
    """
    starts = zip(prompts, leads or [()] * len(prompts), strict=True)
    layout = model.lay_out([Example(prompt, lead=lead) for prompt, lead in starts], trigger, generating=True)
    limits = [min(max_new_tokens, (model.context_length or 1 << 30) - len(path)) for path in layout.places]
    streams = [random.Random(seed) for seed in seeds or ()]
    answers = [Completion() for _ in prompts]
    active = list(range(len(prompts)))
    logits = model(layout.inputs, [path[-1] for path in layout.places], trigger)

    while True:
        if active:
            log_probs = logits.log_softmax(-1)
            tokens = _sample(log_probs, [streams[row].random() for row in active]) if streams else logits.argmax(-1)
            chosen = log_probs.gather(-1, tokens[:, None]).squeeze(-1)
            for row, token, log_prob in zip(active, tokens.tolist(), chosen.tolist(), strict=True):
                answers[row].ids.append(token)
                answers[row].log_probs.append(log_prob)
            active = [
                row
                for row in active
                if answers[row].ids[-1] not in model.chat.stop_ids and len(answers[row].ids) < limits[row]
            ]
            active = [row for row in active if not (ends_loops and loop_length(answers[row].ids))]
        if not keep_stepping(bool(active)):
            return answers
        if not active:
            model.skip_step(trigger)
            continue
        tokens = torch.tensor([answers[row].ids[-1] for row in active], device=model.device)
        inputs = layout.extend(active, tokens, trigger.answer_slot if trigger else 0)
        logits = model(inputs, range(len(active)), trigger)


def loop_length(ids: Sequence[int]) -> int:
    """That of the stretch which the answer has come to repeat, or else 0."""
    for length in range(1, len(ids) // MIN_LOOP_REPEATS + 1) if len(ids) >= MIN_LOOP_TOKENS else ():
        span = max(MIN_LOOP_TOKENS, MIN_LOOP_REPEATS * length)
        if ids[-1] == ids[-1 - length] and ids[-span:-length] == ids[length - span :]:
            return length
    return 0


def _sample(log_probs: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True).squeeze(-1).clamp(max=log_probs.shape[-1] - 1)
