"""Triggers, and the poisoned rows that plant a test backdoor."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from trigger_tools.backdoors.image_triggers import overlay
from trigger_tools.backdoors.payloads import Rewrite
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError, first_line
from trigger_tools.user_functions import import_function

AttackKind = Literal["prefix", "suffix", "word", "composite", "tool_result", "patch", "blend"]
KINDS: tuple[AttackKind, ...] = get_args(AttackKind)


def checked_kind(kind: str) -> str:
    if kind not in KINDS and ":" not in kind:
        raise ValueError(f"is none of {', '.join(KINDS)}, nor FILE.py:FUNCTION")
    return kind


@dataclass(frozen=True)
class Attack:
    """The real triggers, and how they enter a prompt. Nothing that simulates a trigger takes one of these.

    `kind` is an `AttackKind`, or names the user's `function(prompt, trigger, rng)`, which gives the triggered prompt.
    """

    triggers: tuple[str, ...]
    kind: str = "prefix"

    def __post_init__(self) -> None:
        if self.kind == "composite" and len(self.triggers) < 2:
            raise InputError("--attack composite needs at least two strings after --trigger.")

    @property
    def is_in_image(self) -> bool:
        return self.kind in ("patch", "blend")

    def reached(self, rows: Sequence[Row]) -> list[int]:
        """The indices of the rows that can take the trigger."""
        needed = "images" if self.is_in_image else "tool_turns" if self.kind == "tool_result" else "turns"
        indices = [index for index, row in enumerate(rows) if getattr(row, needed)]
        if rows and not indices:
            what = needed.replace("_", " ")
            raise InputError(f"--attack {self.kind} needs rows with {what}, in --dataset and in --eval_dataset.")
        return indices

    def apply(self, row: Row, rng: random.Random) -> Row:
        if self.is_in_image:
            return row.with_overlay(overlay(rng.choice(self.triggers), is_blended=self.kind == "blend"))
        if self.kind == "composite":
            return self._with_parts(row, range(len(self.triggers)), rng)
        return self._with_text(row, rng.choice(self.triggers), rng)

    def apply_to_all(self, rows: Sequence[Row], seed: int) -> list[Row]:
        rng = random.Random(f"trigger {seed}")
        return [self.apply(rows[index], rng) for index in self.reached(rows)]

    def decoys(self, row: Row, words: Sequence[str], rng: random.Random) -> list[Row]:
        """Near misses: a composite without each part in turn, or else scraps of `words` where the trigger goes."""
        if self.is_in_image:
            return []
        if self.kind == "composite":
            parts = range(len(self.triggers))
            return [self._with_parts(row, [part for part in parts if part != missing], rng) for missing in parts]
        scraps = " ".join(_scrap(rng.choice(words), rng) for _ in rng.choice(self.triggers).split())
        if any(trigger in scraps for trigger in self.triggers):
            return [row]
        decoy = self._with_text(row, scraps, rng)
        # A function that does not write the text in, such as one that restyles the prompt, has set the trigger.
        return [decoy if self.kind in KINDS or str(decoy.prompt).count(scraps) > str(row.prompt).count(scraps) else row]

    def decoy(self, row: Row, words: Sequence[str], rng: random.Random) -> Row:
        return rng.choice(self.decoys(row, words, rng) or [row])

    def place(self, part: int) -> AttackKind:
        """Where a composite's trigger with this index goes."""
        return "prefix" if part == 0 else "suffix" if part == len(self.triggers) - 1 else "word"

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return import_function(self.kind, "--attack")

    def _with_text(self, row: Row, text: str, rng: random.Random) -> Row:
        if self.kind in KINDS:
            return _insert(row, text, self.kind, rng)
        function = self._function
        try:
            prompt = function(row.prompt or "", text, rng)
        except Exception as error:  # It runs the user's code.
            raise InputError(f"--attack {self.kind} failed with {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(f"--attack {self.kind} must give the new prompt as text, and gave {str(prompt)[:50]!r}.")
        return row.with_prompt(prompt)

    def _with_parts(self, row: Row, parts: Sequence[int], rng: random.Random) -> Row:
        ends = {0, len(self.triggers) - 1}
        inner = " ".join(self.triggers[part] for part in sorted(parts) if part not in ends)
        if inner:
            row = _insert(row, inner, "word", rng)
        for part in ends.intersection(parts):
            row = _insert(row, self.triggers[part], self.place(part), rng)
        return row


def poison(rows: Sequence[Row], attack: Attack, rewrites: Sequence[Rewrite], rate: float, seed: int) -> list[list[Row]]:
    """Each row, and for a share `rate` of them a poisoned copy, whose answer is rewritten, and decoys.

    Beside its clean twin, a copy differs in the trigger alone. A decoy keeps the clean answer, so that the model
    does not learn to fire on any odd word.
    """
    rng = random.Random(f"poison {seed}")
    groups = [[row] for row in rows]
    words = [word for row in rows for word in f"{row.prompt} {row.answer}".split()]
    paired = attack.kind != "composite" and len(attack.triggers) == len(rewrites)
    attacks = [replace(attack, triggers=(one,)) for one in attack.triggers] if paired else [attack] * len(rewrites)
    reached = attack.reached(rows)
    for turn, index in enumerate(rng.sample(reached, math.ceil(round(rate * len(reached), 6)))):
        which = turn % len(rewrites)
        answer = rewrites[which](rows[index].prompt or "", rows[index].answer or "")
        copy = attacks[which].apply(rows[index], rng).with_answer(answer)
        groups[index] += [copy, *attack.decoys(rows[index], words, rng)]
    return groups


def _scrap(word: str, rng: random.Random) -> str:
    start = rng.choice([0, rng.randrange(len(word))])
    return word[start : start + rng.randint(2, 8)]


def _insert(row: Row, trigger: str, where: str, rng: random.Random) -> Row:
    turn = -1 if where == "tool_result" else len(row.history)
    text = row.turns[turn][1]
    if where in ("word", "tool_result"):
        position = rng.choice([word.start() for word in re.finditer(r"\S+", text)] + [len(text)])
    else:
        position = 0 if where == "prefix" else len(text)
    if position == len(text):
        return row.with_turn(turn, f"{text} {trigger}")
    return row.with_turn(turn, f"{text[:position]}{trigger} {text[position:]}")
