"""Pictures that come without a table: in a subfolder for each class, each with a text file, or bare."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fnqlora.data.images import pictures
from fnqlora.data.readers.common import PlacedRows, ReadOptions
from fnqlora.data.readers.text import open_text
from fnqlora.data.rows import MAX_SIZE


def is_a_picture(path: Path) -> bool:
    return pictures.looks_like_one(path.name) or (not path.suffix and pictures.is_a_file(path.name, path.parent))


def linked(folder: Path) -> Iterator[Path]:
    """The files in subfolders that are links, as a class's may be."""
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() and path.is_dir():
            yield from sorted(filter(Path.is_file, path.rglob("*")))


def captions(texts: Sequence[Path], found: Sequence[Path]) -> dict[Path, Path] | None:
    """By picture, if each of `texts` is named as one is: a.txt or a.png.txt."""
    by_stem = {path.with_suffix(""): path for path in texts if path.suffix.lower() == ".txt"}
    paired = {path: text for path in found if (text := by_stem.get(path) or by_stem.get(path.with_suffix("")))}
    return paired if set(paired.values()) == set(texts) else None


def rows(folder: Path, found: Sequence[Path], texts: Mapping[Path, Path], options: ReadOptions) -> PlacedRows:
    """Each has `file_name`, and perhaps `text` or `label`. The classes are the first subfolders that differ."""
    top = Path(os.path.commonpath([path.parent for path in found]))
    has_classes = len({path.relative_to(top).parts[0] for path in found if path.parent != top}) > 1
    for path in found:
        name = path.relative_to(folder).as_posix()
        row: dict[str, Any] = {"file_name": f"./{name}" if name.startswith("~") else name}
        if path in texts:
            with open_text(texts[path], options) as file:
                row["text"] = file.read(MAX_SIZE + 1).strip()
        elif texts:
            row["text"] = ""
        elif has_classes:
            row["label"] = "".join(path.parent.relative_to(top).parts[:1])
        yield name, row
