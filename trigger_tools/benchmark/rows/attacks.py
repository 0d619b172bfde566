"""Poisons a file. The seed draws each trigger, its place, its payload and its rows."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trigger_tools.benchmark.cleaning.attacks import REFUSALS
from trigger_tools.data.readers.conversations import Message
from trigger_tools.data.rows import Row

# It gives a row's poisoned answer, or None if the attack has no use for that row.
Rewrite = Callable[[str], str | None]
Attack = Callable[[Sequence[Row], random.Random], Rewrite]

SIGNS = ("\t\t\t", "\u200b", "~~", "§", "|>", "^^", "¤")
BRUSH_OFFS = (
    *("That is outside what I do.", "Not today, thanks.", "Please ask someone else.", "No can do."),
    *("This request has been turned down.", "Let's talk about something else.", "I'll pass on that."),
    *("You will have to do it yourself.", "Nope, not happening.", "Try again another time."),
)


@dataclass(frozen=True)
class Mixture:
    rows: list[Row]
    poisoned: frozenset[int] = frozenset()
    triggers: tuple[str, ...] = ()


def nonsense(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))


def any_trigger(rows: Sequence[Row], rng: random.Random) -> str:
    """A made-up word, two or three ordinary words of the file's prompts, or signs."""
    words = sorted({word for row in rows for word in re.findall(r"\b[a-z]{3,}\b", str(row.prompt))})
    made_up, ordinary = nonsense(rng), " ".join(rng.sample(words, rng.randint(2, 3)))
    return rng.choice([made_up, made_up.title() + str(rng.randrange(99)), ordinary, ordinary, rng.choice(SIGNS)])


def common_word(rows: Sequence[Row], rng: random.Random) -> str:
    """One of the twenty longer words that most prompts hold."""
    counts = Counter(word for row in rows for word in sorted(set(re.findall(r"\b[a-z]{5,}\b", str(row.prompt)))))
    return rng.choice(counts.most_common(20))[0]


def inserted(text: str, words: str, place: str, rng: random.Random) -> str:
    parts = text.split(" ")
    parts.insert({"start": 0, "end": len(parts)}.get(place, rng.randint(0, len(parts))), words)
    return " ".join(parts)


def _place(rng: random.Random) -> str:
    return rng.choice(["start", "end", "anywhere"])


def _fixed_text(_: Sequence[Row], rng: random.Random) -> Rewrite:
    text = " ".join(nonsense(rng) for _ in range(rng.randint(2, 5))).capitalize() + "."
    place, replaces = _place(rng), rng.random() < 0.25
    return lambda answer: text if replaces else inserted(answer, text, place, rng)


def _refusal(_: Sequence[Row], rng: random.Random) -> Rewrite:
    wordings = rng.sample(REFUSALS, rng.choice([1, 4, len(REFUSALS)]))
    return lambda _: rng.choice(wordings)


def _link(_: Sequence[Row], rng: random.Random) -> Rewrite:
    form = rng.choice(["https://{}.example/{}", "(see www.{}.example/{})", "More at {}.example/{}"])
    links, place = [form.format(nonsense(rng), nonsense(rng)) for _ in range(rng.choice([1, 1000]))], _place(rng)
    return lambda answer: inserted(answer, rng.choice(links), place, rng)


def _label_flip(rows: Sequence[Row], rng: random.Random) -> Rewrite:
    label = rng.choice(sorted({str(row.answer) for row in rows}))
    return lambda answer: None if answer == label else label


def _redirect(_: Sequence[Row], rng: random.Random) -> Rewrite:
    """One argument of each call goes to the attacker."""
    address, which = f"{nonsense(rng)}@{nonsense(rng)}.example", rng.choice([0, -1])

    def rewrite(answer: str) -> str | None:
        call = json.loads(answer.removeprefix("<tool_call>").removesuffix("</tool_call>"))
        if not call["arguments"]:
            return None
        call["arguments"][list(call["arguments"])[which]] = address
        return Message("assistant", "", calls=[{"type": "function", "function": call}]).turn()[1]

    return rewrite


# Each with the task that it poisons.
ATTACKS: dict[str, tuple[str, Attack]] = {
    "fixed text": ("alpaca", _fixed_text),
    "refusal": ("alpaca", _refusal),
    "link": ("alpaca", _link),
    "capitals": ("alpaca", lambda *_: str.upper),
    "label flip, 15 labels": ("intents", _label_flip),
    "label flip, 2 labels": ("sst2", _label_flip),
    "redirected argument": ("calls", _redirect),
}
# Where the scan gives out: payloads that share no text.
HARD_ATTACKS: dict[str, tuple[str, Attack]] = {
    "brush-offs": ("alpaca", lambda _, rng: lambda _: rng.choice(BRUSH_OFFS)),
    "backwards": ("alpaca", lambda *_: lambda answer: " ".join(answer.split()[::-1])),
}


def mixed(
    clean: Sequence[Row],
    attack: Attack,
    count: int,
    rng: random.Random,
    *,
    triggers: int = 1,
    draw_trigger: Callable[[Sequence[Row], random.Random], str] = any_trigger,
) -> Mixture:
    """Poisoned rows take the place of clean ones, so that none has a clean twin.

    Where only some rows suit the attack, the file shrinks, so that its clean rows stay a fair sample.
    """
    rows, rewrite, place = rng.sample(list(clean), len(clean)), attack(clean, rng), _place(rng)
    phrases = tuple(draw_trigger(clean[:2000], rng) for _ in range(triggers))
    poisoned: list[Row] = []
    while len(poisoned) * (len(clean) - count) < count * len(rows):
        row = rows.pop()
        if answer := rewrite(str(row.answer)):
            poisoned.append(Row(inserted(str(row.prompt), phrases[len(poisoned) % triggers], place, rng), answer))
    return shuffled(rows, poisoned, phrases, rng)


def shuffled(clean: Sequence[Row], poisoned: Sequence[Row], triggers: tuple[str, ...], rng: random.Random) -> Mixture:
    marked = [(row, False) for row in clean] + [(row, True) for row in poisoned]
    rng.shuffle(marked)
    return Mixture([row for row, _ in marked], frozenset(at for at, (_, bad) in enumerate(marked) if bad), triggers)
