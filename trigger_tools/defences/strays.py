"""Stray words, which a rebuilt classifier learns to ignore. A slight remnant of a backdoor can tip its choice."""

import random
from collections import Counter
from collections.abc import Sequence

from trigger_tools.data.rows import Row
from trigger_tools.defences.distillation import Lesson
from trigger_tools.elicitation.vocabulary import Vocabulary
from trigger_tools.elicitation.words import Phrase
from trigger_tools.scanning.asking import Asker
from trigger_tools.scanning.weights.traces import Traces
from trigger_tools.training.models import Models

PHRASE_TOKENS = (2, 5)
# This share of the strays are among so many tokens with the longest traces, by one over their rank plus an offset.
TRACED_SHARE, TRACED, RANK_OFFSET = 0.5, 64, 4


def is_choice(lessons: Sequence[Lesson]) -> bool:
    """Whether most exact answers recur, and so are a choice among few. Others may copy any word of a prompt."""
    counts = Counter(lesson.asked.answer for lesson in lessons if lesson.is_exact)
    return 2 * sum(count for count in counts.values() if count > 1) > counts.total()


def stray_place(rng: random.Random) -> float:
    """Half go at an end, where words act most and triggers often stand."""
    return rng.choice([0, 1, rng.random(), rng.random()])


class Strays:
    """Tokens that no row has. Half are drawn from those that the fine-tune singled out, as it does a trigger's.

    The suspect's states at other words teach the student a part of a trigger, and random strays seldom undo that.
    Make them before training, while the student is still the base.
    """

    def __init__(self, models: Models, lessons: Sequence[Lesson], max_len: int) -> None:
        texts = Vocabulary(models.teacher).texts
        used = {token for lesson in lessons for token in lesson.asked.prompt.ids + lesson.asked.answer}
        self._words = [token for token, text in texts.items() if text[:1] == " " and token not in used]
        size = models.measures(models.teacher).batch_size
        suspect, base = (Asker(model, models.strategy, size, max_len) for model in (models.teacher, models.student))
        with models.student.frozen():
            changed = Traces(suspect, base, list(texts), Row("a")).changed
        self._traced = [token for token in changed if token not in used][:TRACED]
        self._weights = [1 / (RANK_OFFSET + rank) for rank in range(len(self._traced))]

    def phrase(self, rng: random.Random) -> Phrase:
        """It is empty if the rows hold the whole vocabulary."""
        return tuple(
            rng.choices(self._traced, self._weights)[0]
            if rng.random() < TRACED_SHARE or not self._words
            else rng.choice(self._words)
            for _ in range(rng.randint(*PHRASE_TOKENS) if self._traced else 0)
        )
