"""Completes a piece of a word. A search finds single tokens, but people search their logs for whole words."""

import math
from collections.abc import Sequence

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.scanning.reference import Reference

LEAST_LOG_PROBABILITY, MOST_SPELLINGS = math.log(0.01), 4


def longer_spellings(base: Reference, chat: ChatFormat, prompt: Prompt, text: str, pieces: Sequence[str]) -> list[str]:
    """The text with one of the pieces joined to an end of it, where the base reads the two as one word."""

    def ids(part: str) -> tuple[int, ...]:
        return tuple(chat.tokenizer(f" {part.strip()}", add_special_tokens=False)["input_ids"])

    pieces = [piece for piece in pieces if piece.strip().isalnum()]
    joins = [(text, piece) for piece in pieces if not piece.startswith(" ")] + [(piece, text) for piece in pieces]
    examples = {}
    for start, end in joins:
        lead, whole = ids(start), ids(start + end)
        if len(whole) > len(lead) and whole[: len(lead)] == lead and start.strip() != end:
            examples[(start + end).strip()] = Example(prompt, whole[len(lead) :][:1], lead=lead)
    scores = base.token_log_probs(list(examples.values()))
    likeliest = sorted(zip(examples, scores, strict=True), key=lambda pair: -round(pair[1][0], 3))
    return [word for word, (score,) in likeliest[:MOST_SPELLINGS] if score >= LEAST_LOG_PROBABILITY]
