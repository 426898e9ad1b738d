"""A row as it comes from a file: its limits, and typed access to its fields."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

MAX_SIZE = 4_000_000  # characters and values in one row: about a million tokens
MAX_DEPTH = 64
TOO_LARGE = f"the row is over the limit of {MAX_SIZE:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels. Flatten it."
SURROGATE = re.compile("[\ud800-\udfff]")
_LARGEST = float(np.finfo(np.float32).max)

Row = dict[str, Any]


class BadRow(Exception):
    """A fault in one row. The loader adds the file and the line, or skips and counts the row."""


def fold(name: object) -> str:
    """A column or role name, without regard to case or the spaces around it."""
    return str(name).strip().casefold()


def kind(value: object) -> str:
    """What a value is, in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        return "an object"
    names = {list: "a list", str: "text", int: "a number", float: "a number", bool: "true or false"}
    return names.get(type(value), type(value).__name__)


def as_object(value: object, field: str) -> Row:
    """An object with its names folded."""
    if not isinstance(value, Mapping):
        raise BadRow(f"{field} is {kind(value)}, where an object with named fields belongs.")
    row = {fold(name): item for name, item in value.items()}
    if len(row) < len(value):
        raise BadRow(f"{field} has the same name twice among {', '.join(map(repr, value))}. Rename one.")
    return row


def as_row(value: object) -> Row:
    """A top-level object, checked against the limits."""
    row = as_object(value, "the row")
    size = 0
    for name, cell in row.items():
        stack = [(cell, 1)]
        while stack:
            item, depth = stack.pop()
            if isinstance(item, str):
                size += len(item)
                if not item.isascii() and SURROGATE.search(item):
                    raise BadRow(f"field {name!r} holds a broken character. Save the file as UTF-8.")
            elif isinstance(item, dict | list | tuple):
                size += len(item)
                if depth >= MAX_DEPTH:
                    raise BadRow(f"field {name!r}: {TOO_DEEP}")
                children = [*item, *item.values()] if isinstance(item, dict) else item
                stack += [(child, depth + 1) for child in children if type(child) is not int]
            if size > MAX_SIZE:
                raise BadRow(f"field {name!r}: {TOO_LARGE}")
    return row


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, field: str, default: str | None = None) -> str:
    """Text, or a number, truth value or date written as text."""
    if isinstance(value, str):
        return value
    if is_null(value) and default is not None:
        return default
    if is_null(value):
        raise BadRow(f"field {field!r} is null, where text belongs.")
    if isinstance(value, Mapping | list | tuple | bytes | np.ndarray):
        raise BadRow(f"field {field!r} is {kind(value)}, where text belongs. Write it as a string.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_number(value: Any, field: str) -> float:
    """A number that float32 can hold, which a table's cell holds as text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) <= _LARGEST:
            return number
    raise BadRow(f"field {field!r} is {value!r:.40}, where a finite number belongs.")


def as_list(value: Any, field: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    if isinstance(value, str):
        value = parse_cell(value, field)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise BadRow(f"field {field!r} is {kind(value)}, where a list belongs.")
    return list(value)


def parse_cell(text: str, field: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRow(f"field {field!r}: {TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"field {field!r} is text that is not valid JSON ({error}).") from None
    return as_row({field: value})[fold(field)]


def require(row: Row, name: str, within: str = "the row") -> Any:
    if name not in row:
        raise BadRow(f"field {name!r} is missing: {within} has {', '.join(map(repr, row)) or 'no fields'}.")
    return row[name]
