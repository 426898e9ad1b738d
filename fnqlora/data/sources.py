"""What the user names (files, folders, a hub dataset, a list of dicts) as sources of rows."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora import checksums
from fnqlora.data.readers import FORMATS, Note, Rows, from_arrow, read, suffix
from fnqlora.errors import UserError

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")
KINDS = f"{', '.join(FORMATS)}, each also with .gz"


class Source(NamedTuple):
    name: str
    digest: str | None  # of the content; None for rows in memory, which are not cached
    read: Callable[[Collection[str], Note], Rows]


def resolve(source: Any) -> list[Source]:
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UserError(f"Data is a path, several paths or a list of dicts, not {type(source).__name__}.")
    items = list(source)
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [found for item in items for found in _named(os.fspath(item))]
    return [Source("the list", None, lambda *_: _numbered(items))]


def _numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _named(name: str) -> list[Source]:
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return [_file(file) for file in _folder(path)]
    if os.path.isfile(path):
        return [_file(path)]
    if os.path.isdir(path.parent):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1)
        hint = f"Did you mean {path.parent / near[0]}?" if near else "Check the path."
        raise UserError(f"There is no data file or folder {name!r}. {hint}")
    if suffix(path) not in FORMATS and (match := HUB_NAME.fullmatch(name)):
        return [_hub(name, match["name"], match["subset"], match["split"] or "train")]
    raise UserError(f"There is no data file or folder {name!r}. Check the path.")


def _folder(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if suffix(path) in FORMATS
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise UserError(f"The folder {folder} holds no data file ({KINDS}).")
    texts = [path for path in files if suffix(path) == ".txt"]
    if 0 < len(texts) < len(files):  # more likely a README or a licence than data
        raise UserError(f"The folder {folder} holds both rows and plain text ({texts[0]}). Name the files.")
    return files


def _file(path: Path) -> Source:
    if suffix(path) not in FORMATS:
        raise UserError(f"{path} is not a kind of file that can be read. Save it as one of {KINDS}.")
    try:
        return Source(str(path), checksums.of_file(path) + suffix(path), partial(read, path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _hub(given: str, name: str, subset: str | None, split: str) -> Source:
    try:
        import datasets
    except ImportError:
        cure = "To read it as a hub dataset, install the extra: pip install 'fnqlora[datasets]'"
        raise UserError(f"There is no data file or folder {given!r}. {cure}") from None
    try:
        table = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The library's errors share no base class.
        raise UserError(
            f"{given!r} is no file or folder, and did not load as a hub dataset: {error}\n"
            "Write owner/name[:subset][@split], and log in with `hf auth login` if the dataset is gated."
        ) from None
    labels = {name: f.names for name, f in table.features.items() if isinstance(f, datasets.ClassLabel)}

    def named(row: dict[str, Any]) -> dict[str, Any]:
        return from_arrow(row) | {name: dict(enumerate(names)).get(row[name]) for name, names in labels.items()}

    digests = [checksums.of_file(Path(file["filename"])) for file in table.cache_files]
    return Source(given, f"{digests}@{split}" if digests else None, lambda *_: _numbered(map(named, table)))
