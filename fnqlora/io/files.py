"""Small files. They are written so that a crash leaves the old contents or the new, never a mixture."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnqlora.errors import UserError

PARTIAL = ".partial-"
NOTES = "fnqlora.json"  # in an export: how it was trained, where its own format has no place for that


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore the file.")
    return value


def read_notes(folder: Path) -> dict[str, Any]:
    return read_json(folder / NOTES) if (folder / NOTES).exists() else {}


def write_text(path: Path, text: str) -> None:
    with staging(path.parent, path) as folder:
        (folder / path.name).write_text(text, encoding="utf-8", newline="")
        publish(folder / path.name, path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def staging(parent: Path, target: Path) -> Iterator[Path]:
    """A scratch folder in `parent` to build `target` in. A failure to write becomes an error that names it."""
    folder = parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        raise UserError(f"{target} could not be written: {error}. Check the space and rights there.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(source: Path, target: Path) -> None:
    """Flush a file or a folder to the disk, and then rename it."""
    for path in (source, *source.rglob("*")):
        if path.is_file():
            with path.open("r+b") as stream:
                os.fsync(stream.fileno())
    os.replace(source, target)


def publish_into(source: Path, target: Path) -> None:
    """A folder whole, or if `target` holds files, perhaps by now from another process, a file at a time."""
    if not target.exists():
        with contextlib.suppress(OSError):
            return publish(source, target)
    for file in [path for path in source.rglob("*") if path.is_file()]:
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        publish(file, target / file.relative_to(source))
