"""Examples on disk: written once under a lock, checked against their hashes, and memory-mapped."""

import hashlib
import json
import os
import shutil
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np

from fnqlora.data.dataset import Dataset, Example, Store
from fnqlora.data.sources import file_digest
from fnqlora.data.stats import Stats, Tally
from fnqlora.errors import UserError

ARRAYS = {"ids": "<i4", "mask": "?", "index": "<i8"}

Write = Callable[[Iterable[tuple[Example, ...]]], None]
# Passes the items to its argument, then returns the template's source and the stats.
Build = Callable[[Write], tuple[str | None, Stats]]


def root() -> Path:
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fnqlora"
    return Path(os.environ.get("FNQLORA_CACHE") or user).expanduser() / "data"


def key(*parts: Any) -> str:
    """Covers the code of this package too, so that no entry outlives the rules that made it."""
    code = [file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return _digest([code, *parts])[:32]


def in_memory(build: Build, group: int) -> Dataset:
    files = [BytesIO() for _ in ARRAYS]
    template, stats = build(lambda items: _write(items, *files))
    arrays = [np.frombuffer(f.getvalue(), dtype) for f, dtype in zip(files, ARRAYS.values(), strict=True)]
    digests = [hashlib.sha256(file.getvalue()).hexdigest() for file in files]
    return _dataset(arrays, digests, group, template, stats)


def cached(name: str, build: Build, group: int) -> Dataset:
    """The entry `name`, built first if it is absent, half-written or damaged."""
    from filelock import FileLock

    folder = root() / name
    try:
        if (found := _open(folder, group)) is not None:
            return found
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (found := _open(folder, group)) is None:
                _create(folder, build)
                found = _open(folder, group)
        if found is None:
            raise OSError("what was written did not read back")
        return found
    except OSError as error:
        cure = "Set FNQLORA_CACHE to a writable folder with free space."
        raise UserError(f"The data cache {folder.parent} cannot be written: {error}. {cure}") from None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _write(items: Iterable[tuple[Example, ...]], ids: IO[bytes], mask: IO[bytes], index: IO[bytes]) -> None:
    start = 0
    for item in items:
        for example in item:
            ids.write(example.input_ids.astype(ARRAYS["ids"]).tobytes())
            mask.write(example.mask.tobytes())
            index.write(struct.pack("<3q", start, len(example.mask), np.count_nonzero(example.mask)))
            start += len(example.mask)


def _create(folder: Path, build: Build) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # New files: another process may have the old ones mapped.
    folder.mkdir()
    try:
        with ExitStack() as stack:
            files = [stack.enter_context((folder / name).open("wb")) for name in ARRAYS]
            template, stats = build(lambda items: _write(items, *files))
        digests = [file_digest(folder / name) for name in ARRAYS]
        record = {"digests": digests, "template": template, "stats": asdict(stats)}
        (folder / "entry.json").write_text(json.dumps([_digest(record), record]))  # last: it makes the entry
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _open(folder: Path, group: int) -> Dataset | None:
    try:
        digest, record = json.loads((folder / "entry.json").read_text())
        if digest != _digest(record) or record["digests"] != [file_digest(folder / name) for name in ARRAYS]:
            return None
        arrays: list[np.ndarray] = [np.memmap(folder / name, dtype, "r") for name, dtype in ARRAYS.items()]
    except (OSError, ValueError, TypeError):
        return None
    fields = {
        name: {reason: Tally(*tally) for reason, tally in value.items()} if isinstance(value, dict) else value
        for name, value in record["stats"].items()
    }
    return _dataset(arrays, record["digests"], group, record["template"], Stats(**fields))  # type: ignore


def _dataset(arrays: list[np.ndarray], digests: list[str], group: int, template: str | None, stats: Stats) -> Dataset:
    ids, mask, index = map(np.asarray, arrays)
    store = Store(ids, mask, index.reshape(-1, group, 3), _digest([digests, group]))
    return Dataset(store, np.arange(len(store.index)), template, stats)
