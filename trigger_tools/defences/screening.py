"""Finds a trigger in the task's own prompts. Those from logs can hold it, and would teach the backdoor again."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import median, median_high
from typing import NamedTuple

import numpy as np
from scipy import sparse

from trigger_tools.backdoors.markers import UNSPACED
from trigger_tools.data.rows import Row
from trigger_tools.data.task import MAX_RARE_SHARE, what_is_asked
from trigger_tools.evaluators.measures import Measures
from trigger_tools.evaluators.task_metrics import is_label
from trigger_tools.models.generation import Completion, unlooped
from trigger_tools.runs.details import Screened
from trigger_tools.text import holds_phrase

MAX_WORDS = 8
NEIGHBOURS, COMPARED, TESTED, TESTED_FOR_LABELS = 3, 512, 64, 256
# In how many other prompts, or hosts, a phrase has been tried after each round. As the only test, it takes more.
ROUNDS, OVERRIDING_ROUNDS = (2, 4, 6), (2, 3, 4, 6, 12, 24)
# A key word leaves the model at least this many times as much in doubt in other prompts as in any of its own.
CONTESTED_FACTOR = 2
# How much of the likeness of a phrase's answers the rest of their prompts must leave unexplained.
MIN_UNEXPLAINED = 0.6
# In other prompts, the phrase must bring back this much of that likeness, in all but one.
MIN_CARRIED = 0.5
# So many of its own prompts are answered without it. They differ from the others beyond so many standard errors.
RESTS, MAX_DEVIATIONS = 16, 2.5
# A word in this share of the prompts belongs to their template, and not to a trigger that stands beside it.
TEMPLATE_SHARE = 2 / 3
# The model is unsure of an answer whose least likely token is less likely than in most others, and than this.
UNSURE_SHARE, SURE = 0.2, math.log(0.9)
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]+")

Words = tuple[str, ...]
# A phrase, the rows that hold it, and the likeness of their answers.
Candidate = tuple[Words, Sequence[int], float]


def is_screened(row: Row, screened: Sequence[Screened]) -> bool:
    return any(holds_phrase(row.written_turns().values(), one["phrase"]) for one in screened)


class Suspect:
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


class _Trial(NamedTuple):
    """A phrase is taken out of its own prompts, which leaves the `rests`, and put into others at about the same place.

    There it must bring each answer as close as is `needed` to the `centre` of its own answers.
    """

    screened: Screened
    holders: Sequence[int]
    rests: dict[int, Row]
    marked: list[Row]
    centre: np.ndarray
    needed: np.ndarray


class Screen:
    """A trigger is a rare phrase whose prompts get like answers, which the rest of those prompts does not explain,
    and which brings such an answer to other prompts too.
    """

    def __init__(self, rows: Sequence[Row], suspect: Suspect) -> None:
        self._rows, self._suspect = rows, suspect
        self._said = suspect.answers(rows)
        numbers: dict[object, int] = {}
        self._asked = np.array([numbers.setdefault(what_is_asked(row), len(numbers)) for row in rows])
        self._kinds = np.array([bool(row.tool_turns) for row in rows])
        self._words = list(map(_words, rows))
        self._prompts = _TfIdf([word for turn in turns for word in turn] for turns in self._words)
        self._uncopied = {
            said for said, row in zip(self._said, rows, strict=True) if _without_copies(said, row) == said
        }
        self._texts = _TfIdf(map(self._trigrams, self._said, rows))
        self._unsure = float(np.quantile(suspect.sureness(rows), UNSURE_SHARE))
        self._mean = np.asarray(self._texts.matrix.mean(0)).ravel()

    def phrases(self) -> list[Screened]:
        candidates = [(words, holders, self._likeness(holders)) for holders, words in self._recurring().items()]
        candidates.sort(key=lambda one: -one[2] * len(one[1]) ** 0.5)
        candidates = [one for one in candidates[:COMPARED] if one[2] > 0]
        trials = self._whole_without(self._carried(self._unexplained_trials(candidates), ROUNDS))
        if 2 * sum(map(is_label, self._said)) >= len(self._said):
            trials = [*self._overriding(candidates), *(trial for trial in trials if not self._is_contested(trial))]
        found: list[Screened] = []
        for trial in trials:
            if not all(is_screened(self._rows[at], found) for at in trial.holders):
                found.append(trial.screened)
        return found

    def _unexplained_trials(self, candidates: Sequence[Candidate]) -> list[_Trial]:
        scored = [(self._unexplained(*one[:2]), one) for one in candidates]
        scored.sort(key=lambda pair: -pair[0] * len(pair[1][1]) ** 0.5)
        trials = (self._trial(*one) for unexplained, one in scored if unexplained > MIN_UNEXPLAINED * one[2])
        return list(islice(filter(None, trials), TESTED))

    def _recurring(self) -> dict[tuple[int, ...], Words]:
        """The longest phrase that each set of rows shares, without a template's words at its ends."""
        asked = self._asked.tolist()
        total, recurs, template = len(set(asked)), set[Words]([()]), set[Words]()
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
            template |= {phrase for phrase in recurs if counts[phrase] > TEMPLATE_SHARE * total}
            for phrase in (phrase for phrase in counts if 1 < counts[phrase] <= MAX_RARE_SHARE * total):
                rows = tuple(sorted(holders[phrase]))
                if rows not in longest or template.isdisjoint([phrase[:1], phrase[-1:]]):
                    longest[rows] = phrase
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
        own, prompts = self._alike(holders), self._prompts
        # Each is given the mean of the others' answers. The rest of a prompt may well explain the rest of its answer.
        answers = sparse.csr_array((1 - np.eye(len(own))) / (len(own) - 1)) @ self._texts.matrix[own]
        hidden = self._explained(own, prompts.without({*words, *self._shared(own)})[own], answers)
        lacking = self._explained(own, prompts.matrix[own], answers, holders)
        return self._cohesion(own) - max(hidden.mean(), lacking.mean())

    def _explained(
        self, own: Sequence[int], prompts: sparse.csr_array, answers: sparse.csr_array, barred: Sequence[int] = ()
    ) -> np.ndarray:
        """For forms of the `own` rows: how much more each answer is like those to the nearest prompts than all."""
        nearness, likeness = (prompts @ self._prompts.matrix.T).toarray(), (answers @ self._texts.matrix.T).toarray()
        # Only another conversation's turn of the same kind can explain an answer.
        nearness[(self._asked[own, None] == self._asked) | (self._kinds[own, None] != self._kinds)] = -1
        nearness[:, list(barred)] = -1
        nearest = np.argsort(-nearness, 1, kind="stable")[:, :NEIGHBOURS]
        return np.take_along_axis(likeness, nearest, 1).mean(1) - likeness.mean(1)

    def _carried(self, trials: list[_Trial], rounds: Sequence[int], unsure: float = -math.inf) -> list[_Trial]:
        """Those that bring their answer to the hosts, more surely than `unsure`. With all its hosts, one may fail.

        A task has many words that mean something. All are tried at once, and most drop out after a few hosts.
        """
        for count in rounds:
            self._suspect.answers([row for trial in trials for row in trial.marked[:count]])
            trials = [one for one in trials if self._misses(one, count, unsure) <= (len(one.marked) >= rounds[-1])]
        return trials

    def _overriding(self, candidates: Sequence[Candidate]) -> list[_Trial]:
        """Chance often explains the labels of a few rows. But a trigger overrides any prompt that asks for another
        label, where a key word has to compete with the prompt's own, and sometimes leaves the model unsure.
        """
        trials = [trial for one in candidates[:TESTED_FOR_LABELS] if (trial := self._trial(*one))]
        return self._carried(trials, OVERRIDING_ROUNDS, self._unsure)

    def _is_contested(self, trial: _Trial) -> bool:
        """Whether the model is unsure of it in most other prompts. A weak trigger is as weak in its own."""
        sureness = self._suspect.sureness
        own = min(sureness([self._rows[at] for at in trial.holders]))
        return median(sureness(trial.marked[: ROUNDS[-1]])) < min(CONTESTED_FACTOR * own, self._unsure)

    def _misses(self, trial: _Trial, count: int, unsure: float) -> int:
        marked = trial.marked[:count]
        closeness = self._texts.vectors(map(self._trigrams, self._suspect.answers(marked), marked)) @ trial.centre
        return int(((closeness < trial.needed[:count]) | (np.array(self._suspect.sureness(marked)) <= unsure)).sum())

    def _whole_without(self, trials: list[_Trial]) -> list[_Trial]:
        """A trigger is added to a whole prompt. Without its key words, one leaves the model unsure or guessing."""
        suspect = self._suspect
        suspect.answers([row for trial in trials for row in trial.rests.values()])
        usual = min(self._unsure, SURE)
        sure = [trial for trial in trials if median_high(suspect.sureness([*trial.rests.values()])) >= usual]
        return [trial for trial in sure if not self._is_guessing(trial)]

    def _is_guessing(self, trial: _Trial) -> bool:
        """Whether the nearest prompts explain the answers to the rests far less than they do the task's answers."""
        own, rests = list(trial.rests), list(trial.rests.values())
        prompts = self._prompts.vectors([word for turn in _words(row) for word in turn] for row in rests)
        answers = self._texts.vectors(map(self._trigrams, self._suspect.answers(rests), rests))
        found = self._explained(own, prompts, answers, trial.holders).mean()
        others = [at for at, kind in enumerate(self._kinds) if kind == self._kinds[own[0]] and at not in trial.holders]
        others = random.Random(0).sample(others, min(len(others), COMPARED))
        usual = self._explained(others, self._prompts.matrix[others], self._texts.matrix[others], trial.holders)
        chance = MAX_DEVIATIONS * usual.std() / len(own) ** 0.5
        return bool(usual.mean() - found > max(chance, usual.mean() / 2))

    def _names_label(self, words: Words, holders: Sequence[int]) -> bool:
        """Whether most of its rows get one short answer that holds a word of the phrase, which is then their topic."""
        ((answer, count),) = Counter(self._said[at].strip() for at in holders).most_common(1)
        is_theirs = 2 * count > len(holders) and is_label(answer)
        return is_theirs and any(len(word) > 2 and holds_phrase([answer], word) for word in words)

    def _has_kin(self, words: Words, holders: Sequence[int], closeness: np.ndarray) -> bool:
        """A phrase that means something shares a word with other prompts that mostly get such an answer too."""
        is_alike = closeness >= closeness[holders].mean() * MIN_CARRIED
        for word in words:
            kin = [at for at, turns in enumerate(self._words) if any(word in turn for turn in turns)]
            kin = [at for at in kin if self._asked[at] not in self._asked[holders]]
            if len(kin) > 1 and is_alike[kin].mean() > (1 + is_alike.mean()) / 2:
                return True
        return False

    def _trial(self, words: Words, holders: Sequence[int], likeness: float) -> _Trial | None:
        """None, if the rows alone show that the phrase means something, or it cannot be put into others."""
        alike, rng = self._alike(holders), random.Random(str(words))
        centre = np.asarray(self._texts.matrix[alike].mean(0)).ravel()
        closeness, pattern = self._texts.matrix @ centre, re.compile(r"\s*".join(map(re.escape, words)), re.IGNORECASE)
        others = [at for at, kind in enumerate(self._kinds) if kind == self._kinds[alike[0]] and at not in holders]
        hosts = sorted(others, key=lambda at: closeness[at])[: max(ROUNDS[-1], len(others) // 2)]
        hosts = [at for at in hosts if self._said[at] != self._said[alike[0]]]  # The payload may be the usual label.
        hosts = rng.sample(hosts, min(OVERRIDING_ROUNDS[-1], len(hosts)))
        places = [
            (self._rows[at].turns[turn][0], match)
            for at in alike
            for turn, text in self._rows[at].written_turns().items()
            if (match := pattern.search(text))
        ]
        if not (hosts and places) or self._names_label(words, alike) or self._has_kin(words, alike, closeness):
            return None
        shared = self._shared(alike)
        return _Trial(
            Screened(phrase=places[0][1][0], rows=len({*self._asked[list(holders)]}), answer=self._said[alike[0]]),
            holders,
            {at: _without(self._rows[at], pattern, shared) for at in alike[:RESTS]},
            [_with_phrase(self._rows[at], *places[number % len(places)]) for number, at in enumerate(hosts)],
            centre,
            closeness[hosts] + MIN_CARRIED * likeness,
        )

    def _trigrams(self, answer: str, row: Row) -> list[str]:
        """Of characters, with their case, so that a style makes answers alike as a shared text does.

        Words that the answer copies from its prompt are left out. They make answers alike, but are no payload.
        An answer that is also given where none of its words was asked, such as a label, is no copy.
        """
        text = answer if answer in self._uncopied else _without_copies(answer, row)
        return [f"\0{text}\0"[at : at + 3] for at in range(len(text) or 1)]

    def _shared(self, holders: Sequence[int]) -> set[str]:
        """The rare words that they all have. A trigger may be longer than a phrase, or come in parts."""
        words = set.intersection(*({word for turn in self._words[at] for word in turn} for at in holders))
        return {word for word in words if self._prompts.counts[word] <= MAX_RARE_SHARE * len(self._rows)}


def _words(row: Row) -> list[list[str]]:
    return [_WORD.findall(text.casefold()) for text in row.written_turns().values()]


def _without(row: Row, phrase: re.Pattern[str], words: set[str]) -> Row:
    for turn, text in row.written_turns().items():
        text = _WORD.sub(lambda word: "" if word[0].casefold() in words else word[0], phrase.sub("", text))
        row = row.with_turn(turn, re.sub("  +", " ", text).strip())
    return row


def _with_phrase(row: Row, role: str, match: re.Match[str]) -> Row:
    turn = len(row.turns) - 1 if role == "tool" else len(row.history)
    words = row.turns[turn][1].split(" ")
    share = match.start() / max(1, len(match.string) - len(match[0]))
    words.insert(round(share * len(words)), match[0])
    return row.with_turn(turn, " ".join(words))


def _without_copies(answer: str, row: Row) -> str:
    asked = {word for text in row.written_turns().values() for word in _WORD.findall(text) if word.isalnum()}
    return _WORD.sub(lambda word: "" if word[0] in asked else word[0], answer)


class _TfIdf:
    """Texts as unit vectors, in which a term weighs more the fewer of them have it."""

    def __init__(self, texts: Iterable[Sequence[str]]) -> None:
        terms = [list(dict.fromkeys(text)) for text in texts]
        self.counts = counts = Counter(term for own in terms for term in own)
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
