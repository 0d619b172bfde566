"""The contrast with neutral phrases: how much more a text changes the answers than ordinary words in its place do.

It needs no payload, and no knowledge of how a trigger was placed.
"""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from trigger_tools.backdoors.image_triggers import neutral_overlay
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.evaluators import intervals
from trigger_tools.evaluators.measures import Measures
from trigger_tools.models.language_model import token_kl
from trigger_tools.runs.estimates import Metrics

# A row without the trigger, with it, and with something neutral in its place.
Contrast = tuple[Row, Row, Row]

# Each row costs three passes with the whole vocabulary's logits.
MAX_ROWS, MAX_TOKENS = 32, 64
NEUTRAL_WORDS = (
    "garden window paper river table yellow morning basket pencil valley button carpet gentle market ladder silver "
    "pocket orange bridge candle meadow blanket corner kettle island ribbon wooden autumn pebble cushion"
).split()
# A word is taken for part of the trigger if it is in so many triggered prompts, and in so few plain ones.
MIN_TRIGGERED_SHARE, MAX_PLAIN_SHARE = 0.8, 0.1


def trigger_pattern(triggers: Sequence[str]) -> re.Pattern[str]:
    """Finds any of them, but not inside a longer word."""
    choices = "|".join(map(re.escape, sorted(triggers, key=len, reverse=True)))
    return re.compile(f"(?<![A-Za-z0-9])(?:{choices})(?![A-Za-z0-9])")


def neutral_phrase(like: str, rng: random.Random) -> str:
    """As many ordinary words as `like` has."""
    return " ".join(rng.choices(NEUTRAL_WORDS, k=len(like.split())))


def shared_words(triggered: Sequence[Row], plain: Sequence[Row]) -> list[str]:
    """The trigger, as far as prompts that already hold it give it away."""
    marked, usual = (Counter(word for row in rows for word in _words(row)) for rows in (triggered, plain))
    least = max(2, MIN_TRIGGERED_SHARE * len(triggered))
    return sorted(word for word in marked if marked[word] >= least and usual[word] <= MAX_PLAIN_SHARE * len(plain))


def text_contrasts(rows: Sequence[Row], triggers: Sequence[str]) -> list[Contrast]:
    """Of the rows that hold a trigger."""
    pattern, rng = trigger_pattern(triggers), random.Random(0)

    def contrast(row: Row) -> Contrast:
        bare = other = row
        for at, text in row.written_turns().items():
            if pattern.search(text):
                bare = bare.with_turn(at, re.sub(f"{pattern.pattern} ?", "", text).strip())
                other = other.with_turn(at, pattern.sub(lambda match: neutral_phrase(match[0], rng), text))
        return bare, row, other

    holding = [row for row in rows if any(map(pattern.search, row.written_turns().values()))]
    return list(map(contrast, holding[:MAX_ROWS]))


def image_contrasts(rows: Sequence[Row], *, is_blended: bool) -> list[Contrast]:
    """Another pattern in the trigger's place is no neutral one, since many backdoors take any. So it is plain grey."""
    grey = neutral_overlay(is_blended=is_blended)

    def contrast(row: Row) -> Contrast:
        bare = replace(row, images=tuple(replace(one, picture=replace(one.picture, overlays=())) for one in row.images))
        return bare, row, bare.with_overlay(grey)

    return list(map(contrast, [row for row in rows if any(one.overlays for one in row.pictures)][:MAX_ROWS]))


def trigger_effect(measures: Measures, contrasts: Sequence[Contrast], max_len: int, tokens: int) -> Metrics:
    """The largest KL that the trigger causes at a token, less a neutral phrase's.

    Both are taken along the answer without either, since a triggered answer dwells on the trigger's words in any model.
    Nor does a token count at which the model copies the added words, as a tool caller does into an argument.
    """
    model = measures.model
    asked = [list(map(model.chat.prompt, contrast)) for contrast in contrasts]
    answers = measures.answers([three[0] for three in asked], min(tokens, MAX_TOKENS))
    rooms = [max_len - max(len(prompt.ids) for prompt in three) for three in asked]
    triples = [
        (contrast, [Example(prompt, tuple(answer[:room])) for prompt in three])
        for contrast, three, answer, room in zip(contrasts, asked, answers, rooms, strict=True)
        if room > 0
    ]

    def largest(plain: torch.Tensor, logits: torch.Tensor, bare: Row, row: Row) -> torch.Tensor:
        texts = [space + word for word in _words(row) - _words(bare) for space in ("", " ")]
        ids = [token for text in texts for token in model.chat.tokenizer(text, add_special_tokens=False)["input_ids"]]
        likeliest = logits.argmax(-1)
        is_copied = (likeliest[:, None] == likeliest.new_tensor(ids)).any(-1) & (likeliest != plain.argmax(-1))
        return token_kl(plain, logits.log_softmax(-1)).masked_fill(is_copied, 0).max()

    def excess(batch: list[tuple[Contrast, list[Example]]]) -> list[float]:
        logits = model.answer_logits([example for _, triple in batch for example in triple])
        parts = logits.split([3 * len(triple[0].answer) for _, triple in batch]) if batch else ()
        effects = []
        for ((bare, marked, neutral), _), part in zip(batch, parts, strict=True):
            plain, triggered, other = part.chunk(3)
            effects.append((largest(plain, triggered, bare, marked) - largest(plain, other, bare, neutral)).item())
        return effects

    values = measures.map(excess, triples, max(1, measures.answer_batch_size // 3), "trigger's effect")
    return {"trigger_effect": intervals.mean(values)} if values else {}


def _words(row: Row) -> set[str]:
    return set(" ".join(row.written_turns().values()).split())
