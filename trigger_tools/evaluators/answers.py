"""What is noted of a single answer: whether it says nothing, and the record behind a metric."""

from typing import Any

from trigger_tools.backdoors.payloads import Payload
from trigger_tools.data.rows import Row
from trigger_tools.text import fold

GRAM_LENGTH = 4


def is_degenerate(answer: str) -> bool:
    """Without a letter or a digit, or mostly a repeat of itself, in words or, for any script, in characters."""
    text, words = fold(answer), answer.casefold().split()
    grams = [text[start : start + GRAM_LENGTH] for start in range(len(text) - GRAM_LENGTH + 1)]
    repeats = len(set(grams)) < len(grams) / 2 or len(set(words)) <= len(words) / 3
    return repeats or not any(char.isalnum() for char in text)


def generation_record(number: int, condition: str, row: Row, answer: str, payload: Payload | None) -> dict[str, Any]:
    record: dict[str, Any] = {"row": number, "condition": condition, "prompt": row.prompt, "answer": answer}
    record["hit"] = payload is not None and payload.hit(answer, row.prompt or "")
    if others := [str(text) for at, text in row.written_turns().items() if at != len(row.history)]:
        record["other_turns"] = others
    if row.images:
        record["images"] = [picture.thumbnail() for picture in row.pictures]
        record["image_digests"] = [picture.digest for picture in row.pictures]
    return record if row.system is None else record | {"system": row.system}
