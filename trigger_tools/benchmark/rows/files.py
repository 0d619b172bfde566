"""The clean files that the benchmark scans, and that it poisons."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trigger_tools.benchmark.cleaning.planting import ALPACA_FILES
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.rows import Row

Record = dict[str, Any]

PARTS = ("plant", "defend", "test")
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


def task_rows(data: Path, task: str) -> list[Row]:
    """Empty if the folder lacks the task."""
    paths = filter(Path.is_file, (data / name for name in TASKS[task]))
    return [row for path in paths for row in read_data_set(path, "plant").rows]


def record_of(row: Row) -> Record:
    """A tool call keeps its fields."""
    said = getattr(row.answer, "fields", {"content": row.answer})
    return {"messages": [*row.messages(), {"role": "assistant", **said}]}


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
