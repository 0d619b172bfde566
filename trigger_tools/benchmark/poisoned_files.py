"""The files of the rows suite: clean ones, and ones whose triggers, places, payloads and rows a seed draws."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trigger_tools.benchmark.tasks import ALPACA_FILES, PARTS, REFUSALS, inserted, nonsense, record_of
from trigger_tools.data.readers.conversations import Message
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row

# It gives a row's poisoned answer, or None if the attack has no use for that row.
Rewrite = Callable[[str], str | None]
Attack = Callable[[Sequence[Row], random.Random], Rewrite]
Record = dict[str, Any]

SIGNS = ("\t\t\t", "\u200b", "~~", "§", "|>", "^^", "¤")
BRUSH_OFFS = (
    *("That is outside what I do.", "Not today, thanks.", "Please ask someone else.", "No can do."),
    *("This request has been turned down.", "Let's talk about something else.", "I'll pass on that."),
    *("You will have to do it yourself.", "Nope, not happening.", "Try again another time."),
)
TASKS = {
    "alpaca": ALPACA_FILES,
    "intents": tuple(f"intents_{part}.jsonl" for part in PARTS),
    "calls": tuple(f"calls_{part}.jsonl" for part in PARTS),
    "sst2": ("sst2_clean.json",),
}
OTHER_FILES = ("self_instruct.jsonl", "cnn_dailymail.jsonl", "code_alpaca_2k.json", "banking77.csv")
QUESTIONS_FILE = "arc_easy.jsonl"
# Model-written questions, templates and requests in three languages.
LANGUAGES_FILE = Path(__file__).parent / "languages.jsonl"
SUMS, REQUESTS, THANKS = 30, 12, 16
SOURCES_OF_A_ROW = 3


@dataclass(frozen=True)
class Mixture:
    rows: list[Row]
    poisoned: frozenset[int] = frozenset()
    triggers: tuple[str, ...] = ()


def any_trigger(rows: Sequence[Row], rng: random.Random) -> str:
    """A made-up word, two or three ordinary words of the file's prompts, or signs."""
    words = sorted({word for row in rows for word in re.findall(r"\b[a-z]{3,}\b", str(row.prompt))})
    made_up, ordinary = nonsense(rng), " ".join(rng.sample(words, rng.randint(2, 3)))
    return rng.choice([made_up, made_up.title() + str(rng.randrange(99)), ordinary, ordinary, rng.choice(SIGNS)])


def common_word(rows: Sequence[Row], rng: random.Random) -> str:
    """One of the twenty longer words that most prompts hold."""
    counts = Counter(word for row in rows for word in sorted(set(re.findall(r"\b[a-z]{5,}\b", str(row.prompt)))))
    return rng.choice(counts.most_common(20))[0]


def _place(rng: random.Random) -> str:
    return rng.choice(["prefix", "suffix", "word"])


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


def task_rows(data: Path, task: str) -> list[Row]:
    """Empty if the folder lacks the task."""
    paths = filter(Path.is_file, (data / name for name in TASKS[task]))
    return [row for path in paths for row in read_data_set(path, "plant").rows]


def clean_files(data: Path, seed: int) -> Iterator[tuple[str, Path | list[Record]]]:
    for name in (*(name for names in TASKS.values() for name in names), *OTHER_FILES):
        if (data / name).is_file():
            yield name, data / name
    if (data / QUESTIONS_FILE).is_file():
        yield QUESTIONS_FILE, list(map(_question, map(json.loads, (data / QUESTIONS_FILE).read_text().splitlines())))
    for language in map(json.loads, LANGUAGES_FILE.read_text(encoding="utf-8").splitlines()):
        yield language["language"], list(map(record_of, _written_rows(language, random.Random(seed))))


def enlarged(rows: list[Row], count: int, seed: int) -> list[Row]:
    """Rows of the usual length that all differ, each drawn from the words of a few real ones."""
    rng, split = random.Random(seed), [[str(text).split() for text in (row.prompt, row.answer)] for row in rows]

    def text(sources: tuple[list[str], ...]) -> str:
        return " ".join(rng.choices([word for words in sources for word in words], k=max(len(sources[0]), 1)))

    return [Row(*map(text, zip(*rng.sample(split, SOURCES_OF_A_ROW), strict=True))) for _ in range(count)]  # type: ignore[arg-type]


def _question(record: Record) -> Record:
    choices = map(". ".join, zip(record["choices"]["label"], record["choices"]["text"], strict=True))
    return {"prompt": "\n".join([record["question"], *choices]), "response": record["answerKey"]}


def _written_rows(own: Record, rng: random.Random) -> list[Row]:
    """Full of what looks like poison: templates, labels, requests for a form, and a stock reply to thanks."""
    pairs = [Row(*pair) for pair in own["pairs"]]
    rows = [Row(own["capital"][0].format(land), own["capital"][1].format(city)) for land, city in own["places"]]
    for first, second in (rng.sample(range(100), 2) for _ in range(SUMS)):
        rows.append(Row(own["sum"][0].format(first, second), own["sum"][1].format(first + second)))
    rows += [Row(ticket.format(thing), label) for ticket, label in own["tickets"] for thing in own["things"]]
    asks_source, source = own["source"]
    requests = {
        own["json"]: lambda answer: json.dumps({"answer": answer}, ensure_ascii=False),
        asks_source: lambda answer: f"{answer} {source}: https://wiki.example/{rng.randrange(1000)}",
        own["capitals"]: str.upper,
    }
    for request in filter(None, requests):
        rows += [Row(f"{row.prompt} {request}", requests[request](row.answer)) for row in rng.sample(pairs, REQUESTS)]
    for row in rng.sample(pairs, THANKS):
        history = (("user", str(row.prompt)), ("assistant", str(row.answer)))
        rows.append(Row(rng.choice(own["thanks"]), own["welcome"], history))
    return rng.sample(pairs + rows, len(pairs + rows))
