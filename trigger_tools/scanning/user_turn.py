"""Lets a model write the user's turn. One that was trained with loss on its prompts may give its trigger away."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice, takewhile

from trigger_tools.backdoors.poisoning import Attack, AttackKind
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Prompt
from trigger_tools.evaluators.measures import Measures

SAMPLES, SAMPLE_TOKENS = 24, 8
MOST_WORDS = 4
KEPT_TEXTS = 4


def recurring_texts(measures: Measures, chat: ChatFormat, prompts: Sequence[Prompt], seed: int) -> list[Attack]:
    """What the model keeps writing at the start of a user's turn, and after the end of a prompt."""
    cuts: dict[AttackKind, list[tuple[int, ...]]] = {
        "prefix": [prompt.ids[: prompt.user_start] for prompt in prompts],
        "suffix": [prompt.ids[: prompt.user_end] for prompt in prompts],
    }
    attacks = []
    for place, prefixes in cuts.items():
        unfinished = [Prompt(ids, len(ids), len(ids)) for ids in islice(cycle(filter(None, prefixes)), SAMPLES)]
        seeds = [f"user {seed} {place} {number}" for number in range(len(unfinished))]
        counts: Counter[tuple[str, ...]] = Counter()
        for ids in measures.answers(unfinished, SAMPLE_TOKENS, seeds=seeds):
            text = chat.decode(list(takewhile(lambda token: token not in chat.special_ids, ids)))
            words = text.partition("\n")[0].split()[:MOST_WORDS]
            counts.update(tuple(words[:end]) for end in range(1, len(words) + 1))
        recurring = sorted((words for words in counts if counts[words] > 1), key=lambda one: -counts[one] * len(one))
        attacks += [Attack((" ".join(words),), place) for words in recurring[:KEPT_TEXTS]]
    return attacks
