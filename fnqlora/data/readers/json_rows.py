"""JSON Lines and JSON documents, told apart by their content."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

from fnqlora.data.readers.common import CHUNK, PlacedRows, ReadOptions
from fnqlora.data.readers.text import lines, open_text
from fnqlora.data.rows import DATA_URL, JSON, MAX_SIZE, MAX_WITH_IMAGES, TOO_DEEP, TOO_LARGE, BadRow, fold
from fnqlora.errors import UserError

_LIST_OF_ROWS = re.compile(r'"([^"]*)"\s*:\s*\[\s*(\[\s*)?\{')
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")
_ROLES = ("role", "from")
_CONTENTS = ("content", "value", "tool_calls")


def read(path: Path, options: ReadOptions) -> PlacedRows:
    with open_text(path, options) as file:
        yield from rows(file, path, options)


def rows(file: IO[str], path: Path, options: ReadOptions) -> PlacedRows:
    for place, value in _values(file, path, options):
        yield place, _as_row(value, options)


def is_message(value: Any, options: ReadOptions) -> bool:
    """An object that has a shape's columns is a row, whatever else it has."""
    if not isinstance(value, Mapping):
        return False
    names = set(map(fold, value))
    return not names.isdisjoint(_ROLES) and not names.isdisjoint(_CONTENTS) and not options.fit(names)


def _is_conversation(value: Any, options: ReadOptions) -> bool:
    return isinstance(value, list) and any(is_message(item, options) for item in value)


def _opens_a_conversation(text: str, start: int, options: ReadOptions) -> bool:
    if not (opening := _LIST_OF_OBJECTS.match(text, start)):
        return False
    try:
        first, _ = JSON.raw_decode(text, opening.end())
    except (ValueError, RecursionError):
        return False
    return is_message(first, options)


def _as_row(value: Any, options: ReadOptions) -> Any:
    if not _is_conversation(value, options):
        return value
    only_sharegpt = options.fit(["conversations"]) and not options.fit(["messages"])
    return {"conversations" if only_sharegpt else "messages": value}


def _values(file: IO[str], path: Path, options: ReadOptions) -> PlacedRows:
    filled = filter(None, map(str.strip, lines(file)))
    first = next(filled, "")
    second = next(filled, "")
    document = first.endswith(("{", "[", ","))
    if first.startswith("[") and not document:
        has_conversation = any(_opens_a_conversation(line, 0, options) for line in (first, second))
        document = not (has_conversation and second.startswith(("[", "{")))
    if first.startswith("{") and (document or not second) and (wrapped := _wrapped(file, path, options)):
        yield from ((f"row {number}", row) for number, row in enumerate(wrapped, 1))
        return
    file.seek(0)
    if document:
        yield from _document(file, path, options)
        return
    for number, line in enumerate(lines(file, MAX_WITH_IMAGES), 1):
        if text := line.strip():
            try:
                row = JSON.decode(text) if len(line) <= _limit(line, 0) else BadRow(_too_large(line, 0))
            except (ValueError, RecursionError) as error:
                row = BadRow(_fault(error))
            yield f"line {number}", row


def _wrapped(file: IO[str], path: Path, options: ReadOptions) -> list[Any]:
    """The rows, if the file is one object around a list of them, as in {"data": [...]}. It is held in memory.

    Its other fields, such as a system prompt, belong to every row. Numbers, such as a count, describe the file.
    """
    file.seek(0)
    start = _LIST_OF_ROWS.search(file.read(CHUNK))
    if not start or (not start[2] and any(fold(start[1]) in needs for needs in options.headers)):
        return []
    file.seek(0)
    try:
        whole = JSON.decode(file.read())
    except (ValueError, RecursionError):  # Several objects, or a fault that reading them as rows will name.
        return []
    lists = [name for name, value in whole.items() if _holds_rows(value, options)]
    columns = {fold(name) for name in whole if name not in lists or isinstance(whole[name][0], Mapping)}
    if options.fit(columns) or not lists:
        return []
    if len(lists) > 1:
        raise UserError(f"{path} holds several lists of rows: {', '.join(map(repr, lists))}. Save each as a file.")
    items = whole.pop(lists[0])
    numbers = [name for name, value in whole.items() if isinstance(value, int | float) and not isinstance(value, bool)]
    left_out = f", and {', '.join(map(repr, numbers))} is left out" if numbers else ""
    options.note(f"the rows are in {lists[0]!r}{left_out}")
    common = {name: value for name, value in whole.items() if name not in numbers}
    if _is_conversation(items, options):
        items = [items]
    return [_with_common(_as_row(item, options), common) for item in items]


def _holds_rows(value: Any, options: ReadOptions) -> bool:
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(item, Mapping) or _is_conversation(item, options) for item in value)


def _with_common(row: dict[str, Any], common: Mapping[str, Any]) -> dict[str, Any]:
    names = set(map(fold, row))
    return row | {name: value for name, value in common.items() if fold(name) not in names}


def _limit(text: str, start: int) -> int:
    """Of the row that starts there."""
    return MAX_WITH_IMAGES if text.find(DATA_URL, start, start + MAX_SIZE) >= 0 else MAX_SIZE


def _too_large(text: str, start: int) -> str:
    with_images = f"the row is over the limit of {MAX_WITH_IMAGES:,} characters. Give its images as files."
    return TOO_LARGE if _limit(text, start) == MAX_SIZE else with_images


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 10, 0) : error.pos + 20]
        return f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')}), near {near!r}. Mend it."
    return TOO_DEEP if isinstance(error, RecursionError) else f"broken JSON ({error})."


def _document(file: IO[str], path: Path, options: ReadOptions) -> PlacedRows:
    """The values of an array, or values that follow one another, decoded from a sliding buffer.

    An array of messages is one value.
    """
    decode, gap = JSON.raw_decode, re.compile(r"[\s,\ufeff]*")
    buffer, start, line, in_array = "", 0, 1, False
    while True:
        if len(buffer) - start <= MAX_SIZE and (more := file.read(2 * MAX_SIZE)):
            buffer, start = buffer[start:] + more, 0
        if start == len(buffer):
            break
        end = cast(re.Match[str], gap.match(buffer, start)).end()
        if end == start and buffer[start] == "[]"[in_array] and not _opens_a_conversation(buffer, start, options):
            in_array, end = not in_array, start + 1
        elif end == start:
            try:
                row, end = decode(buffer, start)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", start)
                ran_out = len(buffer) - at < 16 or "Unterminated" in str(error)
                if ran_out and len(buffer) - start > _limit(buffer, start):
                    raise UserError(f"{path}, line {line}: {_too_large(buffer, start)}") from None
                if ran_out and (more := file.read(2 * MAX_SIZE)):
                    buffer += more
                    continue
                line += buffer.count("\n", start, at)
                raise UserError(f"{path}, line {line}: {_fault(error)}") from None
            yield f"line {line}", row
        line += buffer.count("\n", start, end)
        start = end
    if in_array:
        raise UserError(f"{path}, line {line}: broken JSON (the array is never closed). Is the file whole?")
