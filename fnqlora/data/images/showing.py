"""A row's images, for people to look at."""

import re
from collections.abc import Sequence
from typing import Any

from fnqlora.data.images import decoding

_MOST_THUMBNAILS = 6


def thumbnails(images: Sequence[Any]) -> list[bytes]:
    return [decoding.thumbnail(image.picture.read(), image.picture.name) for image in images[:_MOST_THUMBNAILS]]


def shortened(text: str, images: Sequence[Any], tokenizer: Any) -> str:
    """With each run of placeholders as one, and their number."""
    if not images:
        return text
    token = tokenizer.convert_ids_to_tokens(images[0].token)
    return re.sub(f"(?:{re.escape(token)} ?){{2,}}", lambda run: f"{token}(x{run[0].count(token):,})", text)
