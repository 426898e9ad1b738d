"""Turns, as OpenAI, ShareGPT and transformers write them, in the one form that chat templates read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fnqlora.data.rows import BadRow, Row, as_list, as_object, as_text, fold, is_null, parse_cell, require

MAX_TURNS = 1000
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}


class Turn(NamedTuple):
    message: Row  # role and content, and where present tool_calls, reasoning_content, name, tool_call_id
    target: bool


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[Row] | None = None


def turn(role: str, content: str, **extra: Any) -> Turn:
    return Turn({"role": role, "content": content, **extra}, role == "assistant")


def as_context(turns: list[Turn]) -> list[Turn]:
    return [Turn(message, False) for message, _ in turns]


def read_turns(value: object, field: str) -> list[Turn]:
    items = [value] if isinstance(value, Mapping) else as_list(value, field)
    if len(items) > MAX_TURNS:
        raise BadRow(f"field {field!r} is over the limit of {MAX_TURNS:,} turns. Split the conversation.")
    return [_turn(item, f"{field}[{index}]") for index, item in enumerate(items)]


def read_tools(row: Row) -> list[Row] | None:
    name = "tools" if "tools" in row else "functions"
    if is_null(row.get(name)) or row[name] == "":
        return None
    tools = enumerate(as_list(row[name], name))
    return [{"type": "function", "function": _function(tool, f"{name}[{i}]")} for i, tool in tools] or None


def _turn(value: object, field: str) -> Turn:
    item = as_object(value, f"field {field!r}")
    role_key = "from" if "from" in item and "role" not in item else "role"
    text_key = "value" if "content" not in item and ("value" in item or role_key == "from") else "content"
    written = as_text(require(item, role_key, field), f"{field}.{role_key}")
    if (role := ROLES.get(fold(written))) is None:
        cure = "Use system, user, assistant or tool."
        raise BadRow(f"field '{field}.{role_key}' has the unknown role {written!r}. {cure}")

    calls = as_list(item.get("tool_calls") or [], f"{field}.tool_calls")
    if item.get("function_call"):
        calls.append(item["function_call"])
    content = item.get(text_key) if calls else require(item, text_key, field)
    if fold(written) == "function_call":  # ShareGPT writes the call as the turn's text.
        parsed = parse_cell(content, f"{field}.{text_key}") if isinstance(content, str) else content
        calls, content = parsed if isinstance(parsed, list) else [parsed], None
    if calls and role != "assistant":
        raise BadRow(f"field '{field}.tool_calls' is in a {role} turn. Only the assistant calls tools.")

    message: Row = {"role": role, "content": _content(content, f"{field}.{text_key}", role)}
    if calls:
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if reasoning := item.get("reasoning_content") or item.get("thinking") or item.get("reasoning"):
        message["reasoning_content"] = message["thinking"] = as_text(reasoning, f"{field}.reasoning_content")
    message |= {key: as_text(item[key], f"{field}.{key}") for key in ("name", "tool_call_id") if item.get(key)}
    if item.get("weight") not in (None, 0, 1):
        raise BadRow(f"field '{field}.weight' must be 0 or 1, not {item['weight']!r}.")
    return Turn(message, role == "assistant" and item.get("weight") != 0)


def _content(value: object, field: str, role: str) -> str:
    if not isinstance(value, list):
        return as_text(value, field, default="" if role == "assistant" else None)
    return "".join(_part(part, f"{field}[{index}]") for index, part in enumerate(value))


def _part(value: object, field: str) -> str:
    if isinstance(value, str):
        return value
    part = as_object(value, f"field {field!r}")
    if fold(part.get("type") or "text") not in ("text", "input_text", "output_text"):
        raise BadRow(f"field {field!r} is a part of type {part['type']!r}. Only text can be trained on.")
    return as_text(require(part, "text", field), f"{field}.text")


def _function(value: object, field: str) -> Row:
    outer = as_object(value, f"field {field!r}")
    function = as_object(outer.get("function") or outer, f"field '{field}.function'")
    return function | {"name": as_text(require(function, "name", field), f"{field}.name")}


def _call(value: object, field: str) -> Row:
    function = _function(value, field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's form; templates would quote it a second time.
        arguments = parse_cell(arguments, f"{field}.arguments")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    identifier = as_object(value, field).get("id")
    return call if identifier is None else {"id": identifier, **call}
