"""Fields that mark a reply as good or bad."""

import re
from collections.abc import Mapping
from typing import Any

from fnqlora.data.rows import as_switch, is_list

_SAYS_BAD = re.compile(r"(is_?)?(thumbs?_?down|downvoted|disliked)")
_THUMBS_DOWN = re.compile(r":?thumbs?_?down:?|👎.?")
# These may as well be a class, or describe the prompt.
_MAY_SAY_GOOD = re.compile(r"label|kto_tag|thumbs?_?up|(is_?)?(correct|desirable|good|helpful|liked|accepted|approved)")
_MAY_SAY_BAD = re.compile(r"(is_?)?(bad|wrong|incorrect|undesirable|rejected)")
_MAY_RATE = re.compile(r"(user_|human_)?(rating|feedback|vote|thumbs?|reaction|verdict|quality)")
_BAD: tuple[str, ...] = (
    "bad",
    "rejected",
    "undesirable",
    "incorrect",
    "wrong",
    "down",
    "downvote",
    "dislike",
    "disliked",
)
_BAD += ("downvoted", "unhelpful", "not_helpful")
_GOOD = {"good", "chosen", "accepted", "desirable", "correct", "right", "helpful", "approved", "positive"}
_GOOD |= {"up", "upvote", "upvoted", "like", "liked", "+1"}
OF_A_RATING = "value", "score", "rating", "label", "type"  # the keys under which an object has one
_THUMBS_UP = re.compile(r":?thumbs?_?up:?|👍.?")
_SAYS_GOOD = re.compile(r"(is_?)?(thumbs?_?up|upvoted|liked)")


def is_good(name: str, value: Any) -> bool | None:
    """What a field that `may_judge` says of its reply. None if it is no such word or number."""
    word, switch = _spelled(value), as_switch(value)
    if is_list(value) or isinstance(value, Mapping):
        return None
    if says_bad(name) or _MAY_SAY_BAD.fullmatch(_spelled(name)):
        return None if switch is None else not switch
    if word in _GOOD or _THUMBS_UP.fullmatch(word):
        return True
    return False if word in (*_BAD, "negative") or _THUMBS_DOWN.fullmatch(word) or is_minus_one(value) else switch


def is_minus_one(value: Any) -> bool:
    return str(value).strip().replace("\u2212", "-") in ("-1", "-1.0")


def is_a_button(name: str) -> bool:
    """Whether a field of this name says only that one of two was pressed."""
    return says_bad(name) or bool(_SAYS_GOOD.fullmatch(_spelled(name)))


def says_bad(name: str) -> bool:
    """Whether a field of this name is true of a bad reply."""
    return bool(_SAYS_BAD.fullmatch(_spelled(name)))


def is_bad(name: str, value: Any) -> bool:
    """Beyond doubt."""
    if says_bad(name):
        return as_switch(value) is True
    return isinstance(value, str) and bool(_THUMBS_DOWN.fullmatch(_spelled(value)))


def may_be_bad(name: str, value: Any, numbers_count: bool) -> bool:
    """With `numbers_count`, 0 and -1 are verdicts, and otherwise classes."""
    if is_list(value) or isinstance(value, Mapping):
        return False
    name, word = _spelled(name), _spelled(value)
    is_number = word.lstrip("_")[:1].isdigit()
    if is_number and not numbers_count:
        return False
    if _MAY_SAY_GOOD.fullmatch(name):
        return as_switch(value) is False or word in _BAD or str(value) in ("-1", "-1.0")
    if _MAY_RATE.fullmatch(name):
        is_a_scale = name.endswith(("rating", "quality"))  # on which 0 is a number like the others
        return word in (*_BAD, "false", "negative") or str(value) in (
            "-1",
            "-1.0",
            *(() if is_a_scale else ("0", "0.0")),
        )
    return bool(_MAY_SAY_BAD.fullmatch(name)) and as_switch(value) is True


def may_rate(name: str) -> bool:
    return bool(_MAY_RATE.fullmatch(_spelled(name)))


def may_judge(name: str) -> bool:
    """Whether a column of this name can mark replies."""
    kinds = _SAYS_BAD, _SAYS_GOOD, _MAY_SAY_GOOD, _MAY_SAY_BAD, _MAY_RATE
    return any(kind.fullmatch(_spelled(name)) for kind in kinds)


def _spelled(text: object) -> str:
    return re.sub(r"[ -]", "_", str(text)[:40].strip().casefold())
