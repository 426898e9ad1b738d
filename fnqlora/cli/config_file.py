"""`--config FILE`: settings in YAML, nested as the flags are."""

import contextlib
import json
import typing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import typeguard
import yaml

from fnqlora import settings
from fnqlora.cli import hints
from fnqlora.cli.flags.training import SourceFlags
from fnqlora.errors import UserError

_NOT_IN_FILES = (
    "config",
    "given",
    "rank_pattern",
    "alpha_pattern",
    "trainable_tokens",
    "vocab_size",
    "format_2_fingerprints",
)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number"}
_ONE_VALUE = 'takes one value. Put text with braces in quotes, as in "{text}".'


class _Entry(NamedTuple):
    value: Any
    line: int


class _Loader(yaml.SafeLoader):
    """A mapping becomes entries by dotted name. Scalars stay text, as YAML takes 3e-4 for a word and on for true."""

    def construct_text(self, node: Any) -> str:
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON's escapes come in pairs

    def construct_entries(self, node: Any) -> dict[str, _Entry]:
        written = [key for key, _ in node.value]
        self.flatten_mapping(node)  # What << brings in may be set again.
        entries, seen = dict[str, _Entry](), set[str]()
        for key, child in node.value:
            name, line = str(key.value).replace("-", "_"), key.start_mark.line + 1
            is_json = name.endswith("template_kwargs") and isinstance(child, yaml.MappingNode)
            value = _as_json(child) if is_json else self.construct_object(child)
            found = {name: _Entry(value, line)}
            if isinstance(value, dict) and value:
                found = {f"{name}.{inner}": entry for inner, entry in value.items()}
            if repeated := seen & {name, *found}:
                raise UserError(f"line {line}: {min(repeated)} is set twice. Keep one.")
            seen |= {name, *found} if key in written else set()
            entries |= found
        return entries


def _as_json(node: yaml.Node) -> str:
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
    except (ValueError, TypeError) as error:
        raise UserError(f"line {node.start_mark.line + 1}: template_kwargs must be plain values: {error}.") from None


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_entries)
for _tag in "str", "bool", "int", "float", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def read(path: Path, kind: type) -> tuple[dict[str, Any], dict[str, int]]:
    """The settings of the flags `kind`, and the line of each by its dotted name."""
    try:
        with path.open("rb") as stream:
            entries = yaml.load(stream, _Loader) or {}
        if not isinstance(entries, dict):
            raise UserError("line 1: the file must hold settings by name, as in lora: {rank: 16}.")
        if "data" in entries and isinstance(entries["data"].value, list):
            entries["data.sources"] = entries.pop("data")
        return _settings(entries, kind), {name: entry.line for name, entry in entries.items()}
    except OSError as error:
        raise UserError(f"--config {path} cannot be read: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except UserError as error:
        raise UserError(f"{path}, {error}") from None


def _settings(entries: dict[str, _Entry], kind: type, prefix: str = "") -> dict[str, Any]:
    types = {name: hint for name, hint in settings.hints(kind).items() if name.split(".")[-1] not in _NOT_IN_FILES}
    flat: dict[str, Any] = {}
    for name, (value, line) in entries.items():
        subject = f"line {line}: {prefix}{name}"
        items = value if isinstance(value, list) else [] if value is None else [value]
        if name not in types:
            if value or not any(known.startswith(f"{name}.") for known in types):  # A section may be empty.
                raise UserError(f"line {line}: {_unknown(name, types, prefix)}")
        elif name == "data.sources":
            flat[name] = [_source(item, number, line) for number, item in enumerate(items, 1)]
        elif typing.get_origin(types[name]) is tuple:
            flat[name] = [_typed(item, typing.get_args(types[name])[0], subject) for item in items]
        else:
            flat[name] = _typed(value, types[name], subject)
    return settings.nest(flat)


def _source(entries: Any, number: int, line: int) -> dict[str, Any]:
    source = _settings(entries, SourceFlags, f"data[{number}].") if isinstance(entries, dict) else {}
    if not source.get("path"):
        raise UserError(f"line {line}: source {number} has no path. Name its file, as in {{path: train.csv}}.")
    return source


def _typed(text: Any, hint: Any, subject: str) -> Any:
    """The text if the type allows that, and otherwise the number or the truth value that it spells."""
    options = typing.get_args(hint) or (hint,)
    with contextlib.suppress(typeguard.TypeCheckError):
        return typeguard.check_type(text, hint)
    if not isinstance(text, str):
        raise UserError(f"{subject} {_ONE_VALUE}")
    if typing.get_origin(hint) is Literal:
        raise UserError(f"{subject} is {text!r}. Write one of {', '.join(options)}.")
    with contextlib.suppress(ValueError, KeyError):
        return _Loader.bool_values[text.lower()] if hint is bool else options[0](text)
    raise UserError(f"{subject} is {text!r}. Write {_WANTED[options[0]]}.")


def _unknown(name: str, known: dict[str, Any], prefix: str) -> str:
    if (parent := name.rpartition(".")[0]) in known:
        return f"{prefix}{parent} {_ONE_VALUE}"
    if name == "data.weight":
        return "a weight belongs to one of several sources, which data lists."
    meant = hints.meant(name, known)
    cure = f"Did you mean {prefix}{meant}?" if meant else "fnqlora train --help lists them."
    return f"there is no setting {prefix + name!r}. {cure}"
