"""What holds for any flag, typed or in a file: `~` is the home folder, and no text is out of all bounds."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from fnqlora.data.rows import MAX_SIZE, SURROGATE
from fnqlora.errors import UserError

_PATHS = (
    "config", "model", "original", "out", "init_from", "path", "eval_path", "template", "loss", "reward", "metric",
    "tools", "environment", "teacher",
)  # fmt: skip
_PROSE = ("prompt", "completion", "system", "template_kwargs", "processor_kwargs")
_LONGEST, _LONGEST_NAME, _DEEPEST, _MOST_VALUES = 4000, 240, 200, 100_000


def settled(flags: Any, prefix: str = "") -> Any:
    """The same flags, with each path expanded."""
    for field in dataclasses.fields(flags):
        value = getattr(flags, field.name)
        if field.name != "given":
            vars(flags)[field.name] = _settled(prefix + field.name, value)
    return flags


def _settled(name: str, value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return settled(dataclasses.replace(value), f"{name}.")  # type: ignore[type-var]
    if isinstance(value, dict):  # one of several sources
        return {key: _settled(f"data.{key}", item) for key, item in value.items()}
    flag, last = f"--{name.replace('_', '-')}", name.rpartition(".")[2]
    if isinstance(value, tuple | list):
        if len(value) > _MOST_VALUES:
            raise UserError(f"{flag} has {len(value):,} values, over the limit of {_MOST_VALUES:,}. Pass fewer.")
        return type(value)(_settled(name, item) for item in value)
    if not isinstance(value, str | Path):
        return value
    text, limit = str(value), MAX_SIZE if last in _PROSE else _LONGEST
    if len(text) > limit:
        raise UserError(f"{flag} has {len(text):,} characters, over the limit of {limit:,}. Shorten it.")
    if isinstance(value, Path) or last in _PATHS:
        return type(value)(path(flag, text))
    if "\0" in text or SURROGATE.search(text):
        raise UserError(f"{flag} holds a broken character. Set the terminal to UTF-8.")
    return value


def path(flag: str, text: str) -> str:
    if "\0" in text or not text.strip():
        raise UserError(f"{flag} is {text!r}, which is no path. Check it.")
    if max(map(len, text.encode(errors="replace").split(b"/"))) > _LONGEST_NAME:
        raise UserError(f"{flag} has a name of over {_LONGEST_NAME} bytes, which file systems refuse. Shorten it.")
    if text.count("/") > _DEEPEST:
        raise UserError(f"{flag} is over the limit of {_DEEPEST} folders deep. Shorten it.")
    if (expanded := os.path.expanduser(text)).startswith("~") and not os.path.lexists(expanded):
        raise UserError(f"{flag} is {text}, and there is no such home folder. Write ~/ for yours, or ./{text}.")
    return f"./{expanded}" if expanded.startswith("~") else expanded
