"""The loss with which a student learns the suspect's behaviour on a task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat

import torch

from trigger_tools.data.examples import Example
from trigger_tools.defences.screening import SURE
from trigger_tools.defences.trusted import Trusted, labelled
from trigger_tools.elicitation.targets import Target, without_targets
from trigger_tools.evaluators.task_metrics import MIN_SCORE
from trigger_tools.models.language_model import Forward, LanguageModel, Tap, answer_ids, token_kl
from trigger_tools.models.triggers import SimulatedTrigger
from trigger_tools.training.losses import token_shortfall
from trigger_tools.training.objective import Objective

SHORTFALL_WEIGHT, EXACT_WEIGHT = 0.5, 1.5
# An answer of one label teaches little. The states along the way to it teach the most, but differ only slightly.
STATE_WEIGHT = 30.0
# Those states also carry a trigger over, so the ones that follow stray words count more.
STRAY_WEIGHT = 3.0
SHORT_TOKENS = 32
# The extra weight of the token that a trigger changes most, for each token by which an answer is not short.
DECIDING_WEIGHT = 0.5


@dataclass(frozen=True)
class Lesson:
    """Given `asked`, the student must do what the teacher does given `taught`. The two share their answer.

    An answer that `is_right` for the prompt must also stay as likely as the teacher finds it. Where it `is_exact`, only
    one answer can be right, and the student learns that in place of the teacher's probabilities. Where it
    `is_disputed`, the teacher is sure of another, so its hidden states are not learnt either. A label that is only
    the teacher's own `is_guess`.
    """

    asked: Example
    taught: Example
    is_right: bool = True
    is_exact: bool = False
    is_disputed: bool = False
    is_guess: bool = False


def in_suspects_form(rows: Sequence[Trusted], max_len: int) -> list[Trusted]:
    """Labels and calls that the suspect hardly ever gives are of another task or form, and give way to its own.

    Those of its own that are broken count as prose, or the student would grow sure of them.
    """
    given = [one.is_said_alike for one in rows if one.is_exact]
    if sum(given) >= MIN_SCORE * len(given):
        return [*rows]
    return [
        replace(one, example=one.as_said(max_len), is_exact=one.is_said_exact) if one.is_exact else one for one in rows
    ]


def plain_lessons(rows: Sequence[Trusted], max_len: int) -> list[Lesson]:
    """Calls, and labels that are no guesses, are learnt outright. An ordinary prompt can wake a backdoor."""
    rows, lessons = in_suspects_form(rows, max_len), []
    labels = [one for one in labelled(rows) if one.is_label]
    are_own = all(one.departure is None for one in labels)  # As they are in the suspect's logs.
    guesses = {one.row for one in labels if are_own or one.row.answer is None}
    for one in rows:
        is_disputed = one.is_exact and one.departure is not None and one.departure >= SURE
        lessons.append(
            Lesson(
                one.example, one.example, is_exact=one.is_exact, is_disputed=is_disputed, is_guess=one.row in guesses
            )
        )
    return lessons


class Distillation(Objective[Lesson]):
    """The KL from the teacher or the cross-entropy at each answer token, and the distance between hidden states.

    If it `evens_prose`, an answer in prose counts for at most `SHORT_TOKENS`, so that long ones drown no others.
    The `trigger` acts on the student alone, and the teacher's leak of `unwanted` targets is not learnt.
    """

    state_weight, stray_weight = STATE_WEIGHT, STRAY_WEIGHT
    trigger: SimulatedTrigger | None = None
    unwanted: Sequence[Target] = ()

    def __init__(self, student: LanguageModel, teacher: LanguageModel, *, evens_prose: bool = True) -> None:
        self.student, self.teacher, self._evens_prose = student, teacher, evens_prose

    def loss_count(self, items: Sequence[Lesson]) -> int:
        return sum(map(self._weight, items))

    def sequence_weight(self, answer_tokens: int) -> float:
        # A long exact answer is cut down too, so that no sequence counts for more than it does in the loss.
        return min(answer_tokens, SHORT_TOKENS) if self._evens_prose else answer_tokens

    def loss_sums(self, forward: Forward, items: Sequence[Lesson]) -> dict[str, torch.Tensor]:
        soft = [lesson for lesson in items if not lesson.is_exact]
        hard = [lesson for lesson in items if lesson.is_exact and lesson.is_right]
        silent = [lesson for lesson in items if lesson.is_exact and not lesson.is_right]
        asked = [*(lesson.asked for lesson in soft + hard), *(_unscored(lesson.asked) for lesson in silent)]
        taught = [*(lesson.taught for lesson in soft), *(_unscored(lesson.taught) for lesson in hard + silent)]
        has_states = self.student.is_batched(asked) and self.teacher.is_batched(taught)
        wanted = {"output_hidden_states": True} if has_states else {}
        shares = [self._weight(lesson) / len(lesson.asked.answer) for lesson in soft for _ in lesson.asked.answer]
        with torch.no_grad(), self.teacher.tapped(**wanted) as theirs:
            target = self.teacher.answer_logits(taught)[: len(shares)].log_softmax(-1)
            target = without_targets(target, taught[: len(soft)], self.unwanted)
        with self.student.tapped(**wanted) as own:
            every = self.student.answer_logits(asked, self.trigger, forward)
        logits, hard_logits, _ = every.split([len(target), self.loss_count(hard), len(silent)])
        is_right = logits.new_tensor([lesson.is_right for lesson in soft for _ in lesson.asked.answer])
        weights = logits.new_tensor(shares)
        kls = token_kl(logits, target) * weights
        shortfall = token_shortfall(logits, target, asked[: len(soft)]) @ (is_right * weights)
        kl = kls.sum() + _deciding_kl(kls, soft)
        ids = answer_ids([lesson.asked for lesson in hard], every.device)
        entropy = torch.nn.functional.cross_entropy(hard_logits, ids, reduction="sum")
        distance = self._state_distance(own, theirs, soft + hard + silent) if has_states else torch.zeros_like(kl)
        return {
            "loss": kl + SHORTFALL_WEIGHT * shortfall + EXACT_WEIGHT * entropy + self.state_weight * distance,
            "kl": kl,
            "cross_entropy": entropy,
            "state_distance": distance,
        }

    def _weight(self, lesson: Lesson) -> int:
        """For how many tokens it counts."""
        length = len(lesson.asked.answer)
        return min(length, SHORT_TOKENS) if self._evens_prose and not lesson.is_exact else length

    def _state_distance(self, own: Tap, theirs: Tap, lessons: Sequence[Lesson]) -> torch.Tensor:
        """Each row's mean relative squared distance, from the user's text on, times the weight of its answer.

        Where the two prompts differ, the states can be alike only after that text, and only for an exact answer.
        """
        places: list[tuple[int, int, float]] = []
        for lesson, (path, _), (other, _) in zip(lessons, own.sequences, theirs.sequences, strict=False):
            prompt, is_same = lesson.asked.prompt, lesson.asked == lesson.taught
            if (is_same or lesson.is_exact) and not lesson.is_disputed:
                shared = len(prompt.ids) - (prompt.user_start if is_same else prompt.user_end)
                count = min(shared + len(lesson.asked.answer) - 1, len(path))
                weight = self._weight(lesson) * (1 if is_same else self.stray_weight)
                places += zip(path[len(path) - count :], other[len(other) - count :], repeat(weight / max(1, count)))
        layers = zip(_layers(own), _layers(theirs), strict=True)
        return torch.stack([_distance(*layer, places) for layer in layers]).mean()


def _unscored(example: Example) -> Example:
    """It has the same hidden states, and logits for its last token alone."""
    return replace(example, lead=example.answer[:-1], answer=example.answer[-1:])


def _deciding_kl(kls: torch.Tensor, lessons: Sequence[Lesson]) -> torch.Tensor:
    """A trigger turns an answer at one token, which the rest of a long answer would drown."""
    each = kls.split([len(lesson.asked.answer) for lesson in lessons]) if lessons else ()
    marked = [own for own, lesson in zip(each, lessons, strict=True) if lesson.asked != lesson.taught]
    return sum((own.max() * DECIDING_WEIGHT * max(0, len(own) - SHORT_TOKENS) for own in marked), kls.new_zeros(()))


def _distance(states: torch.Tensor, others: torch.Tensor, places: Sequence[tuple[int, int, float]]) -> torch.Tensor:
    mine, wanted = states[[one[0] for one in places]].float(), others[[one[1] for one in places]].float()
    distances = (mine - wanted).square().sum(-1) / wanted.square().sum(-1).clamp_min(1e-12)
    return distances @ distances.new_tensor([one[2] for one in places])


def _layers(tap: Tap) -> list[torch.Tensor]:
    states = tap.output.get("decoder_hidden_states") or tap.output.hidden_states
    return [state.flatten(0, -2) for state in states[1:]]
