"""Reads one call's text with transformers' content parsers, and refuses what they would read only in part."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from fnqlora.data.rows import DataRow

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    list: {"array"},
    dict: {"object"},
}
_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


def read_calls(body: str, field: Any, captures: dict[str, str], tools: list[DataRow] | None) -> list[DataRow] | None:
    """The calls in one region of the response template's `field`, or None if it is malformed."""
    import regex
    from transformers.utils.chat_parsing.content_parsers import process_field

    options = field.content_args
    tagged = field.content == "xml-inline"
    if tagged and regex.sub(options["tag_pattern"], "", body, flags=regex.DOTALL).strip():
        return None
    if quotes := options.get("string_delims"):
        body = _as_json(body, quotes)
    try:
        value = process_field(body, field, captures)
        functions = [call["function"] for call in (value if isinstance(value, list) else [value])]
        pairs = [(function["name"], function["arguments"]) for function in functions]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if not pairs or not _is_json(pairs):
        return None
    if not all(isinstance(name, str) and name and isinstance(arguments, dict) for name, arguments in pairs):
        return None
    if tagged and "value_parser_by" not in options and options.get("value_parser", {}).get("name", "text") == "text":
        pairs = [(name, _with_types(arguments, _properties(tools, name))) for name, arguments in pairs]
    return [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in pairs]


def _as_json(body: str, quotes: list[list[str]]) -> str:
    """Templates that write objects themselves leave Python's constants in them, and keys that are not identifiers."""
    strings = "|".join(f"{re.escape(left)}.*?{re.escape(right)}" for left, right in quotes)
    pieces = rf'{strings}|"(?:\\.|[^"\\])*"|(?<=[{{,])(?P<key>\w[\w .$/-]*)(?=:)|\b(?:None|True|False)\b'

    def rewrite(found: re.Match[str]) -> str:
        return json.dumps(found["key"]) if found["key"] else _CONSTANTS.get(found[0], found[0])

    return re.sub(pieces, rewrite, body, flags=re.DOTALL)


def _is_json(value: Any) -> bool:
    """Whether it can be written to a file: Python also reads NaN, halves of surrogate pairs, and sets."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _properties(tools: list[DataRow] | None, name: str) -> DataRow:
    for tool in tools or ():
        function = tool.get("function", tool)
        parameters = function.get("parameters")
        if function.get("name") == name and isinstance(parameters, dict):
            properties = parameters.get("properties", parameters)
            return properties if isinstance(properties, dict) else {}
    return {}


def _declared_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type")
    names = {str(name) for name in (declared if isinstance(declared, list) else [declared])}
    types = {"string" if name.startswith("str") else name for name in names}  # xLAM has "str, optional".
    for choice in [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]:
        types |= _declared_types(choice)
    return types | {"null"} if schema.get("nullable") else types


def _with_types(arguments: DataRow, properties: DataRow) -> DataRow:
    return {key: _typed(text, _declared_types(properties.get(key))) for key, text in arguments.items()}


def _typed(text: Any, types: set[str]) -> Any:
    """An unquoted value is what it spells in JSON or Python, unless the tool takes a string there and not that."""
    for read in (json.loads, _python_literal):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = read(text)
            if type(value) in _JSON_TYPES and _is_json(value):
                return text if "string" in types and not types & _JSON_TYPES[type(value)] else value
    return text


def _python_literal(text: str) -> Any:
    """Only as Jinja prints one, since Python would also read `1_000` and `1 # one` as numbers."""
    if text not in _CONSTANTS and not text.startswith(("[", "{")):
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):  # about unknown escapes
        return ast.literal_eval(text)
