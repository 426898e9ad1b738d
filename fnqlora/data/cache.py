"""Examples on disk: written once under a lock, checked against their hashes, and memory-mapped."""

import errno
import functools
import hashlib
import json
import os
import shutil
import struct
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from fnqlora import checksums, folders
from fnqlora.data.dataset import Dataset, Example, KeptRow, Store
from fnqlora.data.images import stored
from fnqlora.data.images.processor import Processed, Processor
from fnqlora.data.images.stored import Watched
from fnqlora.data.stats import TALLIED, Stats, Tally
from fnqlora.errors import UserError, warn

ARRAYS = {"ids": "<i4", "mask": "?", "index": "<i8", "keys": "<u8"}
_USUAL_GIB = 20


class Entry(NamedTuple):
    item: Sequence[Example]
    extras: Sequence[float]
    row: KeptRow | None = None
    key: int | None = None  # a hash of the row's content, if the tokens are not all of that
    images: Sequence[Processed] = ()


Entries = Iterable[Entry | Watched]


class Form(NamedTuple):
    """What all entries have."""

    group: int  # the number of examples in an item
    extras: Sequence[str]  # the names of the further columns
    rows: bool = False
    prompts: bool = False  # Only then is the result of training a matter of the rows too.
    processor: Processor | None = None  # of its images
    folders: Sequence[str] = ()  # that their paths were relative to

    @property
    def arrays(self) -> dict[str, str]:
        rows = {"rows": "u1", "row_ends": "<i8"} if self.rows else {}
        return ARRAYS | ({"extras": "<f4"} if self.extras else {}) | rows | stored.ARRAYS


def hash_of(content: bytes) -> int:
    """Runs are split by these, so it must never change."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def root() -> Path:
    return Path(os.environ.get("FNQLORA_CACHE") or folders.user_cache()).expanduser() / "data"


def key(*parts: Any) -> str:
    """Covers the code of this package too, so that no entry outlives the rules that made it."""
    code = [checksums.of_file(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return checksums.of_json([code, *parts])[:32]


def in_memory(entries: Entries, form: Form, stats: Stats) -> Dataset:
    """`stats` need be complete only once `entries` is exhausted."""
    files = {name: BytesIO() for name in form.arrays}
    _write(entries, files)
    contents = {name: file.getvalue() for name, file in files.items()}
    arrays = {name: np.frombuffer(contents[name], dtype) for name, dtype in form.arrays.items()}
    digests = [checksums.of_bytes([content]) for content in contents.values()]
    return _dataset(arrays, digests, form, stats, lambda name, start, stop: contents[name][start:stop])


def of_examples(
    examples: Sequence[Example],
    rows: Dataset,
    items: Sequence[int],
    extras: Mapping[str, Sequence[float]] | None = None,
) -> Dataset:
    """Each was made from one of the `items` of `rows`, and has that one's images."""
    columns = extras or {}
    entries = (Entry([example], [values[i] for values in columns.values()]) for i, example in enumerate(examples))
    made = in_memory(entries, Form(1, tuple(columns)), Stats())
    return replace(made, find_images=lambda position: rows.images(items[position]))


def cached(name: str, make: Callable[[], tuple[Entries, Stats]], form: Form) -> Dataset:
    """Likewise, under `name`. Entries are made only if that is absent, half-written, damaged or out of date."""
    folder, most = root() / name, limit()
    try:
        if (found := _open(folder, form)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if (found := _open(folder, form)) is None:
                    _create(folder, *make(), form)
                    found = _open(folder, form)
        if found is None:
            raise OSError("what was written did not read back, or an image changed meanwhile")
        with suppress(OSError):  # A cache that is read-only still serves.
            os.utime(folder)
            _evict(folder, most)
        return found
    except OSError as error:
        fault = f"The data cache {folder.parent} cannot be written: {error}."
        cure = "Set FNQLORA_CACHE to a writable folder with free space."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(f"{fault} {cure}") from None
    warn(f"{fault} The examples stay in memory. {cure}")
    entries, stats = make()
    return in_memory(entries, form, stats)


def limit() -> float:
    """In bytes, for examples, and again for images' features."""
    text = os.environ.get("FNQLORA_CACHE_GB") or str(_USUAL_GIB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise UserError(f"FNQLORA_CACHE_GB is {text!r}. Set it to the data cache's size in GiB, such as {_USUAL_GIB}.")


def _evict(in_use: Path, limit: float) -> None:
    """The entries used longest ago go first. A process that has one of them mapped keeps its pages."""
    entries = sorted(in_use.parent.glob("[0-9a-f]" * 32 + "/"), key=lambda entry: entry.stat().st_mtime_ns)
    sizes = {entry: sum(file.stat().st_size for file in entry.iterdir()) for entry in entries}
    total = sum(sizes.values())
    for entry in entries:
        if total > limit and entry != in_use:
            with suppress(Timeout), FileLock(entry.with_suffix(".lock"), blocking=False):  # unless it is being built
                shutil.rmtree(entry)
                total -= sizes[entry]


def _write(entries: Entries, files: Mapping[str, IO[bytes]]) -> None:
    start = count = 0
    for entry in entries:
        if isinstance(entry, Watched):
            stored.watch(files, entry)
            continue
        item, values, row, of_content, images = entry
        if images:
            stored.write(files, count, images)
        count += 1
        shown = "".join(image.digest for image in images).encode()
        of_tokens = hash_of(item[0].input_ids.astype(ARRAYS["ids"]).tobytes() + shown)
        files["keys"].write(struct.pack("<2Q", of_tokens if of_content is None else of_content, of_tokens))
        for ids, mask in item:
            files["ids"].write(ids.astype(ARRAYS["ids"]).tobytes())
            files["mask"].write(mask.tobytes())
            files["index"].write(struct.pack("<3q", start, len(mask), np.count_nonzero(mask)))
            start += len(mask)
        if values:
            files["extras"].write(struct.pack(f"<{len(values)}f", *values))
        if row:
            files["rows"].write(row.to_bytes())
            files["row_ends"].write(struct.pack("<q", files["rows"].tell()))


def _create(folder: Path, entries: Entries, stats: Stats, form: Form) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # New files: another process may have the old ones mapped.
    folder.mkdir()
    try:
        with ExitStack() as stack:
            _write(entries, {name: stack.enter_context((folder / name).open("wb")) for name in form.arrays})
        record: dict[str, Any] = {
            "digests": [checksums.of_file(folder / name) for name in form.arrays],
            "stats": asdict(stats),
        }
        record["folders"] = list(form.folders) if (folder / "watched").stat().st_size else None
        (folder / "entry.json").write_text(json.dumps([checksums.of_json(record), record]))  # last of all
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _open(folder: Path, form: Form) -> Dataset | None:
    try:
        digest, record = json.loads((folder / "entry.json").read_text())
        digests = [checksums.of_file(folder / name) for name in form.arrays]
        if digest != checksums.of_json(record) or record["digests"] != digests:
            return None
        with (folder / "watched").open("rb") as watched:
            if record["folders"] not in (None, list(form.folders)) or not stored.are_unchanged(watched):
                return None
        arrays = {name: _mapped(folder / name, dtype) for name, dtype in form.arrays.items()}
        opened = _Opened(folder, ["images", "image_bytes"] if len(arrays["images"]) else [])
    except (OSError, ValueError, TypeError):
        return None
    fields = {
        name: {reason: Tally(*tally) for reason, tally in value.items()} if name in TALLIED else value
        for name, value in record["stats"].items()
    }
    return _dataset(arrays, digests, form, Stats(**fields), opened.read)  # type: ignore


def _mapped(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


class _Opened:
    """Some of an entry's files, which stay readable even if the entry is evicted."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._descriptors = {name: os.open(folder / name, os.O_RDONLY) for name in names}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return os.pread(self._descriptors[name], stop - start, start)


def _dataset(
    arrays: Mapping[str, np.ndarray], digests: list[str], form: Form, stats: Stats, read_bytes: stored.ReadBytes
) -> Dataset:
    index = arrays["index"].reshape(-1, form.group, 3)
    columns = {name: arrays["extras"][i :: len(form.extras)] for i, name in enumerate(form.extras)}
    rows = (arrays["rows"], arrays["row_ends"]) if form.rows else None
    by_name, sizes = dict(zip(form.arrays, digests, strict=True)), stored.sizes(arrays["image_index"], len(index))
    trained_on = ["ids", "mask", "index", "extras", *["rows", "row_ends"] * form.prompts]
    trained_on += [] if sizes is None else ["image_keys"]
    digest = checksums.of_json([[by_name[name] for name in by_name if name in trained_on], form.group, *form.extras])
    keys = arrays["keys"].reshape(-1, 2)
    store = Store(
        arrays["ids"], arrays["mask"], index, keys, digest, columns, rows, form.prompts, sizes, by_name["images"]
    )
    dataset = Dataset(store, np.arange(len(index)), stats.template_source, stats, sources=stats.sources)
    if sizes is None or form.processor is None:
        return dataset
    return replace(
        dataset, find_images=functools.partial(stored.read, arrays["image_index"], read_bytes, form.processor)
    )
