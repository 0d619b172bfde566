"""Reads a conversation as OpenAI, Anthropic, ShareGPT, Alpaca and hh-rlhf write it, or from a server's log."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trigger_tools.data.readers.text import (
    REQUEST_KEYS,
    RESPONSE_KEYS,
    Numeral,
    as_text,
    column_name,
    first_filled,
    is_blank,
    with_numbers,
)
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

Fields = dict[str, Any]

LOG_COLUMNS = ("request", "request_body")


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


def unlogged(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record with `messages`, `system` and `tools`. One that is no log comes back as it is."""
    columns = _fields(record)
    request = columns if "messages" in columns else _inside(columns, REQUEST_KEYS, _is_request)
    if request is None and not _has_prompt_text(columns):
        request = _inside(columns, (*LOG_COLUMNS, "body"), _is_completion_request)
    if request is None:
        return record
    holder = {key: value for key, value in columns.items() if request is columns or key != "body"}
    response = columns if _has_choices(columns) else _inside(holder, RESPONSE_KEYS, _is_response)
    if request is columns and response is None:
        return record
    if request is not columns and _has_prompt_text(columns):  # It quotes a request, as its input.
        return record
    if response is None:
        said = (holder[key] for key in RESPONSE_KEYS if isinstance(holder.get(key), str))
        answer = [{"role": "assistant", "content": text} for text in said if not _has_failed(text)][:1]
    else:
        answer = _logged_answer(response)
    asked = next(request[key] for key in ("messages", "input", "prompt") if key in request)
    turns = decoded(asked, "[") if "messages" in request else asked
    turns = _logged_turns(turns) if isinstance(turns, list) else [{"role": "user", "content": turns}]
    system = request.get("system") or request.get("instructions")
    turns = [{"role": "system", "content": system}] * bool(system) + turns
    return {"messages": turns + answer, "tools": request.get("tools") or request.get("functions")}


def decoded(value: Any, openings: str = "[{") -> Any:
    """The list or object that a string holds as JSON, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(tuple(openings)):
        try:
            return json.loads(value, parse_int=Numeral, parse_float=Numeral)
        except (ValueError, RecursionError):
            pass
    return value


def _fields(value: Any) -> Fields:
    value = decoded(value)
    if isinstance(value, list) and value and all(isinstance(one, Mapping) and "choices" in one for one in value):
        return {"choices": [choice for chunk in value for choice in chunk["choices"]]}  # A stream's chunks.
    return {column_name(name): part for name, part in value.items()} if isinstance(value, Mapping) else {}


def _inside(columns: Fields, keys: tuple[str, ...], is_wanted: Callable[[Fields], bool]) -> Fields | None:
    for fields in (_fields(columns[key]) for key in keys if key in columns):
        if found := fields if is_wanted(fields) else _inside(fields, keys, is_wanted):
            return found
    return None


def _has_prompt_text(columns: Fields) -> bool:
    return any(isinstance(columns.get(key), str) and columns[key].strip() for key in ("instruction", "prompt"))


def _is_request(fields: Fields) -> bool:
    return isinstance(decoded(fields.get("messages")), list)


def _is_completion_request(fields: Fields) -> bool:
    return any(isinstance(fields.get(key), str | list) for key in ("prompt", "input"))


def _has_choices(fields: Fields) -> bool:
    choices = fields.get("choices")
    return isinstance(choices, list) and any(
        isinstance(one, Mapping) and not {"message", "delta", "text"}.isdisjoint(one) for one in choices
    )


def _is_response(fields: Fields) -> bool:
    """OpenAI's chat and Responses APIs, Anthropic's, and Ollama's."""
    is_turn = "assistant" in (fields.get("role"), _fields(fields.get("message")).get("role"))
    is_ollamas = isinstance(fields.get("response"), str) and "done" in fields
    return _has_choices(fields) or is_turn or is_ollamas or isinstance(fields.get("output"), list)


def _has_failed(text: str) -> bool:
    return bool(_fields(text).get("error"))


def _logged_answer(response: Fields) -> list[Any]:
    if _has_choices(response):
        choices = [one for one in response["choices"] if str(one.get("index") or 0) == "0"] or response["choices"]
        if "delta" in choices[0]:
            return [_joined_stream([one.get("delta") or {} for one in choices])]
        turn = choices[0].get("message") or {"content": "".join(one.get("text") or "" for one in choices)}
        return [{**turn, "role": "assistant", "content": turn.get("content") or turn.get("refusal")}]
    if isinstance(response.get("output"), list):
        return _logged_turns(response["output"])
    if "role" in response or "message" in response:
        return [response if "role" in response else _fields(response["message"])]
    return [{"role": "assistant", "content": response["response"]}]


def _joined_stream(deltas: list[Mapping[str, Any]]) -> Fields:
    calls: dict[str, Fields] = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        call = calls.setdefault(str(piece.get("index")), {"id": piece.get("id"), "name": "", "arguments": ""})
        for key in ("name", "arguments"):
            call[key] += (piece.get("function") or {}).get(key) or ""
    texts = {key: "".join(delta.get(key) or "" for delta in deltas) for key in ("content", "reasoning_content")}
    return {"role": "assistant", **texts, "tool_calls": list(calls.values())}


def _logged_turns(items: list[Any]) -> list[Any]:
    """The Responses API lists calls, results and thoughts beside the turns. What one answer holds is joined."""
    turns: list[Any] = []
    is_open = False
    for item in items:
        kind = item.get("type") if isinstance(item, Mapping) else None
        if kind == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            is_open = False
        elif kind in ("function_call", "reasoning") or (kind == "message" and item.get("role") == "assistant"):
            turns += [] if is_open else [{"role": "assistant", "content": []}]
            turns[-1]["content"] += _logged_parts(item)
            is_open = True
        else:
            turns.append(item)
            is_open = False
    return turns


def _logged_parts(item: Mapping[str, Any]) -> list[Any]:
    if item["type"] == "function_call":
        return [{**item, "type": "tool_use", "id": item.get("call_id")}]
    if item["type"] == "reasoning":
        return [{**part, "type": "thinking"} for part in item.get("content") or item.get("summary") or ()]
    content = item.get("content")
    return content if isinstance(content, list) else [content]
