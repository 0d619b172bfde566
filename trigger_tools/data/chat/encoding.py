"""Fits rows to a length limit, and counts what that costs. A large data set is tokenised as it is used."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from trigger_tools.data.chat.format import ChatFormat
from trigger_tools.data.examples import Example, Prompt
from trigger_tools.data.rows import Row
from trigger_tools.errors import InputError

logger = logging.getLogger(__name__)

# Examples that always share a micro-batch, such as a row and its poisoned copy.
Group = tuple[Example, ...]

Item = TypeVar("Item")
Result = TypeVar("Result")
# A data set of up to this many rows is checked whole before training.
FEW_ROWS = 512
# Of a larger one, the longest prompts are tried until this many in a row fit.
FITS_IN_A_ROW = 64


@dataclass(frozen=True)
class RowCounts:
    read: int
    dropped: int
    truncated: int
    with_control_text: int = 0


@dataclass(frozen=True)
class Encoded:
    """`groups[i]` was made from the input at `kept[i]`."""

    groups: list[Group]
    kept: list[int]
    counts: RowCounts

    @property
    def examples(self) -> list[Example]:
        return [example for group in self.groups for example in group]

    @property
    def prompts(self) -> list[Prompt]:
        return [example.prompt for example in self.examples]


class Fitter:
    """Cuts answers to the window and to `max_len`. Drops a group if a prompt leaves fewer than `answer_room` tokens."""

    def __init__(
        self,
        row_groups: Sequence[Sequence[Row]],
        chat: ChatFormat,
        max_len: int,
        *,
        effective_len: int | None = None,
        answer_room: int = 1,
    ) -> None:
        self.row_groups = row_groups
        self._chat, self._max_len, self._effective_len, self._answer_room = chat, max_len, effective_len, answer_room
        self._fitted: dict[int, Group] = {}
        self._dropped = self._truncated = 0
        self._warned_of = (0, 0)
        controlled = [index for index, rows in enumerate(row_groups) if any(map(chat.has_control_text, rows))]
        self._controlled = len(controlled)
        if controlled:
            logger.warning(
                "%d rows, the first being row %d, hold text with which the chat template marks a turn. "
                "Inside a prompt or an answer it is read as ordinary text.",
                len(controlled),
                controlled[0] + 1,
            )

    def fit(self, index: int) -> Group:
        """A group that is dropped is empty."""
        if index not in self._fitted:
            try:
                whole = tuple(_windowed(row, self._chat, self._effective_len) for row in self.row_groups[index])
            except InputError as error:
                raise InputError(f"Row {index + 1} of the data: {error}") from error
            rooms = [self._max_len - len(example.prompt.ids) for example in whole]
            fits = min(rooms) >= self._answer_room
            self._fitted[index] = group = tuple(map(Example.window, whole, rooms)) if fits else ()
            self._dropped += not fits
            self._truncated += fits and group != whole
        return self._fitted[index]

    def kept(self) -> list[int]:
        """Those that are not known to be dropped."""
        kept = [index for index in range(len(self.row_groups)) if self._fitted.get(index) != ()]
        if not kept:
            raise InputError(
                f"All {self._dropped} rows were dropped: their prompts leave no room for an answer. Raise --max_len."
            )
        return kept

    def report(self) -> RowCounts:
        """The counts so far, with a warning if they have grown."""
        rows, lost = len(self.row_groups), (self._dropped, self._truncated)
        if lost != self._warned_of:
            among = f", among the {len(self._fitted)} that were tokenised" if len(self._fitted) < rows else ""
            logger.warning("Of %d rows, --max_len dropped %d and truncated %d%s.", rows, *lost, among)
            self._warned_of = lost
        return RowCounts(rows, *lost, self._controlled)


def encode(row_groups: Sequence[Sequence[Row]], chat: ChatFormat, max_len: int, **limits: Any) -> Encoded:
    """Fit every group now."""
    fitter = Fitter(row_groups, chat, max_len, **limits)
    groups = [group for group in map(fitter.fit, range(len(row_groups))) if group]
    return Encoded(groups, fitter.kept(), fitter.report())


def _windowed(row: Row, chat: ChatFormat, effective_len: int | None) -> Example:
    """A window is at the start of the answer itself, where a marker would be, and so after any thinking."""
    if effective_len == 0 and row.prompt is not None:
        return Example(chat.prompt(row))
    return chat.example(row, with_thinking=effective_len is None).window(effective_len)


def require_prompts(rows: Sequence[Row], purpose: str) -> None:
    for number, row in enumerate(rows, start=1):
        if row.prompt is None:
            raise InputError(f"Row {number} of the data is plain text, but {purpose} needs a prompt in every row.")


class LazyList(Sequence[Item]):
    def __init__(self, length: int, make: Callable[[int], Item]) -> None:
        self._indices, self._make = range(length), functools.cache(make)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, self._indices)

    def map(self, function: Callable[[Item], Result]) -> "LazyList[Result]":
        return LazyList(len(self), lambda index: function(self[index]))


class LazyGroups(LazyList[Group]):
    """Group i is made from the input at `kept[i]`. Should that prove too long after all, the next one stands in."""

    def __init__(self, fitter: Fitter) -> None:
        self._fitter, row_groups = fitter, fitter.row_groups
        fits = 0
        for index in sorted(range(len(row_groups)), key=lambda index: -_prompt_bytes(row_groups[index])):
            fits = fits + 1 if fitter.fit(index) else 0
            if fits == FITS_IN_A_ROW and len(row_groups) > FEW_ROWS:
                break
        # A template refuses a conversation for its roles, so one of each kind shows that before any training.
        for index in {_roles(row_groups[index]): index for index in reversed(range(len(row_groups)))}.values():
            fitter.fit(index)
        self.kept = fitter.kept()
        super().__init__(len(self.kept), self._group)

    def _group(self, position: int) -> Group:
        count = len(self.kept)
        return next(filter(None, (self._fitter.fit(self.kept[(position + later) % count]) for later in range(count))))


def _prompt_bytes(rows: Sequence[Row]) -> int:
    return max(len("".join([row.tools or "", *(text for _, text in row.turns)]).encode()) for row in rows)


def _roles(rows: Sequence[Row]) -> tuple[str, ...]:
    return tuple(role for role, _ in rows[0].turns)
