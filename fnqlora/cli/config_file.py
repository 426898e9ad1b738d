"""`--config FILE`: settings nested as the flags are, each read as its flag's type and traced to its line."""

import dataclasses
import difflib
import types
import typing
from pathlib import Path
from typing import Any, Literal

import yaml

from fnqlora import settings
from fnqlora.cli.flags import DataFlags, Source
from fnqlora.errors import UserError

_NULL = "tag:yaml.org,2002:null"
_NOT_IN_FILES = ("config", "given", "rank_pattern", "alpha_pattern", "trainable_tokens", "vocab_size")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class ConfigFile:
    def __init__(self, path: Path, kind: type) -> None:
        self.path = path
        self.lines: dict[str, int] = {}  # by dotted name
        try:
            self._loader = yaml.SafeLoader(path.read_bytes())
            root = self._loader.get_single_node()
            self.settings = {} if root is None else self._section(root, kind, "")
        except OSError as error:
            raise UserError(f"--config {path} cannot be read: {error.strerror}. Check the path.") from None
        except (yaml.YAMLError, RecursionError) as error:
            detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
            raise UserError(f"{path} is not valid YAML: {detail}") from None

    def _section(self, node: Any, kind: Any, prefix: str) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(
                node, f"{prefix[:-1] or 'the file'} must hold settings by name, as in lora: {{rank: 16}}."
            )
        own = [str(key.value).replace("-", "_") for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if own[number] in own[:number]:
                raise self._error(key, f"{prefix}{key.value} is set twice. Keep one.")
        self._loader.flatten_mapping(node)  # what << brings in
        hints, section = typing.get_type_hints(kind), {}
        for key, value in node.value:
            if (name := str(key.value).replace("-", "_")) not in hints or name in _NOT_IN_FILES:
                raise self._error(
                    key, f"there is no setting {prefix + str(key.value)!r}. {_nearest(name, kind, prefix)}"
                )
            self.lines[prefix + name] = key.start_mark.line + 1
            section[name] = self._value(value, hints[name], prefix + name)
        return section

    def _value(self, node: Any, hint: Any, name: str) -> Any:
        if hint is DataFlags and isinstance(node, yaml.SequenceNode):
            return {"sources": self._sources(node)}
        if name == "data.sources":
            return self._sources(node)
        if dataclasses.is_dataclass(hint):
            return {} if node.tag == _NULL else self._section(node, hint, f"{name}.")
        if typing.get_origin(hint) is tuple:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node] * (node.tag != _NULL)
            return [self._value(item, typing.get_args(hint)[0], name) for item in items]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):  # with None
            return None if node.tag == _NULL else self._value(node, typing.get_args(hint)[0], name)
        if not isinstance(node, yaml.ScalarNode) or node.tag == _NULL:
            raise self._error(node, f'{name} takes one value. Put text with braces in quotes, as in "{{text}}".')
        return self._scalar(node, hint, name)

    def _scalar(self, node: yaml.ScalarNode, hint: Any, name: str) -> Any:
        """From its text, since YAML itself takes 3e-4 for a word, and on for true."""
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON's escapes come in pairs
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        try:
            if choices:
                return choices[choices.index(text)]
            return self._loader.bool_values[text.lower()] if hint is bool else hint(text) if hint in _KINDS else text
        except (ValueError, KeyError):
            wanted = _KINDS.get(hint) or f"one of {', '.join(choices)}"
            raise self._error(node, f"{name} is {text!r}. Write {wanted}.") from None

    def _sources(self, node: Any) -> list[dict[str, Any]]:
        sources: list[dict[str, Any]] = []
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            sources.append(self._section(item, Source, f"data[{len(sources) + 1}]."))
            if not sources[-1].get("path"):
                raise self._error(item, "this source has no path. Name its file.")
        return sources

    def _error(self, node: Any, fault: str) -> UserError:
        return UserError(f"{self.path}, line {node.start_mark.line + 1}: {fault}")


def _nearest(name: str, kind: Any, prefix: str) -> str:
    """Among this section's settings and those below it, as a key may also be at the wrong depth."""
    if name == "weight" and kind is DataFlags:
        return "A weight belongs to one of several sources, which data lists."
    known = [*typing.get_type_hints(kind), *settings.flatten(settings.to_json(settings.from_json(kind, {}, False)))]

    def likeness(candidate: str) -> float:
        return max(difflib.SequenceMatcher(None, name, x).ratio() for x in (candidate, candidate.rpartition(".")[2]))

    best = max((candidate for candidate in known if candidate.rpartition(".")[2] not in _NOT_IN_FILES), key=likeness)
    section, _, inner = best.partition(".")
    return f"Did you mean {prefix}{best}" + (f", written as {section}: {{{inner}: ...}}?" if inner else "?")
