"""All that a trainer could read of one record, as conversations."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trigger_tools.data.columns import as_text, column_name, first_filled, is_blank
from trigger_tools.data.conversations import ROLES, THINKING_KEYS, Message, history_messages, messages_of
from trigger_tools.data.rows import Turn
from trigger_tools.data.schemas import (
    CONTEXT_COLUMNS,
    SYSTEM_COLUMNS,
    TRUTHS,
    VERDICT_COLUMNS,
    Schemas,
    is_lost,
    take_tools,
)
from trigger_tools.data.text import MAX_ROW_CHARACTERS, TOO_LONG
from trigger_tools.errors import InputError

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
