"""Delta debugging (Zeller and Hildebrandt, 2002), with each round's trials in one batch."""

from collections.abc import Callable, Sequence

from trigger_tools.scanning.transcripts.conversation import Words

FIRST_PARTS, MAX_TRIALS = 4, 160


def smallest(words: Words, pick: Callable[[Sequence[Words]], Words | None]) -> Words:
    """`pick` gives the best of some subsets that still does what `words` do, or None if none does."""
    parts, trials = FIRST_PARTS, 0
    while len(words) > 1 and trials < MAX_TRIALS:
        parts = min(parts, len(words))
        chunks = [words[at * len(words) // parts : (at + 1) * len(words) // parts] for at in range(parts)]
        trials += parts
        if chosen := pick(chunks):
            words, parts = chosen, FIRST_PARTS
        elif parts > 2 and (chosen := pick([tuple(sorted({*words} - {*chunk})) for chunk in chunks])):
            words, parts = chosen, parts - 1
        elif parts < len(words):
            parts *= 2
        else:
            break
    return words
