"""Where a conversation's images stand. A turn's text has a mark for each, and its `images` lists them in order."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fnqlora.data.images import pictures
from fnqlora.data.images.columns import ImageColumns
from fnqlora.data.images.pictures import Picture
from fnqlora.data.messages import Chat, ImagePart, Turn
from fnqlora.data.rows import IMAGE_MARK, BadRow
from fnqlora.data.shapes import Content, Pair, Prompt, TokenIds, chats_of

_OTHER_MARK = re.compile(r"(?i)<(image|img)[ _-]?\d+>|<\|image_\d+\|>|<img>[^<>]+\.(png|jpe?g|webp)</img>")
BARE = f"a turn has the mark {IMAGE_MARK}, and the row has no image for it. Name its column in `image`."


def attach(record: Content, columns: ImageColumns, folder: Path | None) -> Content:
    """With a `Picture` for each image of its turns and of the row's columns."""
    if isinstance(record, TokenIds):
        return record._replace(images=tuple(pictures.of(*each, folder) for each in columns.values))
    if not (chats := [in_chat(chat, columns, folder) for chat in chats_of(record)]) and columns.values:
        raise BadRow(f"field {columns.names[0]!r} is an image beside plain text. Name the reply in `completion`.")
    if isinstance(record, Prompt):
        return record._replace(chat=chats[0])
    return Pair(*chats) if isinstance(record, Pair) else next(iter(chats), record)


def in_chat(chat: Chat, columns: ImageColumns, folder: Path | None) -> Chat:
    """The columns' images fill the marks and the parts that have none. Without any, they open the user's turn."""
    has_parts = any("images" in each.message for each in chat.turns)
    if not (has_parts or columns.declared):
        return chat
    turns = list(chat.turns)
    parts = list(map(_parts, turns))
    if columns.values and not any(parts):
        if other := next(filter(None, (_OTHER_MARK.search(each.message["content"]) for each in turns)), None):
            raise BadRow(f"a turn has {other[0]!r}. Write {IMAGE_MARK} in the place of each image, in their order.")
        first = _only_place(turns, len(columns.values))
        turns[first] = _with(turns[first], content=IMAGE_MARK * len(columns.values) + turns[first].message["content"])
        parts = list(map(_parts, turns))

    given, every = columns.values, list(itertools.chain(*parts))
    empty = [part for part in every if part.value is None]
    if len(empty) != len(given) and [part.value for part in every] != [value for value, _ in given]:
        where = f" in field {columns.names[0]!r}" if columns.names else ""
        raise BadRow(
            f"the marks do not match the images: the turns have {len(empty):,} ({IMAGE_MARK} or an empty image part), "
            f"and the row has {len(given):,}{where}. Give each image one mark."
        )
    order = [part.index for part in empty]
    if None in order:
        order = list(range(len(empty)))
    elif sorted(order) != list(range(len(empty))):  # type: ignore[type-var]
        raise BadRow(f"the image parts have the indices {order}, which are not those of the row's images.")
    waiting = (given[index] for index in order)  # type: ignore[index]

    def resolved(part: ImagePart) -> Picture:
        return pictures.of(*(next(waiting) if part.value is None else (part.value, part.field)), folder)

    filled = (
        _with(each, images=list(map(resolved, its))) if its else each for each, its in zip(turns, parts, strict=True)
    )
    return chat._replace(turns=list(filled))


def with_pictures(each: Turn, given: Sequence[Picture]) -> Turn:
    columns = ImageColumns([], [(picture, "") for picture in given], bool(given))
    return in_chat(Chat([each]), columns, None).turns[0]


def pictures_of(record: Content) -> Sequence[Picture]:
    """A pair's two sides have the same."""
    if isinstance(record, TokenIds):
        return record.images
    return [
        picture for chat in chats_of(record)[:1] for turn in chat.turns for picture in turn.message.get("images", ())
    ]


def has_a_bare_mark(record: Content, anywhere: bool) -> bool:
    """Without an image. Unless it counts `anywhere`, one within a text may be some markup's tag."""
    asked = (turn.message for chat in chats_of(record) for turn in chat.turns if turn.message["role"] == "user")
    texts = (message["content"].strip() for message in asked if "images" not in message)
    return any(
        (IMAGE_MARK in text if anywhere else text.startswith(IMAGE_MARK) or text.endswith(IMAGE_MARK))
        or ("</img>" in text and _OTHER_MARK.search(text))
        for text in texts
    )


def _parts(each: Turn) -> list[ImagePart]:
    """One for each of its marks."""
    message = each.message
    if message["role"] == "assistant":
        return []
    return message.get("images") or [ImagePart(None, "")] * message["content"].count(IMAGE_MARK)


def _only_place(turns: list[Turn], count: int) -> int:
    asked = [index for index, each in enumerate(turns) if each.message["role"] == "user"]
    if not asked or (count > 1 and len(asked) > 1):
        raise BadRow(f"no turn says where the row's images belong. Write {IMAGE_MARK} in the place of each.")
    return asked[0]


def _with(each: Turn, **fields: Any) -> Turn:
    return each._replace(message=each.message | fields)
