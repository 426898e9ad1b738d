"""Claiming a run's folder: never one that holds something else, and never from two processes."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.sharding import world

_LOCK = ".lock"


@contextlib.contextmanager
def claim(out: str | None, resume: bool, label: str, marker: str) -> Iterator[Path]:
    """Rank 0 locks the folder. It must be empty, or with `resume` hold the file `marker`."""
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(_locked(out, resume, label, marker)) if world.rank() == 0 else None
        yield world.from_first(path)


@contextlib.contextmanager
def _locked(out: str | None, resume: bool, label: str, marker: str) -> Iterator[Path]:
    try:
        path = Path(out) if out else _new_folder(label)
        if path.is_dir() and not (path / marker).exists() and _contents(path):
            raise UserError(f"{path} holds other files, and is never overwritten. Pass another --out.")
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / _LOCK, blocking=False)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {out}. Wait for it, or pass another --out.") from None
    except OSError as error:
        raise UserError(f"The run's folder cannot be made: {error}. Pass another --out.") from error
    try:
        if not resume and _contents(path):
            raise UserError(f"{path} holds another run. Pass --resume to continue it, or another --out.")
        yield path
    finally:
        unused = not _contents(path)
        lock.release()
        if unused:  # bad input leaves nothing behind
            with contextlib.suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def _contents(path: Path) -> list[Path]:
    return [p for p in path.iterdir() if p.name != _LOCK and not p.name.startswith(files.PARTIAL)]


def _new_folder(label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{Path(label).name}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
