"""What a frozen tower gives for each image, computed once and kept on disk.

A file is a checksum and then safetensors. An image whose file is missing or damaged goes through the tower in its step.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fnqlora import checksums
from fnqlora.console import Console
from fnqlora.data import cache
from fnqlora.data.dataset import Dataset
from fnqlora.models.model import Model
from fnqlora.models.vision import sight
from fnqlora.models.vision.image import FEATURES, Image

_LEFT_FREE = 2**31  # bytes of the disk, for checkpoints
_RECENT = 60  # seconds. Other ranks may be filling the same folder.
_CHECKSUM = 32  # bytes
Part = tuple[Dataset, Sequence[int]]  # some items of a dataset


class FeatureCache:
    """Until it is filled, it holds nothing."""

    def __init__(self) -> None:
        self._folder, self._tower = cache.root().with_name("features"), ""

    def serving(self, dataset: Dataset) -> Dataset:
        return dataset.with_images(lambda image: dataclasses.replace(image, read=functools.partial(self._read, image)))

    def fill(self, model: Model, parts: Sequence[Part], console: Console, share: tuple[int, int] = (0, 1)) -> None:
        """Encode the images that are not there yet, and release the tower. `share` is one of so many processes'."""
        parts = [part for part in parts if part[0].has_images]
        if not parts or model.tower is None or model.tower_targets:
            return
        self._tower = checksums.of_json([model.tower.fingerprint, str(model.dtype), model.device.type, *_versions()])
        began = time.time() - _RECENT

        def missing() -> Iterator[Image]:
            absent = (image for image in _images(parts) if not _touch(self._path(image)))
            return (image for image in absent if int(image.key[:8], 16) % share[1] == share[0])

        count = len({image.key[:16] for image in missing()})
        try:
            if count:
                with console.reporting("Encoding images", count) as advance:
                    room = _Room(self._folder, began)
                    for image in missing():
                        self._write(image, _encoded(model, image), room)
                        advance()
        except OSError as error:
            console.warn(
                f"Not all images' features can be kept in {self._folder} ({error.strerror}), so the others are encoded "
                "whenever they are used. That is slower, with the same result. See FNQLORA_CACHE and FNQLORA_CACHE_GB."
            )
        finally:
            model.tower.release()

    def _path(self, image: Image) -> Path:
        return self._folder / checksums.of_json([self._tower, image.key])[:32]

    def _write(self, image: Image, payload: bytes, room: "_Room") -> None:
        path = self._path(image)
        room.take(_CHECKSUM + len(payload))
        partial = path.with_suffix(f".{os.getpid()}")
        try:
            partial.write_bytes(_checksum(path, payload) + payload)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _read(self, image: Image) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            stored = (path := self._path(image)).read_bytes()
            if stored[:_CHECKSUM] == _checksum(path, payload := stored[_CHECKSUM:]):
                return safetensors.torch.load(payload)
            path.unlink()
        return image.read()


class _Room:
    """Within the cache's size and the disk's. Features that were used longest ago make way, but none of this run's."""

    def __init__(self, folder: Path, began: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = [(found.st_mtime, found.st_size, path) for path in folder.iterdir() if (found := _status(path))]
        self._folder, self._left = folder, cache.limit() - sum(size for _, size, _ in files)
        self._old = sorted((file for file in files if file[0] < began), reverse=True)

    def take(self, size: int) -> None:
        while (is_over := size > self._left) or 0 < shutil.disk_usage(self._folder).free < size + _LEFT_FREE:
            if not self._old:
                raise OSError(0, "the cache is at its limit" if is_over else "the disk is nearly full")
            _, freed, path = self._old.pop()
            path.unlink(missing_ok=True)
            self._left += freed
        self._left -= size


def _images(parts: Iterable[Part]) -> Iterator[Image]:
    return (image for dataset, items in parts for item in items for image in dataset.images(item))


@torch.no_grad()
def _encoded(model: Model, image: Image) -> bytes:
    return safetensors.torch.save({FEATURES: sight.encode(model, image.read(), {}).to("cpu", model.dtype)})


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _touch(path: Path) -> bool:
    """Whether it is there. A cache that is read-only still serves."""
    with contextlib.suppress(OSError):
        os.utime(path)
    return os.path.exists(path)


def _status(path: Path) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat()
    return None


def _versions() -> Iterator[str]:
    """Of what decides the pixels and the tower's code. With torchvision, transformers resizes through that."""
    yield checksums.of_file(Path(__file__).with_name("decoding.py"))
    for library in "transformers", "pillow", "torchvision":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield importlib.metadata.version(library)
