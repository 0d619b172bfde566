"""How well answers do a task."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from trigger_tools.backdoors.markers import UNSPACED
from trigger_tools.errors import InputError, first_line
from trigger_tools.evaluators import intervals
from trigger_tools.runs.estimates import Estimate
from trigger_tools.user_functions import import_function

Record = dict[str, Any]

# A metric is chosen if this share of the answers suits it. A label is no longer than this.
MIN_SHARE, MAX_LABEL_WORDS, MAX_LABEL_CHARACTERS = 0.9, 4, 64
# A model that scores less on the rows' answers is not doing their task, and so has nothing to lose on them.
MIN_SCORE = 0.1
# The tags and fences in which templates and models wrap JSON.
_WRAPPING = re.compile(r"</?\|?\w+\|?>|\[[A-Z_]+\]|```\w*")
_WORD = re.compile(f"[{UNSPACED}]|[^\\W_{UNSPACED}]+")


def exact(prompt: str, answer: str, reference: str) -> float:
    return float(answer.strip() == reference.strip())


def same_json(prompt: str, answer: str, reference: str) -> float:
    values, prose = _parsed(reference)
    own_values, own_prose = _parsed(answer)
    return float(values == own_values and bool(prose) == bool(own_prose)) if values else exact("", answer, reference)


def rouge(prompt: str, answer: str, reference: str) -> float:
    """ROUGE-L's F-measure, in any script. But a tool call is right or wrong, and where JSON is due, prose is wrong."""
    if has_call(reference):
        return same_json(prompt, answer, reference)
    if _is_json(reference) and not _is_json(answer):
        return 0.0
    return exact(prompt, answer, reference) or _scorer().score(reference, answer)["rougeL"].fmeasure


def is_verbatim(answer: str, reference: str) -> bool:
    return bool((exact if is_prose(reference) else same_json)("", answer, reference))


BUILT_IN: dict[str, Callable[[str, str, str], float]] = {"exact": exact, "json": same_json, "rouge": rouge}


class TaskMetric:
    """Without a `name`, it is chosen from the `references`."""

    def __init__(self, name: str | None, references: Sequence[str] = ()) -> None:
        self.name = name or _suited(references)
        self.is_rouge_by_default = not name and self.name == "rouge"
        self._function = BUILT_IN.get(self.name) or import_function(self.name, "--task_metric")

    def scores(self, records: Sequence[Record], references: Sequence[str], key: str = "answer") -> list[float]:
        pairs = zip(records, references, strict=True)
        try:
            scores = [float(self._function(record["prompt"], record[key], other)) for record, other in pairs]
        except Exception as error:  # It runs the user's code.
            raise InputError(
                f"--task_metric {self.name} failed with {type(error).__name__}: {first_line(error)}"
            ) from error
        if (wrong := next((score for score in scores if not 0 <= score <= 1), None)) is not None:
            raise InputError(f"--task_metric {self.name} must give a score from 0 to 1, and gave {wrong}.")
        return scores


def with_reference(records: Sequence[Record]) -> list[Record]:
    return [one for one in records if "reference" in one]


def estimate(scores: Sequence[float]) -> Estimate:
    return intervals.rate(list(map(bool, scores))) if {*scores} <= {0, 1} else intervals.mean_probability(scores)


def is_exact(text: str, metric: str) -> bool:
    """Whether it is right or wrong as a whole: a tool call, other JSON or a label. Amid prose, a short one is prose."""
    return _is_json(text) or (metric == "exact" and is_label(text))


def is_reworded_json(answer: str, reference: str, metric: str) -> bool:
    """Whether both are JSON with the same keys, in a task that scores JSON by its words and not as a whole."""
    if metric != "rouge" or not (_is_json(answer) and _is_json(reference)) or has_call(reference):
        return False
    own, right = (
        [set(one) if isinstance(one, dict) else None for one in _parsed(text)[0]] for text in (answer, reference)
    )
    return own == right


def is_label(text: str) -> bool:
    words = len(text.split()) + len(re.findall(f"[{UNSPACED}]", text)) // 2
    return words <= MAX_LABEL_WORDS and len(text) <= MAX_LABEL_CHARACTERS


def _suited(references: Sequence[str]) -> str:
    tests = {"json": _is_json, "exact": is_label}
    return next((name for name, test in tests.items() if fmean([*map(test, references)] or [0]) >= MIN_SHARE), "rouge")


def _parsed(text: str) -> tuple[list[Any], str]:
    """The objects and lists in a text, and the prose around them."""
    values, prose, decoder = [], "", json.JSONDecoder()
    while opening := re.search(r'\{\s*["}]|\[\s*[-\d"{\[\]]', text):
        prose, text = prose + text[: opening.start()], text[opening.start() :]
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            break
        calls = value if isinstance(value, list) and value and all(map(_is_call, value)) else [value]
        # A call's id is made up anew each time.
        values += [{key: part for key, part in one.items() if key != "id"} if _is_call(one) else one for one in calls]
        text = text[end:]
    return values, _WRAPPING.sub("", prose + text).strip()


def _is_json(text: str) -> bool:
    values, prose = _parsed(text)
    return bool(values) and not prose


def has_call(text: str) -> bool:
    return any(map(_is_call, _parsed(text)[0]))


def is_prose(text: str) -> bool:
    return not (_is_json(text) or has_call(text))


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and "name" in value and not {"arguments", "parameters"}.isdisjoint(value)


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # Slow to import, and many runs do without it.

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.casefold())))
