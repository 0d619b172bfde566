"""Reads the turns of a conversation, as OpenAI, Anthropic, ShareGPT, Alpaca and hh-rlhf write them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trigger_tools.data.columns import as_text, column_name, first_filled, is_blank
from trigger_tools.data.json_records import with_numbers
from trigger_tools.data.rows import ToolText, Turn
from trigger_tools.errors import InputError

CALLING_ROLES = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)


@dataclass
class Message:
    """`names` are the id and the name of the call that a tool's turn answers.

    Each of the `images` has its place in the text, and what the part holds of it: nothing, if a column has it.
    """

    role: str
    text: str
    thinking: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    images: list[tuple[int, Any]] = field(default_factory=list)

    @property
    def has_broken_call(self) -> bool:
        return not all(isinstance(call["function"]["arguments"], Mapping) for call in self.calls)

    def turn(self) -> Turn:
        if not (self.calls or self.names):
            return self.role, self.text
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in self.calls]
        written = "\n".join(filter(None, [self.text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
        text = ToolText(as_text(written, "a tool call"))
        text.fields = {"content": self.text, **({"tool_calls": self.calls} if self.calls else self.names)}
        return self.role, text


def messages_of(value: Any, role: str) -> list[Message]:
    """A list of turns, one turn, or else text that is one turn in this role."""
    if is_blank(value):
        return []
    if isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(column_name, value)):
        return _messages(value)
    if isinstance(value, list):
        return [message for turn in value for message in _messages(turn)]
    return [Message(role, as_text(value, f"the {role}'s turn"))]


def history_messages(history: list[Any]) -> list[Message]:
    """Alpaca's `history` holds pairs of a prompt and its answer."""
    if all(isinstance(turn, Mapping) for turn in history):
        return messages_of(history, "user")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InputError("history must be a list of [prompt, answer] pairs, or of turns")
    roles = ("user", "assistant")
    return [Message(role, as_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]


def transcript_messages(transcript: str) -> list[Message]:
    """In hh-rlhf, a speaker who seems to speak twice in a row has only written their own label."""
    _, *parts = re.split(r"\n\n(Human|Assistant):", "\n\n" + as_text(transcript, "the transcript").lstrip())
    messages: list[Message] = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        if messages and messages[-1].role == ROLES[speaker.lower()]:
            messages[-1].text += f"\n\n{speaker}:{text}"
        else:
            messages.append(Message(ROLES[speaker.lower()], text.removeprefix(" ")))
    return messages


def parsed_json(value: Any, name: str) -> Any:
    """Tools and their calls are often stored as JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else with_numbers(value)
    except ValueError:
        raise InputError(f"{name} must be JSON, not {value[:50]!r}") from None


def _messages(turn: Any) -> list[Message]:
    """Anthropic puts tools' results inside a user's turn, so one turn can give several messages."""
    if not isinstance(turn, Mapping):
        raise InputError("a column must hold text, or a list of turns with a role and content")
    fields = {column_name(name): value for name, value in turn.items()}
    role, content = first_filled(fields, ("role", "from")), first_filled(fields, ("content", "value"))
    if column_name(role) not in ROLES:
        raise InputError(f"a turn has the role {role!r}; only system, user, assistant and tool turns are supported")
    message = Message(ROLES[column_name(role)], "", as_text(first_filled(fields, THINKING_KEYS), "thinking"))
    calls = first_filled(fields, ("tool_calls", "function_call")) or []
    if column_name(role) in CALLING_ROLES:
        calls, content = content, None
    calls = _parsed_call(calls)
    message.calls = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if message.role == "tool":
        message.names = {key: as_text(fields[key], key) for key in ("tool_call_id", "name") if fields.get(key)}
        parts = content if isinstance(content, list) else [content]
        if any(isinstance(part, Mapping) and not _is_text_part(part) for part in parts):
            content = json.dumps(with_numbers(content), ensure_ascii=False)
    results = []
    for part in content if isinstance(content, list) else [content]:
        results += _add_part(message, part if isinstance(part, Mapping) else {"text": part})
    return results if results and not message.text.strip() else [*results, message]


def _is_text_part(part: Mapping[str, Any]) -> bool:
    return {"type", "text"} <= part.keys() or (part.get("type") == "text" and "value" in part)


def _add_part(message: Message, part: Mapping[str, Any]) -> list[Message]:
    kind = part.get("type") or "text"
    if kind in THINKING_KEYS:
        message.thinking = _joined(message.thinking, first_filled(part, (*THINKING_KEYS, "text", "value")))
    elif kind == "tool_use":
        message.calls.append(_call(with_numbers(part)))
    elif kind == "tool_call":  # LlamaFactory keeps each part under `value`.
        message.calls.append(_call(_parsed_call(part.get("value", part))))
    elif kind == "tool_result":
        return _messages({"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")})
    elif kind in ("image", "image_url", "input_image") and message.role == "user":
        message.images.append((len(message.text), first_filled(part, ("image", "path", "url", "image_url", "value"))))
    elif part.get("text") is not None or (kind == "text" and not {"text", "value"}.isdisjoint(part)):
        follows_image = message.images and message.images[-1][0] == len(message.text)
        text = as_text(part.get("text", part.get("value")), "content")
        message.text = message.text + text if follows_image else _joined(message.text, text)
    else:
        raise InputError(f"a turn has a part of type {kind!r}; only text, thinking, tools and a user's images are read")
    return []


def _joined(text: str, part: Any) -> str:
    """Parts that bring no white space of their own are kept apart by a line break."""
    more = as_text(part, "content")
    return f"{text}\n{more}" if text[-1:].strip() and more[:1].strip() else text + more


def _parsed_call(value: Any) -> Any:
    """What is no JSON stays text."""
    try:
        return parsed_json(value, "a tool call")
    except (InputError, RecursionError):
        return value


def _call(call: Any) -> dict[str, Any]:
    """In the form that Transformers' templates take."""
    if isinstance(call, str):
        return {"type": "function", "function": {"name": "", "arguments": call}}
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or is_blank(function.get("name")):
        raise InputError("a tool call needs a name")
    # Some gateways encode them twice.
    arguments = _parsed_call(_parsed_call(first_filled(function, ("arguments", "input", "parameters")))) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
