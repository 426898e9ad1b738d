"""The rewards and metrics that are built in. Each gives from 0 to 1."""

import collections
import itertools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from fnqlora.data.replies import Reply
from fnqlora.evaluate.answers import calls_of

# A minus after a word or a number is a dash. Commas count only between groups of three digits.
_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212][$\u20ac\u00a3]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(e[+-]?\d{1,3}\b)?"
)


def exact_match(
    completions: list[Any], parsed_replies: list[Reply], parsed_references: list[Reply], **_: Any
) -> list[float]:
    """The reply has the reference's calls and content, with or without a prefill, but for the white space around it."""

    def matches(completion: Any, reply: Reply, other: Reply) -> bool:
        return other.content.strip() in (reply.content, _text(completion).strip()) and calls_of(reply) == calls_of(
            other
        )

    return [float(matches(*each)) for each in zip(completions, parsed_replies, parsed_references, strict=True)]


def last_number(parsed_replies: list[Reply], reference_replies: list[str], **_: Any) -> list[float]:
    """The last number of the reply's content equals the reference's."""
    pairs = zip(parsed_replies, reference_replies, strict=True)
    return [float(number_in(reply.content) == number_in(other)) for reply, other in pairs]


def valid_json(parsed_replies: list[Reply], **_: Any) -> list[float]:
    """The reply's whole content is JSON."""
    return [float(_is_json(reply.content)) for reply in parsed_replies]


def json_fields(parsed_replies: list[Reply], reference_replies: list[str], **_: Any) -> list[float]:
    """Of the fields that the reply or the reference has, at any depth, the share that are equal in both."""

    def share(given: dict[Any, Hashable] | None, expected: Any) -> float:
        if given is None:
            return 0.0
        return len(given.items() & expected.items()) / len(given | expected) if given or expected else 1.0

    pairs = zip(parsed_replies, reference_replies, strict=True)
    return [share(_fields(reply.content), _fields(other)) for reply, other in pairs]


def tool_calls(
    parsed_replies: list[Reply], parsed_references: list[Reply], log_metric: Callable[[str, float], None],
    completions: Sequence[Any] = (), **_: Any,
) -> list[float]:  # fmt: skip
    """The reply, or all of an episode's, makes the reference's calls in any order, or like it none."""
    scores = []
    for reply, other, completion in itertools.zip_longest(parsed_replies, parsed_references, completions):
        turns = completion[:-1] if isinstance(completion, list) else []
        earlier = [call for turn in turns for call in turn.get("tool_calls", ())]
        given, expected = calls_of(reply._replace(tool_calls=earlier + reply.tool_calls)), calls_of(other)
        scores.append(float(_counted(given) == _counted(expected)))
        log_metric("decision", bool(given) == bool(expected))
        if expected:
            log_metric("name", sorted(name for name, _ in given) == sorted(name for name, _ in expected))
            log_metric("arguments", scores[-1])
    return scores


class Need(NamedTuple):
    """What a reference must have."""

    what: str
    is_in: Callable[[Any], bool]


REWARDS = {
    "exact-match": exact_match,
    "last-number": last_number,
    "valid-json": valid_json,
    "json-fields": json_fields,
    "tool-calls": tool_calls,
}
NEEDS = {
    **dict.fromkeys(("exact-match", "tool-calls"), Need("anything", lambda text: True)),
    "last-number": Need("a number", lambda text: number_in(text) is not None),
    "json-fields": Need("a JSON object, and nothing else,", lambda text: _fields(text) is not None),
}


def number_in(text: str) -> Decimal | None:
    """The last one."""
    if not (found := _NUMBER.findall(text)):
        return None
    minus, digits, exponent = found[-1]
    return Decimal("-" * bool(minus) + digits.replace(",", "") + exponent)


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_constant=int)  # NaN and Infinity are Python's, and `int` refuses them.
    except (ValueError, RecursionError):
        return False
    return True


def _fields(text: str) -> dict[tuple[str, ...], Hashable] | None:
    """Of a JSON object, each value that is no object with fields, by its path."""

    def walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Hashable]]:
        for name, each in value.items():
            is_nested = isinstance(each, dict) and each
            yield from walk(each, (*path, name)) if is_nested else [((*path, name), _comparable(each))]

    try:
        value = json.loads(text, parse_constant=int)
        return dict(walk(value, ())) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def _counted(calls: list[tuple[str, Any]]) -> collections.Counter[Hashable]:
    return collections.Counter((name, _comparable(arguments)) for name, arguments in calls)


def _comparable(value: Any) -> Hashable:
    """A JSON value, in which 1 equals 1.0 but not true, and keys have no order."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(each)) for name, each in value.items())
    return ("list", *map(_comparable, value)) if isinstance(value, list) else (isinstance(value, bool), value)
