"""A dataset's images in the data cache. One that is a file stays where it is, and is watched for changes."""

import functools
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fnqlora import checksums
from fnqlora.data.images import pictures
from fnqlora.data.images.pictures import Picture
from fnqlora.data.images.processor import Extent, Processed, Processor

# For each item that has images: a row of `_Index`, a list in JSON, and the images' keys. Then the bytes of those that
# came inside the data, and a line for each `Watched`.
ARRAYS = {"image_index": "<i8", "images": "u1", "image_keys": "u1", "image_bytes": "u1", "watched": "u1"}
ReadBytes = Callable[[str, int, int], bytes]  # of an array, from a start to a stop


class _Index(NamedTuple):
    item: int
    start: int  # of its JSON
    stop: int
    images: int
    tokens: int
    values: int  # of the pixels of all its images
    largest: int  # and of one
    key: int  # a hash of their content


class Watched(NamedTuple):
    """A file that reading the rows has looked at, or for."""

    path: str
    stamp: list[int] | None

    @classmethod
    def of(cls, path: Path | str) -> "Watched":
        try:
            found = os.stat(path)
        except OSError:
            return cls(str(path), None)
        return cls(str(path), [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino])


def write(files: Mapping[str, IO[bytes]], item: int, images: Sequence[Processed]) -> None:
    records = []
    for image in images:
        picture, start = image.picture, files["image_bytes"].tell()
        files["image_bytes"].write(b"" if picture.path else picture.read())
        where = str(picture.path) if picture.path else (picture.name, start, files["image_bytes"].tell())
        records.append((where, image.digest, image.extent[:-1]))
        files["image_keys"].write(struct.pack("<q", item) + image.key.encode())
    start, values = files["images"].tell(), [image.extent.values for image in images]
    files["images"].write(json.dumps(records).encode())
    sizes = len(images), sum(image.tokens for image in images), sum(values), max(values)
    key = int(checksums.of_json(sorted(image.digest for image in images))[:15], 16)
    files["image_index"].write(np.array(_Index(item, start, files["images"].tell(), *sizes, key), "<i8").tobytes())


def watch(files: Mapping[str, IO[bytes]], watched: Watched) -> None:
    files["watched"].write(json.dumps(watched).encode() + b"\n")


def are_unchanged(watched: IO[bytes]) -> bool:
    return all(Watched.of(each.path) == each for each in (Watched(*json.loads(line)) for line in watched))


def sizes(index: np.ndarray, items: int) -> np.ndarray | None:
    """(items, 5): the last fields of `_Index`."""
    if not len(index):
        return None
    index, found = index.reshape(-1, len(_Index._fields)), np.zeros((items, 5), np.int64)
    found[index[:, 0]] = index[:, 3:]
    return found


def read(index: np.ndarray, read_bytes: ReadBytes, processor: Processor, item: int) -> tuple[Processed, ...]:
    """Bytes are read and not mapped, so that memory does not grow as a run goes through them."""
    index = index.reshape(-1, len(_Index._fields))
    if (row := int(index[:, 0].searchsorted(item))) == len(index) or index[row, 0] != item:
        return ()
    found = []
    for where, digest, (token, tokens, grid, values) in json.loads(read_bytes("images", *index[row, 1:3])):
        if isinstance(where, str):
            picture = pictures.at(Path(where))
        else:
            picture = Picture(where[0], None, functools.partial(read_bytes, "image_bytes", *where[1:]))
        found.append(processor.processed(picture, digest, Extent(token, tokens, tuple(grid), values, "")))
    return tuple(found)
