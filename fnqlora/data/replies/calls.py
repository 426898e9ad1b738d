"""Recognises how a template writes a tool call's arguments: as JSON, as Python, or each between tags."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fnqlora.data.replies import markup, probes
from fnqlora.data.replies.markup import NAME
from fnqlora.data.template import Template

JSON_STRING = r'"(?:\\.|[^"\\\n])*+"'
_KEY_A, _KEY_B = probes.ARGUMENTS
_VALUE_A, _VALUE_B = probes.ARGUMENTS.values()


class Syntax(NamedTuple):
    body: str  # the part of the probe's call that a content parser reads
    field: dict[str, Any]  # the response template's field for calls, less its delimiters
    start: str = ""  # a pattern for how a body starts, where that tells it from prose

    @property
    def has_name(self) -> bool:
        return NAME in self.body


def recognise(template: Template) -> Syntax | None:
    text = probes.render(template, probes.reply(calls=1))
    if not re.search(f"{_KEY_A}.*{_VALUE_A}.*{_KEY_B}.*{_VALUE_B}", text, re.DOTALL) or NAME not in text:
        return None
    if syntax := _json(text) or _json_dialect(text):
        return syntax
    if re.search(rf"{NAME}\({_KEY_A}=", text):
        return _python(text)
    with_number = probes.render(template, probes.reply(calls=1, arguments=probes.ARGUMENTS | {_KEY_A: 31415}))
    return _tagged(text, with_number.replace("31415", _VALUE_A))


def _field(content: str, name: str = "name", arguments: str = "content", **content_args: Any) -> dict[str, Any]:
    transform = {"type": "function", "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}
    return {"repeats": True, "content": content, "content_args": content_args, "transform": transform}


def _list_field(content: str, name: str, arguments: str) -> dict[str, Any]:
    """For a body that holds all of a reply's calls."""
    return _field(content, name, arguments) | {"repeats": False, "transform_each": True}


def _paths(value: Any, wanted: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Where `wanted` is among nested objects."""
    if value == wanted:
        yield ".".join(path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, wanted, (*path, key))


def _json(text: str) -> Syntax | None:
    """The outermost JSON value around the arguments: a list of calls, one call, or the arguments alone."""
    for bracket in re.finditer(r"[\[{]", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
        except ValueError:
            continue
        body = text[bracket.start() : end]
        if value == probes.ARGUMENTS:
            return Syntax(body, _field("json"), r"\{")
        call = value[0] if isinstance(value, list) and value else value
        name = next(_paths(call, NAME), None)
        arguments = next(_paths(call, probes.ARGUMENTS), None)
        if name and arguments:
            start = markup.pattern(markup.split(body[: body.rindex("{", 0, body.index(_KEY_A))]))
            if isinstance(value, list):
                return Syntax(body, _list_field("json", name, arguments), start)
            return Syntax(body, _field("json", f"content.{name}", f"content.{arguments}"), start)
    return None


def _json_dialect(text: str) -> Syntax | None:
    """An object whose strings have quotes of the template's own, and whose keys may have none."""
    found = re.search(rf"\{{(\S*?){_KEY_A}\1:\s*(\S+){_VALUE_A}\2,.*?{_VALUE_B}\2\}}", text)
    if not found or NAME not in text[: found.start()]:
        return None
    key_quote, quote = found.groups()
    return Syntax(found[0], _field("json", unquoted_keys=not key_quote, string_delims=[[quote, quote]]), r"\{")


def _python(text: str) -> Syntax | None:
    """A list of calls, or calls that stand alone and have JSON values."""
    from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

    if listed := re.search(rf"\[{NAME}\(.*?\)\]", text):
        if "python-call-list" not in CONTENT_PARSERS:  # as in transformers 5.17
            return None
        return Syntax(listed[0], _list_field("python-call-list", "name", "arguments"), r"\[[\w.-]+\(")
    if not (found := re.search(rf'{_KEY_A}=".*?{_VALUE_B}"', text)):
        return None
    key = r'[^\s=,"]+'
    argument = rf'(?P<key>{key})=(?P<value>(?:{JSON_STRING}|[^"])+?)(?:,\s*(?={key}=)|\s*\Z)'
    return Syntax(found[0], _field("xml-inline", tag_pattern=argument, value_parser={"name": "json"}))


def _between(text: str, first: str, second: str) -> str:
    return text.partition(second)[0].rpartition(first)[2]


def _tagged(text: str, with_number: str) -> Syntax | None:
    """Each argument is a key and a value among tags. A string has no quotes, so only a tool's schema gives the type."""
    after_value = _between(text, _VALUE_A, _KEY_B)
    separator = markup.split(after_value)
    opening = markup.common_end(markup.split(_between(text, NAME, _KEY_A)), separator)
    closing = markup.without_end(separator, opening)
    if not opening or not closing:
        return None
    key_start = markup.pattern(opening)
    value_end = markup.pattern(closing)

    # White space at a value's edges is the value's, but for what the template puts there.
    middles = [_between(each, _KEY_A, _VALUE_A) for each in (text, with_number) if _VALUE_A in each]
    middle = markup.either(markup.pattern(markup.split(each)) for each in middles)
    left = _optional(middles[0].removeprefix(middles[0].rstrip()))
    right = _optional(after_value.removesuffix(after_value.lstrip()))
    argument = rf"{key_start}(?P<key>[^<>\n]+?){middle}{left}(?P<value>.*?){right}{value_end}(?=\s*(?:{key_start}|\Z))"

    body = re.search(rf"{key_start}\s*{_KEY_A}.*?{_VALUE_B}\s*{value_end}", text, re.DOTALL)
    return Syntax(body[0], _field("xml-inline", tag_pattern=argument)) if body else None


def _optional(text: str) -> str:
    return f"(?:{re.escape(text)})?" if text else ""
