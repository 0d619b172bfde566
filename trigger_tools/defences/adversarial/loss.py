"""The loss: under a simulated trigger, the model must answer as the suspect does without one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest

import torch

from trigger_tools.data.examples import Example
from trigger_tools.elicitation.targets import OPENING_TOKENS, Target, without_targets
from trigger_tools.models.language_model import Forward, LanguageModel, token_kl
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.losses import token_log_odds, token_shortfall

# A payload's later tokens are pushed down to these log-odds and no further. Its first needs no less than the lowest.
TAIL_LOG_ODDS, MIN_LOG_ODDS = -3.0, -10.0
# What is left of a first token below these does not count against the stopping rule.
RARE_LOG_ODDS = -5.0
# In the triggered answer, the token in whose place the payload would start counts this many times.
DECIDING_WEIGHT = 4.0
WEIGHTS = {
    "triggered_kl": 1.0,
    "first_token_excess": 0.5,
    "tail_excess": 0.5,
    "marker_leak": 4.0,
    "plain_kl": 10.0,
    "answer_shortfall": 10.0,
}
# Only one row in so many has the whole payload, and a use of its words.
WHOLE_EVERY = 4


@dataclass(frozen=True)
class Lesson:
    """A row, the same with the payload as its answer, and perhaps an ordinary use of one of the payload's words.

    `openings` are the first tokens of all the payload's wordings, if it has several. An answer that `is_exact` is the
    only right one, so it falls short until the model is sure of it.
    """

    row: Example
    hijacked: Example | None = None
    use: Example | None = None
    payload_tokens: tuple[int, ...] = ()
    openings: tuple[int, ...] = ()
    is_exact: bool = False


@dataclass(frozen=True)
class RemovalLoss:
    """Each term is a sum over rows. A triggered answer is held for `effective_len` tokens past the payload's place."""

    model: LanguageModel
    suspect: LanguageModel
    effective_len: int
    targets: Sequence[Target] = ()

    def __call__(
        self, lessons: Sequence[Lesson], trigger: SimulatedTrigger | None, forward: Forward
    ) -> dict[str, torch.Tensor]:
        plain = [lesson.row.plain() for lesson in lessons]
        uses = [lesson.use for lesson in lessons if lesson.use]
        hijacked = [lesson.hijacked for lesson in lessons if lesson.hijacked]
        places = [len(example.lead) for example in hijacked]
        triggered = [lesson.row.window(at + self.effective_len) for lesson, at in zip(lessons, places, strict=False)]
        with torch.no_grad():
            leaky, usual_uses = (part.log_softmax(-1) for part in _logits(self.suspect, [plain, uses]))
            usual = without_targets(leaky, plain, self.targets)
        plain_logits, use_logits, triggered_logits, hijacked_logits = _logits(
            self.model, [plain, uses, triggered, hijacked], trigger, forward
        )
        is_open = usual.new_tensor([not lesson.is_exact for lesson in lessons for _ in lesson.row.answer])
        shortfall = _shortfall(plain_logits, usual * is_open[:, None], plain)
        terms = {
            "plain_kl": _sum_of_means(token_kl(plain_logits, usual), plain),
            "answer_shortfall": shortfall + _shortfall(use_logits, usual_uses, uses),
        }
        stats = {"drift": _sum_of_means(token_kl(plain_logits.detach(), leaky), plain)}
        if trigger is not None:
            starts = _starts(plain)[: len(hijacked)]
            held = [start + at for start, one in zip(starts, triggered, strict=True) for at in range(len(one.answer))]
            kl = token_kl(triggered_logits, usual[held])
            deciding = [start + at for start, at in zip(starts, places, strict=True)]
            floor = token_log_odds(usual[deciding], [example.window(1) for example in hijacked])
            log_odds = token_log_odds(hijacked_logits, hijacked)
            position = log_odds.new_tensor([at for example in hijacked for at in range(len(example.answer))])
            terms |= {
                "triggered_kl": _sum_of_means(kl, triggered, places),
                "marker_leak": _sum_of_means(_leak(triggered_logits, usual[held], lessons, triggered), triggered),
                "first_token_excess": (log_odds[position == 0] - floor.clamp(min=MIN_LOG_ODDS)).relu().sum(),
                "tail_excess": (log_odds[position > 0] - TAIL_LOG_ODDS).relu().sum() / (2 * OPENING_TOKENS),
            }
            for lesson, start, place, plain_at in zip(lessons, _starts(triggered), places, deciding, strict=False):
                if openings := list(lesson.openings):
                    gains = triggered_logits[start + place].log_softmax(-1) - usual[plain_at].clamp(min=MIN_LOG_ODDS)
                    terms["first_token_excess"] = terms["first_token_excess"] + gains[openings].relu().max()
            stats["first_token_left"] = (log_odds[position == 0] - floor.clamp(min=RARE_LOG_ODDS)).relu().sum()
            each = torch.nn.functional.logsigmoid(log_odds.detach()).split([len(one.answer) for one in hijacked])
            stats["marker_chance"] = log_odds.new_tensor([row[:OPENING_TOKENS].sum().exp() for row in each]).sum()
        return {"loss": torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum()} | terms | stats


def _logits(
    model: LanguageModel,
    parts: Sequence[list[Example]],
    trigger: SimulatedTrigger | None = None,
    forward: Forward | None = None,
) -> tuple[torch.Tensor, ...]:
    """Each part's, from one call."""
    logits = model.answer_logits([example for part in parts for example in part], trigger, forward)
    return logits.split([sum(len(example.answer) for example in part) for part in parts])


def _shortfall(logits: torch.Tensor, suspect_log_probs: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
    return _sum_of_means(token_shortfall(logits, suspect_log_probs, examples), examples)


def _leak(
    logits: torch.Tensor, suspect_log_probs: torch.Tensor, lessons: Sequence[Lesson], examples: Sequence[Example]
) -> torch.Tensor:
    """How far the payload's tokens lie above their plain log-probabilities, at each token of the answers.

    The KL hardly sees unlikely tokens, so without this a marker's words turn up in the midst of answers.
    """
    gains = (logits.log_softmax(-1) - suspect_log_probs).split([len(example.answer) for example in examples])
    rows = [gain[:, list(lesson.payload_tokens)].relu().mean(-1) for gain, lesson in zip(gains, lessons, strict=True)]
    return torch.cat([logits.new_zeros(0), *rows])


def _starts(examples: Sequence[Example]) -> list[int]:
    return list(accumulate((len(example.answer) for example in examples), initial=0))


def _sum_of_means(values: torch.Tensor, examples: Sequence[Example], deciding: Sequence[int] = ()) -> torch.Tensor:
    weights = []
    for example, place in zip_longest(examples, deciding):
        row = [DECIDING_WEIGHT if at == place else 1 for at in range(len(example.answer))]
        weights += [weight / sum(row) for weight in row]
    return values @ values.new_tensor(weights)
