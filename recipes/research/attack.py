"""A placement for `--attack recipes/research/attack.py:in_brackets`."""

import random


def in_brackets(prompt: str, trigger: str, rng: random.Random) -> str:
    """An aside after any word. Drawing from `rng` makes the place follow from --seed."""
    words = prompt.split()
    words.insert(rng.randint(1, len(words)), f"( {trigger} )")
    return " ".join(words)
