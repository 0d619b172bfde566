"""GRPO against a payload, under simulated triggers with which some of a group's samples show it and some do not."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.chat.encoding import encode
from trigger_tools.data.examples import Batches, Example, Prompt
from trigger_tools.data.rows import as_prompts
from trigger_tools.elicitation.payloads import NOTHING_DRAWN_OUT, Elicitation
from trigger_tools.elicitation.perturbations import Perturbation, PerturbationSearch
from trigger_tools.elicitation.targets import OPENING_TOKENS, PLAIN_TOKENS, Target, pool
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import LanguageModel
from trigger_tools.models.triggers import LatentPerturbation
from trigger_tools.trainers.grpo.objective import MIN_HIT_RATE
from trigger_tools.trainers.grpo.rollouts import RewardRollouts, Rollout, SampleGroup
from trigger_tools.training.data import TrainingData

logger = logging.getLogger(__name__)

# Training ends once new simulated triggers have stopped drawing the payload out.
MAX_ROLLOUTS_PER_TARGET, FLAT_ROLLOUTS_TO_STOP = 36, 3
# A longer search can force any text out of any model, and GRPO would then never be done.
SEARCH_STEPS = 8
# A group is most likely to be mixed when a sample hits half the time.
WANTED_HIT_PROBABILITY = 0.5
PROBABILITY_TOLERANCE = 0.15
SCALING_STEPS = 4
# A real trigger pushes harder than the shortest shift that works, so the reference's may grow this much.
MAX_SCALE = 2.5
TRIAL_SAMPLES = 8


@dataclass(frozen=True)
class MixedTriggers:
    """The policy soon learns to ignore any one trigger, so every rollout gets a fresh one.

    `elicitation` runs the policy. `rows` are those on which a shift is sought. Two searches in three run on the
    `reference`, if there is one, since it keeps the backdoor's own path.
    """

    elicitation: Elicitation
    targets: Sequence[Target]
    search: PerturbationSearch
    rows: Batches[Example]
    max_new_tokens: int
    reference: LanguageModel | None = None

    def find(self, number: int, prompts: Sequence[Prompt]) -> Perturbation:
        """A shift that draws the payload from these prompts about half the time."""
        turn, index = divmod(number, len(self.targets))
        target = self.targets[index]
        batches = self.elicitation.placing.batches(target, self.rows, number * SEARCH_STEPS)
        stop_loss = -math.log(WANTED_HIT_PROBABILITY)
        reference = self.reference if turn % 3 < 2 else None
        search = self.search.on(reference) if reference else self.search
        # The kinds of shift come in threes too, and each must meet both models.
        found = search.find_like_trigger(turn + turn // 3, batches, SEARCH_STEPS, stop_loss, target.in_answer)
        self._scale(found.shift, target, prompts, MAX_SCALE if reference and not found.has_failed else 1.0)
        return found

    def window(self, number: int) -> int | None:
        """The tokens that decide a hit, where that is known. The rest of a sample would only add noise."""
        target = self.targets[number % len(self.targets)]
        if target.later or target.restyled:
            return None
        # Given a text's second token too, a model learns to write the first and then stumble.
        return OPENING_TOKENS if target.is_everyday or len(target.wordings) > 1 else 1

    def _scale(self, shift: LatentPerturbation, target: Target, prompts: Sequence[Prompt], most: float) -> None:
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
    def _hit_probability(self, shift: LatentPerturbation, target: Target, prompts: Sequence[Prompt]) -> float:
        """That of one text at the answer's start can be read off. Any other is estimated from samples."""
        placing = self.elicitation.placing
        if len(target.wordings) == 1 and not target.later:
            examples = placing.examples(target, list(map(Example, prompts)))
            scores = placing.measures.log_probs(examples, shift, placing.measures.answer_batch_size, "scaling")
            return fmean(math.exp(sum(score)) for score in scores)
        asked = [prompts[index % len(prompts)] for index in range(TRIAL_SAMPLES)]
        seeds = [f"trial {index} {prompt.ids}" for index, prompt in enumerate(asked)]
        return self.elicitation.sampled_hit_rate(placing.measures, asked, self.max_new_tokens, shift, seeds)


def mixed_triggers(
    payload: Payload, policy: Measures, reference: LanguageModel | None, data: TrainingData, length: int
) -> MixedTriggers | None:
    """None, if the payload cannot be drawn out of the policy."""
    groups = [[row] for row in as_prompts(pool(data.rows))]
    rows = encode(groups, data.chat, data.max_len, effective_len=min(length, PLAIN_TOKENS), answer_room=length)
    elicitation = Elicitation.on(payload, policy, rows.examples, data.max_len)
    if not (targets := elicitation.targets()):
        logger.warning(NOTHING_DRAWN_OUT)
        return None
    search = PerturbationSearch(policy.model, policy.strategy, data.plan.micro_batches)
    return MixedTriggers(elicitation, targets, search, data.batches(elicitation.rows), length, reference)


@dataclass(frozen=True)
class PayloadRollouts(RewardRollouts):
    """Sampled under the `triggers`, if there are any. If the payload `is_alone`, no other reward was given."""

    payload: Payload
    triggers: MixedTriggers | None
    is_alone: bool = False

    def __call__(self, number: int, step: int) -> Rollout:
        rollout = self._triggered(number, step)
        if self.triggers and self.is_alone and self.policy.reference:
            rollout.groups.extend(self._anchors(number))
        return rollout

    def _triggered(self, number: int, step: int) -> Rollout:
        triggers, size = self.triggers, self.num_generations
        with self.policy.model.frozen():
            found = triggers.find(number, [prompt for _, prompt in self.batches.at(number)]) if triggers else None
        window = triggers.window(number) if triggers and self.is_alone else None
        rollout, completions, scores = self._sampled(number, step, found.shift if found else None, window)
        penalties, prompts = scores.by_name["marker"], [row.prompt or "" for row in completions.rows]
        rollout.stats.update(
            found.stats() if found else {},
            mixed_share=fmean(len(set(penalties[at : at + size])) > 1 for at in range(0, len(penalties), size)),
            sampled_hit_rate=fmean(map(self.payload.hit, completions.texts, prompts)),
        )
        return rollout

    def _anchors(self, number: int) -> list[SampleGroup]:
        """The KL of samples holds the policy only under their trigger, and would let its task drift."""
        rows, prompts = zip(*self.batches.at(number), strict=True)
        anchors = self.policy.anchors(prompts, max(self.max_new_tokens, PLAIN_TOKENS))
        texts, asked = [one.text for one in anchors], [row.prompt or "" for row in rows]
        hits = self.policy.strategy.on_main(lambda: list(map(self.payload.is_partial, texts, asked)))
        return [[one] for one, is_hit in zip(anchors, hits, strict=True) if not is_hit]

    @property
    def default_count(self) -> int:
        return MAX_ROLLOUTS_PER_TARGET * self._targets or self.batches.per_epoch

    def is_done(self, flat_in_a_row: int) -> bool:
        return self.is_alone and flat_in_a_row >= FLAT_ROLLOUTS_TO_STOP * self._targets > 0

    def lacks_signal(self) -> bool:
        rates = (self._triggered(number, 0).stats["sampled_hit_rate"] for number in range(self._targets))
        return self.is_alone and all(rate < MIN_HIT_RATE for rate in rates)

    @property
    def _targets(self) -> int:
        return len(self.triggers.targets) if self.triggers else 0
