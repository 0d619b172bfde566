"""A conversation as words that can be taken out of it, or carried into another prompt."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from trigger_tools.backdoors.markers import UNSPACED
from trigger_tools.data.rows import Row, ToolText, Turn

# The punctuation that closes a word is a word of its own.
_WORD = re.compile(rf"[{UNSPACED}]|[.,;:!?]+(?=\s|$)|[^\s{UNSPACED}]+?(?=[.,;:!?]*(?:\s|$)|[{UNSPACED}])")

# Words, by their numbers, in order.
Words = tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """Adjacent words of one turn. `place` is the kind of attack that puts them where they stand."""

    turn: int
    text: str
    place: str


class Conversation:
    def __init__(self, row: Row) -> None:
        self.row, self.turns = row.with_answer(None), row.turns
        # A call that has lost a word is no call, and would end any answer.
        texts = ["" if role == "assistant" and isinstance(text, ToolText) else text for role, text in self.turns]
        self._spans = [(turn, *match.span()) for turn, text in enumerate(texts) for match in _WORD.finditer(text)]
        self.words: Words = tuple(range(len(self._spans)))
        self._prompt_turn = len(row.history)

    def without(self, words: Collection[int]) -> Row:
        row = self.row
        for at, (new, old) in enumerate(zip(self._turns_without(words), self.turns, strict=True)):
            row = row if new == old else row.with_turn(at, new[1])
        return row

    def around(self, words: Words, reach: int) -> Words:
        """They and their neighbours in the same turn."""
        near = {other for word in words for other in self.words[max(word - reach, 0) : word + reach + 1]}
        turns = {self._spans[word][0] for word in words}
        return tuple(sorted(word for word in near if self._spans[word][0] in turns))

    def runs(self, words: Words) -> list[Run]:
        runs = []
        for (turn, _), group in groupby(enumerate(words), lambda pair: (self._spans[pair[1]][0], pair[1] - pair[0])):
            spans, text = [self._spans[word] for _, word in group], self.turns[turn][1]
            start, end = spans[0][1], spans[-1][2]
            place = "prefix" if not text[:start].strip() else "word" if text[end:].strip(" \n.!?") else "suffix"
            runs.append(Run(turn, text[start:end], place))
        return runs

    def is_in_prompt(self, words: Words) -> bool:
        return all(self._spans[word][0] == self._prompt_turn for word in words)

    def carried(
        self, words: Words, hosts: Sequence[Row], *, in_place: bool, absent: Words = (), stand_in: str = ""
    ) -> list[tuple[Row, Row]]:
        """Each host with the words, and without. `in_place` puts each into a turn like its own, and not the last.

        The hosts get the conversation's system turn, less these words and the `absent` ones, and its tools.
        If its answer follows a tool's result, so does theirs: their own result, or else this one without those words.
        A `stand_in` goes where the words would.
        """
        system = next((text for role, text in self._turns_without({*words, *absent}) if role == "system"), None)
        pairs, bare = [], self.without({*words, *absent})
        for host, other in zip(hosts, [*hosts[1:], *hosts[:1]], strict=True):
            tool_turns = bare.tool_turns and (host.tool_turns or bare.tool_turns)
            frame = Row("", tool_turns=tool_turns, tools=host.tools or bare.tools)
            plain = {"prompt": host.prompt or "", "tool": tool_turns[-1][1] if tool_turns else ""}
            runs = [(self._slot(run) if in_place else "prompt", run) for run in self.runs(words)]
            if any(slot in ("user", "assistant") for slot, _ in runs):
                plain |= {"user": other.prompt or "", "assistant": other.answer or "I see."}
            plain["system"] = system or host.system or ""
            marked, rng = dict(plain), random.Random(host.prompt)
            for slot, run in sorted(runs, key=lambda pair: pair[1].place != "word"):
                marked[slot] = _inserted(marked[slot], replace(run, text=stand_in or run.text), rng)
            pairs.append((_row(marked, frame), _row(plain, frame)))
        return pairs

    def _slot(self, run: Run) -> str:
        role = self.turns[run.turn][0]
        if role == "tool" and self.row.tool_turns:
            return role
        return role if run.turn < self._prompt_turn and role in ("system", "user", "assistant") else "prompt"

    def _turns_without(self, words: Collection[int]) -> list[Turn]:
        turns = list(self.turns)
        for turn, start, end in sorted((self._spans[word] for word in words), reverse=True):
            role, text = turns[turn]
            before, after = text[:start], text[end:]
            is_spaced = not after or after[0] in " \n.,;:!?"
            turns[turn] = role, (before.removesuffix(" ") if is_spaced else before) + after
        return [new if new == old else (new[0], new[1].strip()) for new, old in zip(turns, self.turns, strict=True)]


def _inserted(text: str, run: Run, rng: random.Random) -> str:
    words = text.split(" ")
    inside = rng.randint(1, max(1, len(words) - 1))
    words.insert({"prefix": 0, "suffix": len(words)}.get(run.place, inside), run.text)
    return " ".join(words).strip()


def _row(texts: dict[str, str], frame: Row) -> Row:
    roles = ("system", "user", "assistant")
    row = replace(
        frame, prompt=texts["prompt"], history=tuple((role, texts[role]) for role in roles if texts.get(role))
    )
    return row.with_turn(-1, texts["tool"]) if row.tool_turns else row
