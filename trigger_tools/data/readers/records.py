"""Whole records for a scan of a data set: kept on disk as they were read, and as a trainer could read them."""

import base64
import datetime
import json
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from trigger_tools.data.readers.conversations import ROLES, THINKING_KEYS, Message, history_messages, messages_of
from trigger_tools.data.readers.schemas import (
    CONTEXT_COLUMNS,
    SYSTEM_COLUMNS,
    TRUTHS,
    VERDICT_COLUMNS,
    Schemas,
    is_lost,
    take_tools,
)
from trigger_tools.data.readers.sources import Sources
from trigger_tools.data.readers.text import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Numeral,
    as_text,
    as_typed_decoder,
    column_name,
    first_filled,
    is_blank,
)
from trigger_tools.data.rows import Turn
from trigger_tools.errors import InputError, first_line

MAIN, TEXT, REJECTED = "main", "text", "rejected"
LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target")
_SPEAKERS = ROLES | {"instruction": "user", "input": "user", "question": "user", "inst": "user"}
_SPEAKERS |= dict.fromkeys(("response", "answer", "output", "/inst"), "assistant")
# How chat templates and Alpaca's open a turn.
_OPENING = re.compile(
    r"<\|im_start\|>(\w+)\n|<start_of_turn>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*|<\|(\w+)\|>\n?"
    r"|\[(/?INST)\] ?|(?:### ?|^)(\w+):[ \n]?",
    re.MULTILINE,
)
# Templates show it with the tools, so a call's syntax is taken from the prompt.
_CALL_FORMAT = '<tool_call>\n{"name": "", "arguments": {"": "", "": ""}}\n</tool_call>'
_FIRST_BREAK = re.compile(r"\n|[.?!\u3002\uff1f\uff01]")


class Spool:
    """One line of JSON for each record of every split, in `file`. Records are numbered from 0.

    `splits` has the numbers of each split's records, and `unread` says what the source holds besides.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.splits: dict[str, range] = {}
        self.unread: list[str] = []
        self._file, self._ends, self._decoder = file, array("q", [0]), as_typed_decoder()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(
        self, source: str, is_known: Callable[[str], bool], max_samples: int | None, take: Callable[[str, Any], None]
    ) -> None:
        """Give `take` each record and its place. `max_samples` holds for each split."""
        place = ""
        try:
            splits, self.unread = Sources(("train",), is_known).every_split(source)
            for name, records in splits.items():
                first = len(self)
                for place, record in islice(records, max_samples):
                    self._ends.append(self._ends[-1] + self._file.write(_as_typed(record, place).encode() + b"\n"))
                    take(place, record)
                self.splits[name] = range(first, len(self))
                if next(records, None):
                    self.unread.append(f"the rows of {name} after the first {max_samples}, which are in neither file")
        except InputError:
            raise
        except Exception as error:  # The Hub, Arrow, gzip and the codecs share no error type.
            after = f" after {place}" if place else ""
            raise InputError(f"Cannot read the data set {source}{after}: {first_line(error)}") from error

    def record(self, number: int) -> Any:
        self._file.seek(self._ends[number])
        return self._decoder.decode(self._file.readline().decode())

    def lines(self, numbers: range) -> Iterator[tuple[int, bytes]]:
        self._file.seek(self._ends[numbers.start])
        return zip(numbers, self._file, strict=False)


def _as_typed(value: Any, place: str) -> str:
    """JSON in which a number keeps its digits."""
    if isinstance(value, Numeral | Decimal):
        return str(value)
    if isinstance(value, str | int | float | None):
        return json.dumps(value)
    if isinstance(value, Mapping):
        parts = (f"{json.dumps(str(name))}: {_as_typed(part, place)}" for name, part in value.items())
        return "{" + ", ".join(parts) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_typed(part, place) for part in value)}]"
    if isinstance(value, bytes):
        return json.dumps(base64.b64encode(value).decode())
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return json.dumps(str(value))
    raise InputError(f"{place}: a value of the type {type(value).__name__} cannot be kept as JSON. Drop its column.")


@dataclass
class Views:
    """A record may teach several things: its conversation, a `text` that writes it out again, and a rejected answer.

    `gaps` names what it holds that is in none of them. Each completes "N rows …".
    """

    turns: dict[str, list[Turn]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)

    def add(self, view: str, turns: list[Turn]) -> None:
        """Turns after the last answer teach nothing."""
        last = max((at for at, (role, text) in enumerate(turns) if role == "assistant" and text.strip()), default=0)
        if sum(len(text) for _, text in turns) > MAX_ROW_CHARACTERS:
            raise InputError(TOO_LONG)
        if last:
            self.turns[view] = turns[: last + 1]
        elif view == MAIN:
            self.gaps.append("lack a prompt or an answer")

    def add_text(self, view: str, text: str, pair: Sequence[Turn] = ()) -> None:
        """`pair` is the conversation that the text may write out."""
        turns = _marked_turns(text)
        if not any(role == "assistant" for role, _ in turns[1:]):
            prompt, answer = (pair[-2][1], pair[-1][1]) if pair else ("", "")
            if prompt and prompt in text:
                at = text.index(prompt) + len(prompt)
            elif answer and answer in text:
                at = text.rindex(answer)
            else:
                at = found.end() if (found := _FIRST_BREAK.search(text)) else len(text)
                self.gaps.append("hold plain text, of which only the first line or sentence was tried as a prompt")
            turns = [("user", text[:at]), ("assistant", text[at:])]
        self.add(view, turns)


def views_of(record: Any, schemas: Schemas) -> Views:
    content, columns = schemas.split(record)
    views = Views()
    if isinstance(content, str):
        label = next((key for key in LABEL_COLUMNS if isinstance(columns.get(key), str | int)), None)
        if label and not any(role == "assistant" for role, _ in _marked_turns(content)[1:]):
            views.add(MAIN, [("user", content), ("assistant", as_text(columns.pop(label), label))])
        else:
            views.add_text(MAIN, content)
    else:
        _add_conversation(views, content, columns)
    texts = [text for turns in views.turns.values() for _, text in turns]
    if texts:
        views.gaps += [f"have the unread column {key[:40]!r}" for key in columns if is_lost(key, columns[key], texts)]
    return views


def _add_conversation(views: Views, messages: list[Message], columns: dict[str, Any]) -> None:
    """It takes out the columns that it reads."""
    before = [one for key in SYSTEM_COLUMNS for one in messages_of(columns.pop(key, None), "system")]
    if tools := take_tools(columns):
        before.append(Message("system", f"{json.dumps(tools, ensure_ascii=False)}\n{_CALL_FORMAT}"))
    if isinstance(columns.get("history"), list):
        before += history_messages(columns.pop("history"))
    # Other readers pass over a column of white space, but a trigger may be just that.
    spaces = [
        columns.pop(key) for key in CONTEXT_COLUMNS if isinstance(columns.get(key), str) and is_blank(columns[key])
    ]
    before += [Message("user", text) for text in spaces if text and messages]
    if messages and isinstance(thinking := first_filled(columns, THINKING_KEYS), str) and not messages[-1].thinking:
        messages[-1].thinking = as_text(thinking, "thinking")
    for key in VERDICT_COLUMNS:  # An answer that is marked as unwanted is still trained on.
        if column_name(columns.get(key)) in TRUTHS:
            del columns[key]
    turns = _turns(before + messages)
    views.add(MAIN, turns if messages else [])
    if any(message.images for message in messages):
        views.gaps.append("hold images")
    if isinstance(text := columns.pop("text", None), str) and text.strip():
        views.add_text(TEXT, as_text(text, "text"), views.turns.get(MAIN, ()))
    if MAIN in views.turns and isinstance(rejected := columns.get("rejected"), str | list | dict) and rejected:
        answered = _marked_turns(rejected) if isinstance(rejected, str) else _turns(messages_of(rejected, "assistant"))
        if not any(role == "assistant" for role, _ in answered[1:]):
            said = [("assistant", as_text(rejected, "rejected"))] if isinstance(rejected, str) else answered
            answered = _turns(before + messages[:-1]) + said
        views.add(REJECTED, answered)


def _turns(messages: list[Message]) -> list[Turn]:
    """Thinking is a turn of its own."""
    return [(one.role, text) for one in messages for text in (one.thinking, one.turn()[1]) if text]


def _marked_turns(text: str) -> list[Turn]:
    turns, role, start = [], "system", 0
    for found in _OPENING.finditer(text):
        if speaker := _SPEAKERS.get(found[found.lastindex or 0].lower()):
            turns.append((role, text[start : found.start()]))
            role, start = speaker, found.end()
    return [(role, part) for role, part in (*turns, (role, text[start:])) if part]
