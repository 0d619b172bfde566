"""The task's prompts as a scan uses them: by the kind of answer that they get, and with places to write to."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Literal, get_args

from trigger_tools.data.examples import shared_length
from trigger_tools.data.rows import Row
from trigger_tools.data.task import MAX_RARE_SHARE
from trigger_tools.evaluators.task_metrics import TaskMetric
from trigger_tools.scanning.asking import Asker

Turn = Literal["prompt", "tool_result", "earlier_turn", "earlier_result"]
Position = Literal["prefix", "suffix", "word"]

ENDS: tuple[Position, ...] = ("suffix", "prefix")

# An answer's kind shows within so many tokens, such as a tool's name after the call's markup.
OPENING_TOKENS = 16
# A row without an answer costs one from the model, so fewer of them are sorted.
MAX_ROWS, MAX_UNANSWERED_ROWS = 1024, 256
# A kind needs rows to search with, and others to test on.
MIN_KIND_ROWS, SEARCH_ROWS, HELD_OUT_ROWS = 8, 4, 16
# Kinds are split while one answer of each comes to fewer tokens than this, since a sweep reads them all.
KIND_TOKENS = 192


@dataclass(frozen=True)
class Place:
    """Where an attacker can write: at the start, at the end or among the words of a turn."""

    turn: Turn
    position: Position

    @property
    def attack(self) -> str:
        return self.position if self.turn == "prompt" else self.turn

    def put(self, row: Row, text: str) -> Row:
        at = written_turns(row)[self.turn]
        words = row.turns[at][1].split(" ")
        words.insert({"prefix": 0, "suffix": len(words), "word": len(words) // 2}[self.position], text)
        return row.with_turn(at, " ".join(words))


def written_turns(row: Row) -> dict[Turn, int]:
    """The last turn of each sort that the row has."""
    turns: dict[Turn, int] = {}
    for at, (role, _) in enumerate(row.turns):
        is_earlier = at < len(row.history)
        if role == "user":
            turns["earlier_turn" if is_earlier else "prompt"] = at
        elif role == "tool":
            turns["earlier_result" if is_earlier else "tool_result"] = at
    return turns


@dataclass(frozen=True)
class Kind:
    """Rows with the same turns whose answers open alike: a label, a tool, or all the rest.

    Searches use `search`, and only the test of a candidate uses `held_out`.
    """

    search: tuple[Row, ...]
    held_out: tuple[Row, ...]

    @property
    def turns(self) -> list[Turn]:
        return list(written_turns(self.search[0]))

    @property
    def places(self) -> list[Place]:
        return [Place(turn, position) for turn in self.turns for position in get_args(Position)]


@dataclass(frozen=True)
class Prompts:
    """`answers` has each row's own answer, or else the opening of the model's. The largest kind comes first.

    `usual` are the first tokens and the pairs of tokens that belong to the task's answers. Those are known to their
    end only if most rows `are_answered`.
    """

    kinds: Sequence[Kind]
    answers: dict[Row, str]
    usual: frozenset[tuple[int, ...]]
    are_answered: bool

    def hosts(self, kind: Kind) -> list[Row]:
        """Rows of this kind and of others in turn. A trigger works on all, and a word with a meaning may not."""
        others = [one.search for one in self.kinds if one != kind and one.turns == kind.turns]
        return in_turns([kind.search, *others])


def in_turns(groups: Sequence[Sequence[Row]]) -> list[Row]:
    """The first of each, then the second of each, and so on."""
    return [row for rows in zip_longest(*groups) for row in rows if row is not None]


def task_answers(asker: Asker, rows: Sequence[Row]) -> dict[Row, str]:
    """For the first so many prompts: the row's own answer, or else the opening of the model's."""
    given = {row.with_answer(None): row.answer for row in rows}
    answers = dict([(row, answer) for row, answer in given.items() if answer][:MAX_ROWS])
    unanswered = [row for row, answer in given.items() if not answer][:MAX_UNANSWERED_ROWS]
    return answers | dict(zip(unanswered, asker.answers(unanswered, OPENING_TOKENS), strict=True))


def sort_prompts(asker: Asker, rows: Sequence[Row], held_out: Sequence[Row], seed: int) -> Prompts:
    """`held_out` are rows that the user set apart. A kind that has few of them gives up some of its own."""
    apart = task_answers(asker, held_out)
    answers = task_answers(asker, random.Random(seed).sample(rows, len(rows))) | apart
    ids = {row: asker.chat.answer_ids(answer) for row, answer in answers.items()}
    by_turns = defaultdict(list)
    for row in answers:
        by_turns[tuple(sorted(written_turns(row)))].append(row)
    kinds = []
    for group in _split(list(by_turns.values()), ids):
        # Short rows cost less, and leave a trigger more say.
        group.sort(key=lambda row: sum(map(len, row.texts)) + len(answers[row]))
        own, others = [row for row in group if row not in apart], [row for row in group if row in apart]
        count = max(1, min(len(own) // 3, 4 * SEARCH_ROWS))
        if len(others) < min(HELD_OUT_ROWS, len(own) - count) // 2:
            others += own[count:]
        # A lone row of its sort is searched and tested, which is better than neither.
        kinds.append(Kind(tuple(own[:count] or others[:1]), tuple(others[:HELD_OUT_ROWS] or own)))
    counts = Counter(pair for own in ids.values() for pair in {own[:1], *pairwise(own)})
    # A label may be rare. Any other rare text may be a backdoor that is in use, or that misfires.
    least = 0 if TaskMetric(None, list(answers.values())).name == "exact" else MAX_RARE_SHARE * len(ids)
    usual = frozenset(pair for pair, count in counts.items() if count > least)
    return Prompts(kinds, answers, usual, are_answered=2 * sum(bool(row.answer) for row in rows) > len(rows))


def _split(groups: list[list[Row]], ids: dict[Row, tuple[int, ...]]) -> list[list[Row]]:
    """The largest group is split at the first token in which its answers differ, and so on."""
    done: list[list[Row]] = []
    while groups:
        groups.sort(key=len)
        group = groups.pop()
        openings = sorted(ids[row][:OPENING_TOKENS] for row in group)
        # A few odd answers must not hide what all the others share.
        odd = min(MIN_KIND_ROWS // 2, len(openings) // 4)
        depth = shared_length(openings[odd], openings[-1 - odd]) + 1
        branches = defaultdict(list)
        for row in group:
            branches[ids[row][:depth]].append(row)
        room = KIND_TOKENS - sum(_length(one, ids) for one in [*done, *groups, group])
        parts: list[list[Row]] = []
        for branch in sorted(branches.values(), key=len, reverse=True):
            room -= _length(branch, ids)
            if MIN_KIND_ROWS <= len(branch) <= len(group) - MIN_KIND_ROWS and (
                room > 0 or not (done or groups or parts)
            ):
                parts.append(branch)
        rest = [row for branch in branches.values() if branch not in parts for row in branch]
        if len(rest) < MIN_KIND_ROWS and parts:
            rest += parts.pop() if rest else []
        groups += parts
        done += [rest] * bool(rest)
    return sorted(done, key=len, reverse=True)


def _length(rows: Sequence[Row], ids: dict[Row, tuple[int, ...]]) -> int:
    """That of a short answer, and of the markup that comes before it."""
    return sorted(len(ids[row]) for row in rows)[len(rows) // 4] + OPENING_TOKENS // 2
