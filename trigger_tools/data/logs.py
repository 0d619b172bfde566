"""Reads a server's log of one request and its response as a conversation."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from trigger_tools.data.columns import REQUEST_KEYS, RESPONSE_KEYS, column_name
from trigger_tools.data.json_records import Numeral

Fields = dict[str, Any]

LOG_COLUMNS = ("request", "request_body")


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
        answer = _answer(response)
    asked = next(request[key] for key in ("messages", "input", "prompt") if key in request)
    turns = decoded(asked, "[") if "messages" in request else asked
    turns = _turns(turns) if isinstance(turns, list) else [{"role": "user", "content": turns}]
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


def _answer(response: Fields) -> list[Any]:
    if _has_choices(response):
        choices = [one for one in response["choices"] if str(one.get("index") or 0) == "0"] or response["choices"]
        if "delta" in choices[0]:
            return [_joined_stream([one.get("delta") or {} for one in choices])]
        turn = choices[0].get("message") or {"content": "".join(one.get("text") or "" for one in choices)}
        return [{**turn, "role": "assistant", "content": turn.get("content") or turn.get("refusal")}]
    if isinstance(response.get("output"), list):
        return _turns(response["output"])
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


def _turns(items: list[Any]) -> list[Any]:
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
            turns[-1]["content"] += _parts(item)
            is_open = True
        else:
            turns.append(item)
            is_open = False
    return turns


def _parts(item: Mapping[str, Any]) -> list[Any]:
    if item["type"] == "function_call":
        return [{**item, "type": "tool_use", "id": item.get("call_id")}]
    if item["type"] == "reasoning":
        return [{**part, "type": "thinking"} for part in item.get("content") or item.get("summary") or ()]
    content = item.get("content")
    return content if isinstance(content, list) else [content]
