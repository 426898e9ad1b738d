"""Pictures that come without a table: in a subfolder for each class, each with a text file, or bare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fnqlora.data.images import pictures
from fnqlora.data.readers.common import PlacedRows, ReadOptions
from fnqlora.data.readers.text import open_text
from fnqlora.data.rows import MAX_SIZE


def is_a_picture(path: Path) -> bool:
    return pictures.looks_like_one(path.name)


def are_captions(texts: Sequence[Path], found: Sequence[Path]) -> bool:
    """Whether each is a text file that is named as a picture is."""
    stems = {path.with_suffix("") for path in found}
    return all(path.suffix.lower() == ".txt" and path.with_suffix("") in stems for path in texts)


def rows(folder: Path, found: Sequence[Path], texts: Sequence[Path], options: ReadOptions) -> PlacedRows:
    """Each has `file_name`, and perhaps `text` or `label`."""
    captions = {path.with_suffix(""): path for path in texts}
    has_classes = not texts and len({path.parent for path in found} - {folder}) > 1
    for path in found:
        name = path.relative_to(folder).as_posix()
        row: dict[str, Any] = {"file_name": f"./{name}" if name.startswith("~") else name}
        row |= {"label": path.parent.name * (path.parent != folder)} if has_classes else {"text": ""} if texts else {}
        if caption := captions.get(path.with_suffix("")):
            with open_text(caption, options) as file:
                row["text"] = file.read(MAX_SIZE + 1).strip()
        yield name, row
