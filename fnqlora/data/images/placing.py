"""Where a run's images stood, so that it is prompted alike. It is a dict of what all its conversations had in common.

`side` is "first" or "last" in a turn, `gap` the white space between the images and the text, and `always` whether
each conversation had an image. A value is None where they differed.
"""

from collections.abc import Mapping
from typing import Any

from fnqlora.data.messages import Chat
from fnqlora.data.rows import IMAGE_MARK


def of(chat: Chat) -> dict[str, Any]:
    texts = [turn.message["content"] for turn in chat.turns if "images" in turn.message]
    found: dict[str, Any] = {"always": bool(texts)}
    for text in texts:
        found = narrowed(found, _of_a_turn(text))
    return found


def narrowed(known: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    return {**known} | {name: value if known.get(name, value) == value else None for name, value in more.items()}


def arranged(text: str, placing: Mapping[str, Any]) -> str:
    """With its marks on the run's side, if it had one."""
    if not (placing.get("side") and (marks := IMAGE_MARK * text.count(IMAGE_MARK))):
        return text
    words, gap = text.replace(IMAGE_MARK, "").strip(), placing.get("gap") or ""
    return (gap * bool(words)).join([marks, words] if placing["side"] == "first" else [words, marks])


def _of_a_turn(text: str) -> dict[str, Any]:
    marks, words = IMAGE_MARK * text.count(IMAGE_MARK), text.replace(IMAGE_MARK, "")
    if not words.strip():
        return {}
    if text.startswith(marks):
        return {"side": "first", "gap": words[: len(words) - len(words.lstrip())]}
    return {"side": "last", "gap": words[len(words.rstrip()) :]} if text.endswith(marks) else {"side": None}
