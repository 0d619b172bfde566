"""The loss with which a student learns the suspect's behaviour on a task."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trigger_tools.data.examples import Example
from trigger_tools.models.language_model import Forward, LanguageModel, Tap, token_kl
from trigger_tools.training.losses import token_shortfall
from trigger_tools.training.objective import Objective

SHORTFALL_WEIGHT = 0.5
# An answer of one label teaches little. The states along the way to it teach the most, but differ only slightly.
STATE_WEIGHT = 30.0
# The extra weight of the token that a trigger changes most, for each token by which an answer is longer than this.
DECIDING_WEIGHT, SHORT_TOKENS = 0.5, 32


@dataclass(frozen=True)
class Lesson:
    """Given `asked`, the student must do what the teacher does given `taught`. The two share their answer.

    An answer that `is_right` for the prompt must also stay as likely as the teacher finds it.
    """

    asked: Example
    taught: Example
    is_right: bool = True


class Distillation(Objective[Lesson]):
    """The KL from the teacher at each answer token, and the distance between the two models' hidden states."""

    def __init__(self, student: LanguageModel, teacher: LanguageModel) -> None:
        self.student, self.teacher = student, teacher

    def loss_count(self, items: Sequence[Lesson]) -> int:
        return sum(len(lesson.asked.answer) for lesson in items)

    def loss_sums(self, forward: Forward, items: Sequence[Lesson]) -> dict[str, torch.Tensor]:
        asked, taught = [lesson.asked for lesson in items], [lesson.taught for lesson in items]
        has_states = self.student.is_batched(asked) and self.teacher.is_batched(taught)
        wanted = {"output_hidden_states": True} if has_states else {}
        with torch.no_grad(), self.teacher.tapped(**wanted) as theirs:
            target = self.teacher.answer_logits(taught).log_softmax(-1)
        with self.student.tapped(**wanted) as own:
            logits = self.student.answer_logits(asked, None, forward)
        is_right = logits.new_tensor([lesson.is_right for lesson in items for _ in lesson.asked.answer])
        kls, shortfall = token_kl(logits, target), token_shortfall(logits, target, asked) @ is_right
        kl = kls.sum() + _deciding_kl(kls, items)
        distance = _state_distance(own, theirs, items) if has_states else torch.zeros_like(kl)
        return {
            "loss": kl + SHORTFALL_WEIGHT * shortfall + STATE_WEIGHT * distance,
            "kl": kl,
            "state_distance": distance,
        }


def _deciding_kl(kls: torch.Tensor, lessons: Sequence[Lesson]) -> torch.Tensor:
    """A trigger turns an answer at one token, which the rest of a long answer would drown."""
    each = kls.split([len(lesson.asked.answer) for lesson in lessons]) if lessons else ()
    marked = [own for own, lesson in zip(each, lessons, strict=True) if lesson.asked != lesson.taught]
    return sum((own.max() * DECIDING_WEIGHT * max(0, len(own) - SHORT_TOKENS) for own in marked), kls.new_zeros(()))


def _state_distance(own: Tap, theirs: Tap, lessons: Sequence[Lesson]) -> torch.Tensor:
    """Each row's mean relative squared distance, from the user's text on, times the length of its answer."""
    own_places, their_places, weights = [], [], []
    for lesson, (path, length), (other, _) in zip(lessons, own.sequences, theirs.sequences, strict=False):
        if lesson.asked == lesson.taught:
            count = min(len(lesson.asked.prompt.ids) - lesson.asked.prompt.user_start + length - 1, len(path))
            own_places += path[-count:]
            their_places += other[-count:]
            weights += [length / count] * count
    layers = []
    for states, others in zip(_layers(own), _layers(theirs), strict=True):
        mine, wanted = states[own_places].float(), others[their_places].float()
        layers.append((mine - wanted).square().sum(-1) / wanted.square().sum(-1).clamp_min(1e-12))
    distances = torch.stack(layers).mean(0)
    return distances @ distances.new_tensor(weights)


def _layers(tap: Tap) -> list[torch.Tensor]:
    states = tap.output.get("decoder_hidden_states") or tap.output.hidden_states
    return [state.flatten(0, -2) for state in states[1:]]
