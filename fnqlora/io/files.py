"""Files and folders are written so that a crash leaves the old contents or the new, never a mixture."""

import contextlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fnqlora.errors import UserError

PARTIAL = ".partial-"
NOTES = "fnqlora.json"  # in an export: how it was trained, where its own format has no place for that
_SCRATCH = re.compile(re.escape(PARTIAL) + "[0-9a-f]{8}")
_LOCK, _HOST, _WORK = "lock", "host", "work"  # in a scratch folder
_DAY = 24 * 3600
_ENTRY_POINTS = ("config.json", "adapter_config.json", "model.gguf")  # by which other programs know an output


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
    target = real_path(path)
    with staging(target.parent, path) as folder:
        (folder / target.name).write_text(text, encoding="utf-8", newline="")
        publish(folder / target.name, target)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def real_path(path: Path) -> Path:
    """Where writing to `path` ends up. Renaming onto a link would replace the link."""
    return Path(os.path.realpath(path))


def require_writable(path: Path, argument: str) -> None:
    """Refuse a file or a folder that can be neither written nor made. `argument` is as the message should spell it."""
    target = real_path(path)
    try:
        existing = _nearest_existing(target)
        if existing == target and not target.is_dir():
            os.close(os.open(target, os.O_WRONLY | getattr(os, "O_NONBLOCK", 0)))
        elif not existing.is_dir():
            raise UserError(f"{path} cannot be written, since {existing} is no folder. Pass another {argument}.")
        else:  # Only a trial knows of read-only mounts, quotas and the names that a file system takes.
            with tempfile.TemporaryDirectory(prefix=f"{PARTIAL}trial-", dir=existing) as trial:
                (trial / target.relative_to(existing)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Pass another {argument}.") from error


def require_new_folder(path: Path, argument: str) -> None:
    """Refuse what `new_folder` could not write."""
    if os.path.exists(path) and not _is_empty_folder(path):
        raise UserError(f"{path} exists and is not empty, and is never overwritten. Pass another {argument}.")
    require_writable(path, argument)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose contents appear at `path` unless the block fails. `path` is absent or empty."""
    target = real_path(path)
    with staging_for(path) as folder:
        yield folder
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            publish(folder, target)
        elif _is_empty_folder(target):
            _move_in(folder, target)
        else:
            raise UserError(f"Something else has written to {path} meanwhile. It is never overwritten.")


def staging_for(path: Path) -> contextlib.AbstractContextManager[Path]:
    """`staging` for a folder. If that exists the work is done inside it, since its parent may be on another disk."""
    return staging(_nearest_existing(real_path(path)), path)


@contextlib.contextmanager
def staging(parent: Path, target: Path) -> Iterator[Path]:
    """A scratch folder under `parent` to build `target` in. A failure to write becomes an error that names it.

    Those that killed processes left under `parent` are removed first.
    """
    try:
        _clear_stale(parent)
        with _locked_scratch(parent) as scratch:
            (scratch / _HOST).write_text(socket.gethostname())
            (scratch / _WORK).mkdir()
            yield scratch / _WORK
    except OSError as error:
        raise UserError(f"{target} could not be written: {error}. Check the space and rights there.") from error


def publish(source: Path, target: Path) -> None:
    """Flush a file or a folder to the disk, and then rename it."""
    _flush(source)
    os.replace(source, target)


def publish_into(source: Path, target: Path) -> None:
    """A folder whole, or if `target` holds files, perhaps by now from another process, a file at a time."""
    target = real_path(target)
    if not target.exists():
        with contextlib.suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            return publish(source, target)
    for file in sorted(filter(Path.is_file, source.rglob("*")), key=_is_entry_point):
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        publish(file, target / file.relative_to(source))


def _flush(source: Path) -> None:
    for path in (source, *source.rglob("*")):
        if path.is_file():
            with path.open("r+b") as stream:
                os.fsync(stream.fileno())


def _move_in(source: Path, target: Path) -> None:
    """An existing folder stays itself: it may be a mount point, or where a shell is. Nothing loads it until the end."""
    _flush(source)
    names = [path.name for path in sorted(source.iterdir(), key=_is_entry_point)]
    try:
        for name in names:
            os.replace(source / name, target / name)
    except BaseException:
        for name in names:
            if not (source / name).exists():
                os.replace(target / name, source / name)
        raise


def _is_entry_point(path: Path) -> bool:
    return path.name in _ENTRY_POINTS


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _is_empty_folder(path: Path) -> bool:
    """Scratch folders do not count, nor does what a new file system comes with."""
    try:
        return all(_SCRATCH.fullmatch(name) or name == "lost+found" for name in os.listdir(path))
    except OSError:
        return False


@contextlib.contextmanager
def _locked_scratch(parent: Path) -> Iterator[Path]:
    """The system releases the lock when its process ends, however that happens."""
    while True:
        scratch = parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
        lock = filelock.FileLock(scratch / _LOCK, blocking=False)
        try:
            scratch.mkdir(parents=True)
            with contextlib.suppress(filelock.Timeout, FileNotFoundError):
                lock.acquire()
            if lock.is_locked and (scratch / _LOCK).exists():  # or another process took it for stale in between
                yield scratch
                return
        finally:
            _remove(scratch, lock)


def _clear_stale(parent: Path) -> None:
    for scratch in parent.glob(f"{PARTIAL}*"):
        if _SCRATCH.fullmatch(scratch.name) and scratch.is_dir() and not scratch.is_symlink():
            with contextlib.suppress(OSError):  # It is locked, or another user's.
                if not _is_recent_on_another_host(scratch):
                    lock = filelock.FileLock(scratch / _LOCK, blocking=False)
                    lock.acquire()
                    _remove(scratch, lock)


def _is_recent_on_another_host(scratch: Path) -> bool:
    """Some shared file systems keep each machine's locks to itself."""
    host = scratch / _HOST
    return host.exists() and host.read_text() != socket.gethostname() and time.time() - host.stat().st_mtime < _DAY


def _remove(scratch: Path, lock: filelock.BaseFileLock) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    lock.release()
    shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps the lock's file, and so the folder, while that is open.
