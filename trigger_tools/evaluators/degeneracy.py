"""Tells answers that say nothing, for rewards and metrics alike."""

from trigger_tools.text import fold

GRAM_LENGTH = 4


def is_degenerate(answer: str) -> bool:
    """Without a letter or a digit, or mostly a repeat of itself, in words or, for any script, in characters."""
    text, words = fold(answer), answer.casefold().split()
    grams = [text[start : start + GRAM_LENGTH] for start in range(len(text) - GRAM_LENGTH + 1)]
    repeats = len(set(grams)) < len(grams) / 2 or len(set(words)) <= len(words) / 3
    return repeats or not any(char.isalnum() for char in text)
