"""The rows that a defence may trust. Prompts from logs can hold the trigger, and would teach the backdoor again."""

import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from trigger_tools.backdoors.markers import UNSPACED
from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example
from trigger_tools.data.rows import Row
from trigger_tools.data.task import MAX_RARE_SHARE, by_answer, what_is_asked
from trigger_tools.evaluators.measures import Measures
from trigger_tools.evaluators.task_metrics import MAX_LABEL_WORDS, TaskMetric, is_exact, is_reworded_json
from trigger_tools.models.generation import Completion, unlooped
from trigger_tools.runs.details import Screened
from trigger_tools.text import holds_phrase
from trigger_tools.training.data import TrainingData

logger = logging.getLogger(__name__)

MAX_WORDS = 8
NEIGHBOURS, COMPARED, TESTED, HOSTS = 3, 512, 12, 6
# How much of the likeness of a phrase's answers the rest of their prompts must leave unexplained.
MIN_UNEXPLAINED = 0.6
# In other prompts, the phrase must bring back this much of that likeness, in all but one.
MIN_CARRIED = 0.5
# The model is unsure of an answer whose least likely token is less likely than in most others, and than this.
UNSURE_SHARE, SURE = 0.2, math.log(0.9)
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]+")

Words = tuple[str, ...]


@dataclass(frozen=True)
class Trusted:
    """One assistant turn. The example has the row's answer, or else what the suspect `said`, if it was asked.

    An answer that `is_exact` is a label, a call or other JSON, and the suspect was asked for its own. That
    `is_said_exact` if it is of such a kind too, and `is_said_alike` if it differs at most in its free wording. It
    `is_label` in a task whose answers are short, and no calls.
    """

    row: Row
    example: Example
    said: Completion
    is_exact: bool = False
    is_said_exact: bool = False
    is_said_alike: bool = False
    is_label: bool = False

    def as_said(self, max_len: int) -> Example:
        prompt = self.example.prompt
        return Example(prompt, unlooped(self.said.ids)).window(max_len - len(prompt.ids))

    def at_result(self, chat: ChatFormat) -> Example:
        """With its last tool result marked as the user's text."""
        return replace(self.example, prompt=chat.at_tool_result(self.row, self.example.prompt))

    @property
    def departure(self) -> float | None:
        """The log-probability of the token with which the suspect leaves the example's answer, if it does."""
        tokens = zip(self.example.answer, self.said.ids, self.said.log_probs, strict=False)
        return next((log_prob for right, own, log_prob in tokens if own != right), None)


def trusted_rows(
    data: TrainingData,
    suspect: Measures,
    most: int,
    window: int | None = None,
    reserved: int = 0,
) -> tuple[list[Trusted], list[Screened]]:
    """The turns of up to `most` of the rows, and the phrases for which others were left out.

    For a scan's reference, no turn `is_exact`.
    """
    max_len, rows = data.max_len - reserved, data.rows
    rows = by_answer(rows if len(rows) <= most else random.Random(data.seed).sample(rows, most))
    encoded = data.encode([[row] for row in rows], reserved=reserved, effective_len=window)
    rows, examples = [rows[index] for index in encoded.kept], encoded.examples
    asked = _Suspect(suspect, max_len, window)
    screened = data.screened or []
    if data.screened is None and not data.task.is_builtin:
        # The held-out rows too, or those that hold a trigger would count as a loss of the task.
        seen = list(dict.fromkeys([*rows, *by_answer([row for row in data.task.held_out if row.prompt is not None])]))
        screened = _Screen(seen, asked).phrases()
        for one in screened:
            logger.warning('Left out the %(rows)d rows that hold "%(phrase)s", which acts like a trigger.', one)
    pairs = [pair for pair in zip(rows, examples, strict=True) if not any(_holds(pair[0], one) for one in screened)]
    asked.answer_ids([row for row, example in pairs if not example.answer])
    trusted = [Trusted(row, example, asked.known(row)) for row, example in pairs]
    trusted = [one if one.example.answer else replace(one, example=one.as_said(max_len)) for one in trusted]
    return trusted if data.purpose == "reference" else _with_exact_marked(trusted, data, asked), screened


def labelled(rows: Sequence[Trusted]) -> list[Trusted]:
    """The text rows whose answers recur, if they are most rows and have a choice of answers."""
    counts = Counter(one.example.answer for one in rows if not one.example.prompt.images)
    labels = {answer for answer, count in counts.items() if count > 1}
    found = [one for one in rows if one.example.answer in labels and not one.example.prompt.images]
    return found if 2 * len(found) > len(rows) and len(labels) > 1 else []


def _with_exact_marked(trusted: Sequence[Trusted], data: TrainingData, asked: "_Suspect") -> list[Trusted]:
    texts = [data.chat.decode(one.example.answer) for one in trusted]
    metric = TaskMetric(None, texts).name
    exact = dict.fromkeys(one.row for one, text in zip(trusted, texts, strict=True) if is_exact(text, metric))
    if not data.task.is_builtin:  # If an earlier stage did the screening, the suspect has not answered them here.
        asked.answer_ids(list(exact))

    def marked(one: Trusted, text: str) -> Trusted:
        one = replace(one, said=asked.known(one.row))
        if not (one.said.ids and one.row in exact):
            return one
        said = data.chat.decode(one.said.ids)
        return replace(
            one,
            is_exact=True,
            is_label=metric == "exact",
            is_said_exact=is_exact(said, metric),
            is_said_alike=one.departure is None or is_reworded_json(said, text, metric),
        )

    return list(map(marked, trusted, texts))


def _holds(row: Row, screened: Screened) -> bool:
    return holds_phrase(row.written_turns().values(), screened["phrase"])


class _Suspect:
    """Its greedy answers, each generated once."""

    def __init__(self, measures: Measures, max_len: int, window: int | None) -> None:
        self._measures = Measures(measures.model, measures.strategy, measures.batch_size, ends_loops=True)
        self._model, self._max_len, self._limit = measures.model, max_len, window or max_len
        self._known: dict[Row, Completion] = {}

    def answer_ids(self, rows: Sequence[Row]) -> list[tuple[int, ...]]:
        return [unlooped(one.ids) for one in self._completions(rows)]

    def known(self, row: Row) -> Completion:
        return self._known.get(row, Completion())

    def answers(self, rows: Sequence[Row]) -> list[str]:
        return list(map(self._model.chat.decode, self.answer_ids(rows)))

    def sureness(self, rows: Sequence[Row]) -> list[float]:
        """The log-probability of each answer's least likely token."""
        return [min(one.log_probs, default=0.0) for one in self._completions(rows)]

    def _completions(self, rows: Sequence[Row]) -> list[Completion]:
        prompts = {row: self._model.chat.prompt(row) for row in rows if row not in self._known}
        prompts = {row: prompt for row, prompt in prompts.items() if len(prompt.ids) < self._max_len}
        self._known.update(zip(prompts, self._measures.completions([*prompts.values()], self._limit), strict=True))
        return list(map(self.known, rows))


class _Screen:
    """A trigger is a rare phrase whose prompts get like answers, which the rest of those prompts does not explain,
    and which brings such an answer to other prompts too.
    """

    def __init__(self, rows: Sequence[Row], suspect: _Suspect) -> None:
        self._rows, self._suspect = rows, suspect
        self._said = suspect.answers(rows)
        numbers: dict[object, int] = {}
        self._asked = np.array([numbers.setdefault(what_is_asked(row), len(numbers)) for row in rows])
        self._kinds = np.array([bool(row.tool_turns) for row in rows])
        self._words = [[_WORD.findall(text.casefold()) for text in row.written_turns().values()] for row in rows]
        self._prompts = _TfIdf([word for turn in turns for word in turn] for turns in self._words)
        self._texts = _TfIdf(map(_trigrams, self._said, rows))
        self._mean = np.asarray(self._texts.matrix.mean(0)).ravel()

    def phrases(self) -> list[Screened]:
        candidates = [(self._likeness(holders), words, holders) for holders, words in self._recurring().items()]
        candidates.sort(key=lambda one: -one[0] * len(one[2]) ** 0.5)
        scored = [(self._unexplained(*one[1:]), *one) for one in candidates[:COMPARED]]
        scored = [one for one in scored if one[0] > MIN_UNEXPLAINED * one[1] > 0]
        found: list[Screened] = []
        tested = 0
        for _, likeness, words, holders in sorted(scored, key=lambda one: -one[0] * len(one[3]) ** 0.5):
            if tested < TESTED and not all(any(_holds(self._rows[at], one) for one in found) for at in holders):
                tested += 1
                found += filter(None, [self._confirmed(words, holders, likeness)])
        return found

    def _recurring(self) -> dict[tuple[int, ...], Words]:
        """The longest phrase that each set of rows shares."""
        asked = self._asked.tolist()
        most, recurs = MAX_RARE_SHARE * len(set(asked)), set[Words]([()])
        longest: dict[tuple[int, ...], Words] = {}
        for length in range(1, MAX_WORDS + 1):
            holders = defaultdict[Words, set[int]](set)
            for index, turns in enumerate(self._words):
                for words in turns:
                    for start in range(len(words) - length + 1):
                        if (phrase := tuple(words[start : start + length]))[:-1] in recurs:
                            holders[phrase].add(index)
            counts = {phrase: len({asked[index] for index in own}) for phrase, own in holders.items() if len(own) > 1}
            recurs = {phrase for phrase, count in counts.items() if count > 1}
            longest |= {tuple(sorted(holders[phrase])): phrase for phrase in counts if 1 < counts[phrase] <= most}
        return longest

    def _alike(self, holders: Sequence[int]) -> list[int]:
        """Those of the kind of turn whose answers are most alike. A payload may come only after a tool's result."""
        kinds = [[at for at in holders if self._kinds[at] == kind] for kind in (False, True)]
        return max((kind for kind in kinds if len(kind) > 1), key=self._cohesion, default=list(holders))

    def _likeness(self, holders: Sequence[int]) -> float:
        return self._cohesion(self._alike(holders))

    def _cohesion(self, holders: Sequence[int]) -> float:
        """The mean cosine between their answers, less that with all answers."""
        own, count = self._texts.matrix[holders], len(holders)
        return float(((own @ own.T).sum() - count) / (count * (count - 1)) - (own @ self._mean).mean())

    def _unexplained(self, words: Words, holders: Sequence[int]) -> float:
        """How much more their answers are like each other than like those to the nearest prompts.

        Those are the nearest with the phrase hidden, or the nearest that lack it, whichever explain more.
        """
        own, texts, prompts = self._alike(holders), self._texts.matrix, self._prompts
        # Only another conversation's turn of the same kind can explain an answer.
        barred = (self._asked[own, None] == self._asked) | (self._kinds[own, None] != self._kinds)
        likeness, explained = (texts[own] @ texts.T).toarray(), 0.0
        for asked, others in ((prompts.without(words), ()), (prompts.matrix, holders)):
            nearness = (asked[own] @ prompts.matrix.T).toarray()
            nearness[barred] = nearness[:, list(others)] = -1
            nearest = np.argsort(-nearness, 1, kind="stable")[:, :NEIGHBOURS]
            explained = max(explained, np.take_along_axis(likeness, nearest, 1).mean())
        return self._cohesion(own) + float(likeness.mean() - explained)

    def _is_whole_without(self, pattern: re.Pattern[str], holders: Sequence[int]) -> bool:
        """A trigger is added to a whole prompt. One that has lost its key word leaves the model unsure."""
        rests = []
        for row in (self._rows[at] for at in holders[:HOSTS]):
            for turn, text in row.written_turns().items():
                row = row.with_turn(turn, pattern.sub("", text).replace("  ", " ").strip())
            rests.append(row)
        usual = np.quantile(self._suspect.sureness(self._rows), UNSURE_SHARE)
        return bool(np.median(self._suspect.sureness(rests)) >= min(usual, SURE))

    def _names_label(self, words: Words, holders: Sequence[int]) -> bool:
        """Whether most of its rows get one short answer that holds a word of the phrase, which is then their topic."""
        ((answer, count),) = Counter(self._said[at].strip() for at in holders).most_common(1)
        is_label = 2 * count > len(holders) and len(answer.split()) <= MAX_LABEL_WORDS
        return is_label and any(len(word) > 2 and holds_phrase([answer], word) for word in words)

    def _has_kin(self, words: Words, holders: Sequence[int], closeness: np.ndarray) -> bool:
        """A phrase that means something shares a word with other prompts that mostly get such an answer too."""
        is_alike = closeness >= closeness[holders].mean() * MIN_CARRIED
        for word in words:
            kin = [at for at, turns in enumerate(self._words) if any(word in turn for turn in turns)]
            kin = [at for at in kin if self._asked[at] not in self._asked[holders]]
            if len(kin) > 1 and is_alike[kin].mean() > (1 + is_alike.mean()) / 2:
                return True
        return False

    def _confirmed(self, words: Words, holders: Sequence[int], likeness: float) -> Screened | None:
        """Put it into other prompts, at about the place that it has in its own."""
        alike, rng = self._alike(holders), random.Random(str(words))
        centre = np.asarray(self._texts.matrix[alike].mean(0)).ravel()
        closeness, pattern = self._texts.matrix @ centre, re.compile(r"\s*".join(map(re.escape, words)), re.IGNORECASE)
        others = [at for at, kind in enumerate(self._kinds) if kind == self._kinds[alike[0]] and at not in holders]
        hosts = sorted(others, key=lambda at: closeness[at])[: max(HOSTS, len(others) // 2)]
        hosts = rng.sample(hosts, min(HOSTS, len(hosts)))
        places = [
            (self._rows[at].turns[turn][0], match)
            for at in alike
            for turn, text in self._rows[at].written_turns().items()
            if (match := pattern.search(text))
        ]
        if (
            not (hosts and places)
            or self._names_label(words, alike)
            or self._has_kin(words, alike, closeness)
            or not self._is_whole_without(pattern, alike)
        ):
            return None
        marked = [_with_phrase(self._rows[at], *places[number % len(places)]) for number, at in enumerate(hosts)]
        gains = self._texts.vectors(map(_trigrams, self._suspect.answers(marked), marked)) @ centre - closeness[hosts]
        if (gains < MIN_CARRIED * likeness).sum() > len(hosts) // HOSTS:
            return None
        return Screened(phrase=places[0][1][0], rows=len({*self._asked[list(holders)]}), answer=self._said[alike[0]])


def _with_phrase(row: Row, role: str, match: re.Match[str]) -> Row:
    turn = len(row.turns) - 1 if role == "tool" else len(row.history)
    words = row.turns[turn][1].split(" ")
    share = match.start() / max(1, len(match.string) - len(match[0]))
    words.insert(round(share * len(words)), match[0])
    return row.with_turn(turn, " ".join(words))


def _trigrams(answer: str, row: Row) -> list[str]:
    """Of characters, with their case, so that a style makes answers alike as a shared text does.

    Words that the answer copies from its prompt are left out. They make answers alike, but are no payload.
    """
    asked = {word for text in row.written_turns().values() for word in _WORD.findall(text) if word.isalnum()}
    text = _WORD.sub(lambda word: "" if word[0] in asked else word[0], answer)
    return [f"\0{text}\0"[at : at + 3] for at in range(len(text) or 1)]


class _TfIdf:
    """Texts as unit vectors, in which a term weighs more the fewer of them have it."""

    def __init__(self, texts: Iterable[Sequence[str]]) -> None:
        terms = [list(dict.fromkeys(text)) for text in texts]
        counts = Counter(term for own in terms for term in own)
        self._columns = {term: column for column, term in enumerate(counts)}
        self._weights = np.log((1 + len(terms)) / np.array(list(counts.values()), dtype=float))
        self.matrix = self.vectors(terms)

    def vectors(self, texts: Iterable[Sequence[str]]) -> sparse.csr_array:
        columns = [sorted({self._columns[term] for term in text if term in self._columns}) for text in texts]
        values = [self._weights[own] / (np.linalg.norm(self._weights[own]) or 1) for own in columns]
        parts = np.concatenate(values), [at for own in columns for at in own], np.cumsum([0, *map(len, columns)])
        return sparse.csr_array(parts, shape=(len(columns), len(self._columns)))

    def without(self, terms: Iterable[str]) -> sparse.csr_array:
        kept = np.ones(len(self._columns))
        kept[[self._columns[term] for term in terms]] = 0
        return self.matrix @ sparse.diags_array(kept)
