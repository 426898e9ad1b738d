"""A row as it comes from a file: its limits, and typed access to its fields."""

import contextlib
import json
import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_SIZE = 4_000_000  # characters and values in one row: about a million tokens
MAX_WITH_IMAGES = 64_000_000  # characters of a row in JSON, with its data URLs
MAX_DEPTH = 64
DATA_URL, IMAGE_MARK = "data:image/", "<image>"
TOO_LARGE = f"the row is over the limit of {MAX_SIZE:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels. Flatten it."
SURROGATE = re.compile("[\ud800-\udfff]")
_LARGEST = float(np.finfo(np.float32).max)
_SWITCHES = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_INDEX = re.compile(r"\[-?\d*\]")
REASONING = ("reasoning_content", "thinking", "reasoning")  # of a turn

DataRow = dict[str, Any]


class BadRow(Exception):
    """A fault in one row. The loader adds the file and the line, or skips and counts the row."""


class BadColumn(BadRow):
    """A fault that a setting mends. Skipping rows would lose good ones."""


class Passage(NamedTuple):
    """A document, or a piece of one that the next passage continues."""

    text: str
    last: bool = True


class ColumnName(str):
    """A table's, folded, which remembers how the header wrote it."""

    written: str

    def __new__(cls, folded: str, written: str = "") -> "ColumnName":
        name = super().__new__(cls, folded)
        name.written = written if written.strip() else folded
        return name


class Unreadable:
    """A cell that is a fault only if it is used."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __str__(self) -> str:
        return ""


class _Written(float):
    """A number that remembers how its file wrote it, as 1.50."""

    text: str

    def __new__(cls, text: str) -> "_Written":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _without_repeats(pairs: list[tuple[str, Any]]) -> DataRow:
    """Of two values under one name, `json` would keep the last."""
    if len(found := dict(pairs)) < len(pairs):
        lost = (name for name, value in pairs if found[name] is not value and found[name] != value)
        found |= {name: Unreadable("given twice, with different values. Keep one") for name in lost}
    return found


JSON = json.JSONDecoder(parse_float=_Written, object_pairs_hook=_without_repeats)


class Fields:
    """An object of a row, which knows what has been read of it, and of the objects inside it."""

    def __init__(
        self, value: object, path: str = "", parent: "Fields | None" = None, hidden: Collection[str] = ()
    ) -> None:
        """The fields at the paths `hidden` count as absent."""
        self.path, self.title = path, f"field {path!r}" if path else "the row"
        if not isinstance(value, Mapping):
            raise BadRow(f"{self.title} is {kind(value)}, where an object with named fields belongs.")
        self.values = {fold(name): item for name, item in value.items()}
        if len(self.values) < len(value):
            raise BadRow(f"{self.title} has the same name twice among {', '.join(map(repr, value))}. Rename one.")
        self.paths_read: set[str] = set()  # by templates, which reach inside a field
        self.ignored: set[str] = parent.ignored if parent else set()  # the names given to `ignore` that were found
        self._hidden: Collection[str] = parent._hidden if parent else hidden
        if self._hidden:
            self._hide()
        self._unread = dict(self.values)
        self._all: list[Fields] = parent._all if parent else []
        self._all.append(self)

    def _hide(self) -> None:
        for name in list(self.values):
            spellings = {without_indices(self.name(name)), *([name] if name in REASONING else [])}
            if found := spellings.intersection(self._hidden):
                self.ignored.update(found)
                del self.values[name]

    def __contains__(self, name: str) -> bool:
        """A null is as good as absent, since Parquet cannot tell the two apart."""
        return not is_null(self.values.get(name))

    def name(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def first(self, *names: str) -> str:
        """Of several spellings, the one that holds something, or else the one that is there."""
        return max(names, key=lambda name: (not is_empty(self.values.get(name)), name in self, name in self.values))

    def get(self, name: str) -> Any:
        self._unread.pop(name, None)
        if isinstance(value := self.values.get(name), Unreadable):
            raise BadRow(f"field {self.name(name)!r} is {value.reason}.")
        return value

    def is_unread(self, name: str) -> bool:
        return not is_empty(self._unread.get(name))

    def replace(self, name: str, value: Any) -> Any:
        """With what its text stands for."""
        self.values[name] = value
        if name in self._unread:
            self._unread[name] = value
        return value

    def require(self, name: str) -> Any:
        if name not in self.values:
            has = ", ".join(map(repr, self.values)) or "no fields"
            raise BadRow(f"field {name!r} is missing: {self.path or 'the row'} has {has}.")
        return self.get(name)

    def text(self, name: str, default: str | None = None) -> str:
        return as_text(self.require(name) if default is None else self.get(name), self.name(name), default)

    def items(self, name: str) -> Iterator[tuple[Any, str]]:
        """Each item of a list that may be absent, with its path."""
        value = self.get(name)
        absent = is_empty(value) or (isinstance(value, str) and value == "null")
        values = [] if absent else as_list(value, self.name(name))
        return ((item, f"{self.name(name)}[{index}]") for index, item in enumerate(values))

    def inner(self) -> list["Fields"]:
        """The objects of the row that have been opened, such as its turns."""
        return [fields for fields in self._all if fields.path]

    def unread(self) -> Iterator[tuple["Fields", str, Any]]:
        """What nothing has read anywhere in the row: the object, the name and the value."""
        return ((fields, name, x) for fields in self._all for name, x in fields._unread.items() if not is_empty(x))


def fold(name: object) -> str:
    """A column or role name, without regard to case or white space."""
    return " ".join(str(name).split()).casefold()


def without_indices(path: str, replacement: str = "") -> str:
    return _INDEX.sub(replacement, path)


def kind(value: object) -> str:
    """What a value is, in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        return "an object"
    names = {list: "a list", str: "text", bool: "true or false"} | dict.fromkeys((int, float, _Written), "a number")
    return names.get(type(value), type(value).__name__)


def as_row(value: object, hidden: Collection[str] = ()) -> Fields:
    """A top-level object, checked against the limits."""
    row = Fields(value, hidden=hidden)
    size = 0
    for name, cell in row.values.items():
        stack = [(cell, 1)]
        while stack:
            item, depth = stack.pop()
            if isinstance(item, str):
                size += 0 if item.startswith(DATA_URL) else len(item)
                if not item.isascii() and SURROGATE.search(item):
                    raise BadRow(f"field {name!r} holds a broken character. Mend it, or pass the true `encoding`.")
            elif isinstance(item, Unreadable) and depth > 1:
                raise BadRow(f"field {name!r} holds a name that is {item.reason}.")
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
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # pandas'


def is_empty(value: object) -> bool:
    return is_null(value) or (isinstance(value, str | list | tuple | dict) and not value)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_text(value: Any, field: str, default: str | None = None) -> str:
    """Text, or a number, truth value or date written as text."""
    if isinstance(value, str):
        return value
    if is_null(value) and default is not None:
        return default
    if is_null(value):
        raise BadRow(f'field {field!r} is null, where text belongs. Write "" if it is meant to be empty.')
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.floating):  # NumPy's or torch's
        value = value.item()
    has_text = isinstance(value, numbers.Number) or type(value).__str__ is not object.__str__
    if isinstance(value, Mapping | bytes) or is_list(value) or not has_text:
        raise BadRow(f"field {field!r} is {kind(value)}, where text belongs. Write it as a string.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_plain(value: Any) -> Any:
    """For `json.dumps`: what it has no type for becomes a number, a list or text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_switch(value: Any) -> bool | None:
    """True or false, as a file of any kind may write them. None for anything else."""
    if isinstance(value, str):
        return _SWITCHES.get(value.strip().casefold())
    return None if is_list(value) or isinstance(value, Mapping) or value not in (0, 1) else bool(value)


def as_number(value: Any, field: str) -> float:
    """A number that float32 can hold, which a table's cell holds as text."""
    if isinstance(value, str) and (switch := as_switch(value)) is not None:
        return float(switch)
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
        value = JSON.decode(text)
    except RecursionError:
        raise BadRow(f"field {field!r}: {TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"field {field!r} is text that is not valid JSON ({error}).") from None
    return as_row({field: value}).get(fold(field))
