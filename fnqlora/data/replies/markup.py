"""What a template writes around a message's parts, as a sequence of tags, words and signs, and patterns for it."""

import re
from collections.abc import Iterable
from itertools import takewhile

# What stands for each part of a probe's message.
QUESTION = "fnqquestion"
CONTENT = "fnqcontent"
REASONING = "fnqreasoning"
RESULT = "fnqresult"
NAME = "fnqname"
CALL_ID = "fnqcallid"  # Mistral wants nine letters.

TAG = re.compile(r'<[^<>\n"]+>|\[/?[A-Z_]{3,}\]|\u25c1[^\u25b7\s]+\u25b7')
_PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")
_NAME_WORD = r'[^\s<>"{}\[\]()]+'
_NAME = f"{_NAME_WORD}(?: {_NAME_WORD}){{0,15}}"
# Possessive, or else a lookbehind of the `regex` package reports partial matches where there are none.
SPACE = r"\s*+"

Markup = tuple[str, ...]  # without white space, which tokenizers and models do not keep exactly


def split(text: str) -> Markup:
    return tuple(_PIECE.findall(text))


def tags(markup: Markup) -> list[str]:
    return [piece for piece in markup if TAG.fullmatch(piece)]


def common_start(*markups: Markup) -> Markup:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*markups, strict=False))
    return tuple(column[0] for column in columns)


def common_end(*markups: Markup) -> Markup:
    return common_start(*(markup[::-1] for markup in markups))[::-1]


def without_start(markup: Markup, start: Markup) -> Markup:
    return markup[len(start) :] if markup[: len(start)] == start else markup


def without_end(markup: Markup, end: Markup) -> Markup:
    return without_start(markup[::-1], end[::-1])[::-1]


def before(markup: Markup, pieces: Iterable[str]) -> Markup:
    """All that precedes the first of `pieces`."""
    stops = set(pieces)
    return tuple(takewhile(lambda piece: piece not in stops, markup))


def through_first_tag(markup: Markup) -> Markup:
    """All of it, if it has no tag."""
    return markup[: len(before(markup, tags(markup))) + 1]


def from_last_tag(markup: Markup) -> Markup:
    return through_first_tag(markup[::-1])[::-1]


def pattern(markup: Markup) -> str:
    """Any white space may stand between the pieces. A call's name, its id and its number may be any."""
    text = SPACE.join(r"\d+" if piece.isdigit() else re.escape(piece) for piece in markup)
    return text.replace(CALL_ID, r"[\w.:-]*").replace(NAME, _NAME)


def pattern_with_name(markup: Markup) -> str:
    """The last mention of the call's name is the group `name`."""
    head, _, tail = pattern(markup).rpartition(_NAME)
    return f"{head}(?P<name>{_NAME}){tail}" if tail else f"{head}(?P<name>(?>{_NAME}))"


def either(patterns: Iterable[str]) -> str:
    """The longest is tried first. With none, nothing matches."""
    choices = sorted(set(patterns) - {""}, key=lambda choice: (-len(choice), choice))
    return f"(?:{'|'.join(choices)})" if choices else "(?!)"


def preceded_by(context: str) -> str:
    # Without the lookahead, each place in a long run of white space would look back over all of it.
    return rf"(?=\S)(?<={context}{SPACE})"
