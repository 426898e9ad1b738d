"""Turns, as OpenAI, ShareGPT and transformers write them, in the one form that chat templates read."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fnqlora.data import unread, verdicts
from fnqlora.data.rows import (
    IMAGE_MARK,
    REASONING,
    BadRow,
    DataRow,
    Fields,
    as_list,
    as_switch,
    as_text,
    fold,
    is_empty,
    is_list,
    parse_cell,
)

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
_TEXT = ("text", "input_text", "output_text")  # types of a part
_IMAGE = ("image", "image_url", "input_image")
_NOT_TEXT = (*_IMAGE, "audio", "input_audio", "video", "video_url")


@dataclasses.dataclass(frozen=True)
class ImagePart:
    """An image of a turn, as it is written."""

    value: Any  # None if it is in a column
    field: str = dataclasses.field(compare=False)
    index: int | None = None  # among the column's


class Turn(NamedTuple):
    message: DataRow  # role and content, and where present images, tool_calls, reasoning_content, name, tool_call_id
    target: bool
    flag: bool | None = None  # whether the data itself says to learn it
    prefill: str = ""  # the start of its content that the prompt gave, which is no target


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[DataRow] | None = None
    keywords: dict[str, Any] | None = None  # for the chat template


def turn(role: str, content: str, **extra: Any) -> Turn:
    return Turn({"role": role, "content": content, **extra}, role == "assistant")


def as_context(turns: list[Turn]) -> list[Turn]:
    return [each._replace(target=False) for each in turns]


def read_turns(row: Fields, name: str) -> list[Turn]:
    value = row.require(name)
    items = [value] if isinstance(value, Mapping) else as_list(value, name)
    if len(items) > MAX_TURNS:
        raise BadRow(f"field {name!r} is over the limit of {MAX_TURNS:,} turns. Split the conversation.")
    return [_turn(Fields(item, f"{name}[{index}]", row)) for index, item in enumerate(items)]


def read_history(row: Fields) -> list[Turn]:
    """Earlier exchanges, as LLaMA-Factory writes them: [[question, answer], ...]. Prose is some other history."""
    value = row.values.get("history")
    if is_empty(value) or not (is_list(value) or re.match(r"\s*\[\s*[\[{\]]", str(value))):
        return []
    items = list(row.items("history"))
    if all(isinstance(item, Mapping) for item, _ in items):
        return read_turns(row, "history")
    turns = []
    for item, path in items:
        if not is_list(item) or len(item) != 2 or 2 * len(items) > MAX_TURNS:
            raise BadRow(f"field {path!r} must be a question and its answer, among at most {MAX_TURNS:,} turns.")
        turns += [turn("user", as_text(item[0], path)), turn("assistant", as_text(item[1], path))]
    return turns


def read_tools(row: Fields) -> list[DataRow] | None:
    tools = row.items(row.first("tools", "functions"))
    return [{"type": "function", "function": _tool(tool, path, row)} for tool, path in tools] or None


def _turn(item: Fields) -> Turn:
    role_key = item.first("role", "from")
    text_key = item.first("value", "content") if role_key == "from" else item.first("content", "value")
    written = item.text(role_key)
    if (role := ROLES.get(fold(written))) is None:
        cure = "Use system, user, assistant or tool."
        raise BadRow(f"field {item.name(role_key)!r} has the unknown role {written!r}. {cure}")

    calls = list(item.items("tool_calls"))
    if not is_empty(call := item.get("function_call")):
        calls.append((call, item.name("function_call")))
    content, path = item.get(text_key) if calls or role == "assistant" else item.require(text_key), item.name(text_key)
    if fold(written) == "function_call":  # ShareGPT writes the call as the turn's text.
        parsed = parse_cell(content, path) if isinstance(content, str) else content
        calls, content = calls + [(call, path) for call in (parsed if is_list(parsed) else [parsed])], None
    if calls and role != "assistant":
        raise BadRow(f"field {item.name('tool_calls')!r} is in a {role} turn. Only the assistant calls tools.")

    message: DataRow = {"role": role, **_content(content, path, role, item)}
    if calls:
        message["tool_calls"] = [_call(Fields(call, path, item)) for call, path in calls]
    if reasoning := item.text(item.first(*REASONING), default=""):
        message["reasoning_content"] = message["thinking"] = reasoning
    message |= {key: text for key in ("name", "tool_call_id") if (text := item.text(key, default=""))}
    flag = False if role == "assistant" and _is_marked_bad(item) else _flag(item)
    if content is None and not calls and any(fields is item for fields, _, _ in item.unread()):
        item.require(text_key)  # The text may be under another name.
    return Turn(message, role == "assistant" and flag is not False, flag)


def _is_marked_bad(item: Fields) -> bool:
    marks = [name for name, value in item.values.items() if item.is_unread(name) and verdicts.is_bad(name, value)]
    return bool([item.get(name) for name in marks])


def _flag(item: Fields) -> bool | None:
    """Whether the turn is to be learned, in any of the spellings that trainers use."""
    said = set()
    for name in [name for name in item.values if name in item and name not in ("role", "content")]:
        inverse = bool(unread.SKIP.fullmatch(name))
        if inverse or unread.LEARN.fullmatch(name) or unread.WEIGHT.fullmatch(name):
            if (switch := as_switch(item.get(name))) is None:
                raise BadRow(f"field {item.name(name)!r} must be 0 or 1, not {item.get(name)!r:.40}.")
            said.add(switch != inverse)
    return all(said) if said else None


def _content(value: Any, path: str, role: str, parent: Fields) -> DataRow:
    """Its text, and any images. Marks that the text has already stand for those."""
    pieces = _pieces(value, path, role, parent)
    pieces[:0] = [ImagePart(*each) for each in parent.items("images")]  # as Ollama has them
    images = [piece for piece in pieces if isinstance(piece, ImagePart)]
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    if not images:
        return {"content": text}
    if role == "assistant":
        raise BadRow(
            f"field {images[0].field!r} is an image in the assistant's turn. A model cannot learn to give one."
        )
    if (marks := text.count(IMAGE_MARK)) not in (0, len(images)):
        raise BadRow(f"field {path!r} has {marks:,} of {IMAGE_MARK}, and its images number {len(images):,}. Mend that.")
    marked = "".join(piece if isinstance(piece, str) else IMAGE_MARK for piece in pieces)
    return {"content": text if marks else marked, "images": images}


def _pieces(value: Any, path: str, role: str, parent: Fields) -> list[str | ImagePart]:
    if role == "tool" and (is_list(value) or isinstance(value, Mapping)) and not _are_parts(value):
        return [json.dumps(value, ensure_ascii=False, default=lambda x: x.tolist() if is_list(x) else as_text(x, path))]
    if not is_list(value):
        return [as_text(value, path, default="" if role == "assistant" else None)]
    if len(value) > 1 and all(isinstance(part, str) for part in value):
        raise BadRow(f"field {path!r} is a list of texts, which would run together. Write it as one string.")
    parts = ((part, f"{path}[{index}]") for index, part in enumerate(value))
    return [part if isinstance(part, str) else _part(Fields(part, place, parent)) for part, place in parts]


def _are_parts(result: Any) -> bool:
    """Whether a tool's result is the parts of a message, and not its own data."""

    def is_part(item: Any) -> bool:
        keys = {key for key, value in item.items() if value is not None} if isinstance(item, Mapping) else set()
        return keys in ({"type", "text"}, {"type", "value"}) and item["type"] in _TEXT

    media = any(isinstance(item, Mapping) and item.get("type") in _NOT_TEXT for item in result)
    return is_list(result) and len(result) > 0 and (media or all(map(is_part, result)))


def _part(part: Fields) -> str | ImagePart:
    kind = part.text("type", default="") or ("image" if "image" in part else "text")
    if fold(kind) in _IMAGE:
        return _image(part)
    if fold(kind) not in _TEXT:
        raise BadRow(f"{part.title} is a part of type {kind!r}. Only text and images can be read.")
    return part.text(part.first("text", "value"))


def _image(part: Fields) -> ImagePart:
    """As transformers, OpenAI, Anthropic and Hugging Face's datasets write one."""
    value = part.get(
        key := part.first("image", "image_url", "url", "bytes", "path", "base64", "source", "data", "value")
    )
    for name in "path", "media_type":  # Beside its bytes, these only describe it.
        part.get(name)
    if part.values.get("detail") in ("auto", "high"):
        part.get("detail")
    if isinstance(value, Mapping):
        inner = Fields(value, part.name(key), part)
        inner.get("type")
        return _image(inner)
    index = part.get("index")
    return ImagePart(None if is_empty(value) else value, part.name(key), index if isinstance(index, int) else None)


def _function(outer: Fields) -> Fields:
    """OpenAI wraps a function in an object of its type."""
    if outer.values.get("type") in ("function", "tool_call", "tool_use"):
        outer.get("type")
    return Fields(outer.get("function"), outer.name("function"), outer) if "function" in outer else outer


def _tool(value: Any, path: str, row: Fields) -> DataRow:
    """All of it goes to the template, under its own names."""
    function = _function(outer := Fields(value, path, row))
    written = value if function is outer else outer.get("function")
    usual = ("type", "name", "description", "parameters")
    whole = {fold(name) if fold(name) in usual else name: function.get(fold(name)) for name in written}
    return whole | {"name": function.text("name")}


def _call(outer: Fields) -> DataRow:
    function = _function(outer)
    name, key = function.text("name"), function.first("arguments", "parameters", "args", "input")
    arguments = {} if is_empty(written := function.get(key)) else written
    if isinstance(arguments, str):  # OpenAI's form; templates would quote it a second time.
        arguments = parse_cell(arguments, function.name(key))
    identifier = outer.get("id")
    stray = [field for fields, field, _ in function.unread() if fields is function and field != "index"]
    if key not in function and stray:
        raise BadRow(f"field {function.name(stray[0])!r} is no part of a call. Put the arguments under 'arguments'.")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if identifier is None else {"id": identifier, **call}
