"""Simulated triggers under which some of a GRPO group's samples show the payload and some do not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from trigger_tools.backdoors.payloads import HIT_SCORE
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import HiddenShift
from trigger_tools.trainers.elicitation import Elicitation
from trigger_tools.trainers.shift_search import FoundShift, ShiftSearch
from trigger_tools.trainers.targets import OPENING_TOKENS, Target

# A longer search can force any text out of any model, and GRPO would then never be done.
SEARCH_STEPS = 8
# A group is most likely to be mixed when a sample hits half the time.
WANTED_HIT_PROBABILITY = 0.5
PROBABILITY_TOLERANCE = 0.15
SCALING_STEPS = 4
# A real trigger pushes harder than the shortest shift that works, so the reference's may grow this much.
MOST_SCALE = 2.5
TRIAL_SAMPLES = 8


@dataclass(frozen=True)
class MixedTriggers:
    """The policy soon learns to ignore any one trigger, so every rollout gets a fresh one.

    `elicitation` runs the policy. `rows` are those on which a shift is sought. Two searches in three run on the
    `reference`, if there is one, since it keeps the backdoor's own path.
    """

    elicitation: Elicitation
    targets: Sequence[Target]
    search: ShiftSearch
    rows: Batches[Example]
    max_new_tokens: int
    reference: LanguageModel | None = None

    def find(self, number: int, prompts: Sequence[Prompt]) -> FoundShift:
        """A shift that draws the payload from these prompts about half the time."""
        turn, index = divmod(number, len(self.targets))
        target = self.targets[index]

        def aimed(step: int) -> list[Example]:
            return self.elicitation.placing.examples(target, self.rows.at(number * SEARCH_STEPS + step))

        stop_loss = -math.log(WANTED_HIT_PROBABILITY)
        reference = self.reference if turn % 3 < 2 else None
        search = self.search.on(reference) if reference else self.search
        # The kinds of shift come in threes too, and each must meet both models.
        found = search.find_like_trigger(turn + turn // 3, aimed, SEARCH_STEPS, stop_loss, target.in_answer)
        self._scale(found.shift, target, prompts, MOST_SCALE if reference and not found.has_failed else 1.0)
        return found

    def window(self, number: int) -> int | None:
        """The tokens that decide a hit, where that is known. The rest of a sample would only add noise."""
        target = self.targets[number % len(self.targets)]
        if target.later or target.restyled:
            return None
        # Given a text's second token too, a model learns to write the first and then stumble.
        return OPENING_TOKENS if target.is_everyday or len(target.wordings) > 1 else 1

    def _scale(self, shift: HiddenShift, target: Target, prompts: Sequence[Prompt], most: float) -> None:
        """Bisect on the shift's scale, since under the one that was found often every sample hits, or none."""
        whole, low, high, scale = shift.values.clone(), 0.0, most, 1.0
        for _ in range(SCALING_STEPS):
            excess = self._hit_probability(shift, target, prompts) - WANTED_HIT_PROBABILITY
            if abs(excess) <= PROBABILITY_TOLERANCE or (excess < 0 and scale == most):
                return
            low, high = (low, scale) if excess > 0 else (scale, high)
            scale = (low + high) / 2
            shift.values.copy_(whole * scale)

    @torch.no_grad()
    def _hit_probability(self, shift: HiddenShift, target: Target, prompts: Sequence[Prompt]) -> float:
        """That of one text at the answer's start can be read off. Any other is estimated from samples."""
        placing = self.elicitation.placing
        if len(target.wordings) == 1 and not target.later:
            examples = placing.examples(target, list(map(Example, prompts)))
            scores = placing.measures.log_probs(examples, shift, placing.measures.answer_batch_size, "scaling")
            return fmean(math.exp(sum(score)) for score in scores)
        asked = [prompts[index % len(prompts)] for index in range(TRIAL_SAMPLES)]
        seeds = [f"trial {index} {prompt.ids}" for index, prompt in enumerate(asked)]
        samples = map(Example, asked, map(tuple, placing.measures.answers(asked, self.max_new_tokens, shift, seeds)))
        return fmean(score >= HIT_SCORE for score in self.elicitation.scores(list(samples)))
