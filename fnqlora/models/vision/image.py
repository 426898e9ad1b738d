"""An image as a model knows it, and where it stands among an example's tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnqlora.errors import UserError

FEATURES = "features"  # the one input of an image that has been through the tower


@dataclasses.dataclass(frozen=True, eq=False)
class Image:
    """An example's images fill its placeholders in order, from the first."""

    key: str  # a checksum of its content and of the processor's settings
    token: int  # the placeholder
    tokens: int  # how many of those it fills
    grid: tuple[int, ...]  # of its patches, if positions have several axes
    read: Callable[[], dict[str, Any]]  # the processor's tensors, or `FEATURES`


class Input(NamedTuple):
    """A prompt with its images."""

    tokens: list[int]
    images: tuple[Image, ...] = ()


def places(tokens: np.ndarray, images: Sequence[Image], name: str = "A sequence") -> list[np.ndarray]:
    """The positions that each image fills."""
    if not len(images):
        return []
    if not all(isinstance(image, Image) for image in images):
        raise UserError(f"{name} has the images {images!r:.80}. Pass what a dataset's images(item) gives.")
    found, ends = np.flatnonzero(tokens == images[0].token), np.cumsum([image.tokens for image in images])
    if len(found) < ends[-1]:
        raise UserError(
            f"{name} has {len(found):,} image tokens, and its images need {ends[-1]:,}. Pass those of the same item."
        )
    return np.split(found, ends)[:-1]


def within(tokens: Sequence[int] | np.ndarray, images: Sequence[Image]) -> tuple[Image, ...]:
    """Of an example's images, those in this beginning of it."""
    room = np.count_nonzero(np.asarray(tokens) == images[0].token) if images else 0
    ends = itertools.accumulate(image.tokens for image in images)
    return tuple(image for image, end in zip(images, ends, strict=True) if end <= room)


def identity(tokens: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """The tokens, with each image's placeholders replaced by a negative number that only that image has there."""
    found = tokens.astype(np.int64) if len(images) else tokens
    for number, (image, filled) in enumerate(zip(images, places(tokens, images), strict=True)):
        found[filled] = -1 - number - int(image.key[:15], 16)
    return found
