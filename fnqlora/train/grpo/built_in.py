"""The rewards that are built in. Each gives 1 or 0."""

import json
import re
from decimal import Decimal
from typing import Any

from fnqlora.data.replies import Reply

# A minus after a word or a number is a dash. Commas count only between groups of three digits.
_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212][$\u20ac\u00a3]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(e[+-]?\d{1,3}\b)?"
)


def exact_match(
    completions: list[Any], parsed_replies: list[Reply], reference_replies: list[str], **_: Any
) -> list[float]:
    """The reply's content is the reference, with or without a prefill, but for the white space around them."""
    each = zip(completions, parsed_replies, reference_replies, strict=True)
    return [float(other.strip() in (reply.content, _text(completion).strip())) for completion, reply, other in each]


def last_number(parsed_replies: list[Reply], reference_replies: list[str], **_: Any) -> list[float]:
    """The last number of the reply's content equals the reference's."""
    pairs = zip(parsed_replies, reference_replies, strict=True)
    return [float(number_in(reply.content) == number_in(other)) for reply, other in pairs]


def valid_json(parsed_replies: list[Reply], **_: Any) -> list[float]:
    """The reply's whole content is JSON."""
    return [float(_is_json(reply.content)) for reply in parsed_replies]


REWARDS = {"exact-match": exact_match, "last-number": last_number, "valid-json": valid_json}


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
