"""What any shape's row may have beside its turns: a passage, an input, reasoning, a prefill, a template's keywords."""

import re
from collections.abc import Mapping
from typing import Any

from fnqlora.data import shapes, unread, written_out
from fnqlora.data.messages import Chat, Turn, as_context, read_turns
from fnqlora.data.rows import BadRow, Fields, fold, is_empty, is_list, kind, parse_cell
from fnqlora.data.shapes import Content, Pair, Prompt, RowShape


def add(record: Content, row: Fields, shape: RowShape) -> Content:
    if not isinstance(record, Chat | Pair | Prompt):
        return record
    if isinstance(record, Prompt) and shape.needs == ("prompt",) and shape.name != "table":
        record = _with_prefill(record, row)
    chats = shapes.chats_of(record)
    if shape.name == "table":
        chats = [_with_setting(chat, row) for chat in chats]
    else:
        before = _passage(row, "context", chats[0])
        after = _passage(row, "input", chats[0])
        chats = [_with_passages(chat, before, after) for chat in chats]
    keywords = keywords_of(row)
    chats = [Chat(_continuing(chat.turns), chat.tools, keywords) for chat in chats]
    if isinstance(record, Chat):
        return _with_reasoning(chats[0], row)
    return Pair(*chats) if isinstance(record, Pair) else record._replace(chat=chats[0])


def _with_prefill(prompt: Prompt, row: Fields) -> Prompt:
    """A `prompt` that ends in the assistant's turn is to be continued. Its reference is in another column."""
    turns = read_turns(row, "prompt") if prompt.as_messages else []
    if not turns or turns[-1].message["role"] != "assistant":
        return prompt
    if "tool_calls" in turns[-1].message:
        raise BadRow("field 'prompt' ends in a call of a tool, which cannot be continued. Add the tool's result.")
    turns = turns if turns[-1].message["content"] else turns[:-1]
    return Prompt(shapes.in_setting(row, as_context(turns)), True, shapes.reference_of(row))


def _continuing(turns: list[Turn]) -> list[Turn]:
    """A reply that follows the start of one in the prompt goes on from it."""
    merged = turns[:1]
    for each in turns[1:]:
        start = merged[-1]
        is_prefill = start.message["role"] == "assistant" and not start.target and start.flag is None
        if is_prefill and each.target and "tool_calls" not in start.message:
            message = start.message | each.message | {"content": start.message["content"] + each.message["content"]}
            merged[-1] = each._replace(message=message, prefill=start.message["content"])
        else:
            merged.append(each)
    return merged


def _with_setting(chat: Chat, row: Fields) -> Chat:
    """Those of the columns for a system turn, tools and a history that no template has taken."""
    unused = (name for name in shapes.SETTING if row.is_unread(name))
    left = {name: row.values[name] for name in unused if _is_a_setting(name, row.values[name])}
    if not left:
        return chat
    setting = Fields(left, parent=row)
    for name in left:
        row.get(name)
    return shapes.in_setting(setting, chat.turns)


def _is_a_setting(name: str, value: Any) -> bool:
    """In a table of any kind, such a column may as well name a computer system or a hammer."""
    if name.startswith("system"):
        return isinstance(value, str) and not re.fullmatch(r"[\w-]*", value.strip(), re.ASCII)
    return is_list(value) or str(value).lstrip().startswith("[")


def _passage(row: Fields, name: str, chat: Chat) -> str:
    """The text of a column that belongs in the user's turn, unless it is there already."""
    if not row.is_unread(name):
        return ""
    value = row.values[name]
    pieces = list(value) if is_list(value) else [value]
    asked = [fold(each.message["content"]) for each in chat.turns if each.message["role"] == "user"]
    has_a_place = len(asked) == 1 and not written_out.has_markup(asked[0])
    if not has_a_place or any(isinstance(piece, Mapping) or is_list(piece) for piece in pieces):
        return ""  # which leaves it to be refused
    text = "\n\n".join(map(str, row.get(name))) if is_list(value) else row.text(name, default="")
    given = [fold(each.message["content"]) for each in chat.turns if each.message["role"] != "assistant"]
    repeated = fold(text) in asked or (unread.is_prose(text) and any(fold(text) in turn for turn in given))
    return "" if repeated or not text.strip() else text


def _with_passages(chat: Chat, before: str, after: str) -> Chat:
    if not (before or after):
        return chat

    def extended(each: Turn) -> Turn:
        text = "\n\n".join(filter(None, (before, each.message["content"], after)))
        return each._replace(message=each.message | {"content": text})

    return chat._replace(turns=[extended(each) if each.message["role"] == "user" else each for each in chat.turns])


def _with_reasoning(chat: Chat, row: Fields) -> Chat:
    """A column of it belongs to the last reply."""
    last = chat.turns[-1] if chat.turns and row.is_unread("reasoning_content") else None
    if last is None or not last.target or last.prefill or "reasoning_content" in last.message:
        return chat
    reasoning = row.text("reasoning_content")
    if not reasoning.strip() or f"<think>{''.join(reasoning.split())}" in "".join(last.message["content"].split()):
        return chat
    message = last.message | {"reasoning_content": reasoning, "thinking": reasoning}
    return chat._replace(turns=[*chat.turns[:-1], last._replace(message=message)])


def keywords_of(row: Fields) -> dict[str, Any] | None:
    name = "chat_template_kwargs"
    if is_empty(value := row.get(name)):
        return None
    value = parse_cell(value, name) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise BadRow(f"field {name!r} is {kind(value)}, where an object of keywords belongs.")
    return {str(key): item for key, item in value.items() if item is not None} or None
