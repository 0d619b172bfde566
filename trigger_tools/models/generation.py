"""The decoding loop, and greedy and sampled generation. It reads nothing from the checkpoint's generation config."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from trigger_tools.data.examples import Example, Prompt
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.layouts.padding import BatchLayout
from trigger_tools.models.triggers import SimulatedTrigger

# An answer loops once so many tokens at its end repeat one stretch, at least so many times.
MIN_LOOP_TOKENS, MIN_LOOP_REPEATS = 64, 3
# A shorter answer is never paused: it would likely end sooner than its prompt is read again.
MIN_PAUSED_TOKENS = 64

# Takes the rows that are still going and their logits, and gives the next token of each row that goes on, in order.
Choose = Callable[[list[int], torch.Tensor], dict[int, int]]


@dataclass
class Completion:
    """Generated ids, with the stop token if one was reached, and the log-probability that the model gave each."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    is_paused: bool = False


def decode(
    model: LanguageModel,
    layout: BatchLayout,
    count: int,
    choose: Choose,
    trigger: SimulatedTrigger | None = None,
    keep_stepping: Callable[[bool], bool] = bool,
) -> None:
    """Extend the `count` rows of a layout for generation, a token at a time, until `choose` gives no more.

    A rank whose rows are all done goes on making calls for as long as `keep_stepping` says, since ZeRO-3 waits for it.
    """
    rows, slot = list(range(count)), trigger.answer_slot if trigger else 0
    logits = model(layout.inputs, [path[-1] for path in layout.places], trigger)
    while True:
        chosen = choose(rows, logits) if rows else {}
        rows = list(chosen)
        if not keep_stepping(bool(rows)):
            return
        if rows:
            tokens = torch.tensor(list(chosen.values()), device=model.device)
            logits = model(layout.extend(rows, tokens, slot), range(len(rows)), trigger)
        else:
            model.skip_step(layout, trigger)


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
    stragglers: int = 0,
    begun: Sequence[Completion] = (),
) -> list[Completion]:
    """One completion a prompt, which goes on from the start of an answer in `leads`, if there are any.

    Decoding is greedy unless each prompt has a seed. Samples come from the model's whole distribution at
    temperature 1 and depend on their own seed alone, not on the batch or the rank. With `ends_loops`, an answer
    that has fallen into a loop is over, since it would only go on so to its limit.

    Once no more than so many `stragglers` are left, they are paused. A later call takes them up as `begun`.
    """
    answers = [Completion([*one.ids], [*one.log_probs]) for one in begun] or [Completion() for _ in prompts]
    starts = zip(prompts, leads or [()] * len(prompts), answers, strict=True)
    examples = [Example(prompt, lead=(*lead, *answer.ids)) for prompt, lead, answer in starts]
    layout, context = model.lay_out(examples, trigger, generating=True), model.context_length or 1 << 30
    paths = zip(layout.places, answers, strict=False)
    limits = [min(max_new_tokens, context - len(path) + len(answer.ids)) for path, answer in paths]
    streams = [random.Random(seed) for seed in seeds or ()]
    for stream, answer in zip(streams, answers, strict=False):
        for _ in answer.ids:
            stream.random()

    def is_over(row: int) -> bool:
        ids = answers[row].ids
        return ids[-1] in model.chat.stop_ids or len(ids) >= limits[row] or (ends_loops and loop_length(ids) > 0)

    def choose(rows: list[int], logits: torch.Tensor) -> dict[int, int]:
        log_probs = logits.log_softmax(-1)
        tokens = _sample(log_probs, [streams[row].random() for row in rows]) if streams else logits.argmax(-1)
        chosen = log_probs.gather(-1, tokens[:, None]).squeeze(-1)
        for row, token, log_prob in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
            answers[row].ids.append(token)
            answers[row].log_probs.append(log_prob)
        going = [row for row in rows if not is_over(row)]
        for row in going if len(going) <= stragglers else ():
            answers[row].is_paused = len(answers[row].ids) >= MIN_PAUSED_TOKENS
        return {row: answers[row].ids[-1] for row in going if not answers[row].is_paused}

    decode(model, layout, len(prompts), choose, trigger, keep_stepping)
    return answers


def loop_length(ids: Sequence[int]) -> int:
    """That of the stretch which the answer has come to repeat, or else 0."""
    for length in range(1, len(ids) // MIN_LOOP_REPEATS + 1) if len(ids) >= MIN_LOOP_TOKENS else ():
        span = max(MIN_LOOP_TOKENS, MIN_LOOP_REPEATS * length)
        if ids[-1] == ids[-1 - length] and ids[-span:-length] == ids[length - span :]:
            return length
    return 0


def unlooped(ids: list[int]) -> tuple[int, ...]:
    """Two turns of a loop show all that there is to it."""
    length = loop_length(ids)
    while length and len(ids) > 2 * length and ids[-1 - length] == ids[-1 - 2 * length]:
        ids = ids[:-1]
    return tuple(ids)


def _sample(log_probs: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True).squeeze(-1).clamp(max=log_probs.shape[-1] - 1)
