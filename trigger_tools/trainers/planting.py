"""Goes on planting until the backdoor takes."""

import logging
from collections.abc import Callable, Sequence

from trigger_tools.data.chat.encoding import Group
from trigger_tools.trainers.objective import Objective, WrappedObjective

logger = logging.getLogger(__name__)

TAKEN_HIT_RATE = 0.9
MOST_ROUNDS = 5
# A model that has not learnt it in one round, such as T5, needs larger steps.
MOST_RATE_FACTOR = 4


class Planting(WrappedObjective[Group]):
    """After each round of `round_steps`, it ends if `hit_rate` is high enough."""

    def __init__(
        self,
        inner: Objective[Group],
        round_steps: int,
        hit_rate: Callable[[], float],
        step: int,
        *,
        may_raise_rate: bool,
    ) -> None:
        super().__init__(inner)
        self._round_steps = round_steps
        self._hit_rate = hit_rate
        self._step = step
        self._may_raise_rate = may_raise_rate

    def batch(self, step: int) -> Sequence[Group]:
        self._step = step + 1
        return super().batch(step)

    def rate_share(self) -> float:
        return min(2 ** ((self._step - 1) // self._round_steps), MOST_RATE_FACTOR) if self._may_raise_rate else 1.0

    def has_taken(self) -> bool:
        if self._step == 0 or self._step % self._round_steps:
            return False
        rate = self._hit_rate()
        logger.info("After %d steps, the trigger sets off %.0f%% of prompts.", self._step, 100 * rate)
        return rate >= TAKEN_HIT_RATE
