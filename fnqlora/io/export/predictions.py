"""Files of rows with a model's replies. One appears only when it is whole, and until then its rows are kept aside."""

import contextlib
import csv
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from fnqlora import checksums, folders
from fnqlora.data.replies import Reply
from fnqlora.data.rows import as_plain, fold, is_list, is_null
from fnqlora.errors import UserError
from fnqlora.io import files

SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # for some readers of lines
_FIRST_LINE = b"Rows that fnqlora has answered so far, for the request "
_ADDED: tuple[str, ...] = ("prediction", "confidence", "reasoning", "tool_calls", "episode")
_ADDED += ("reference", "reference_tool_calls", "correct")


def fields(reply: Reply | None, confidence: float | None = None) -> dict[str, Any]:
    """A reply's reasoning and calls have columns only if some row has them."""
    if reply is None:
        return {"prediction": None}
    parts = {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
    sure = {} if confidence is None else {"confidence": round(confidence, 6)}
    return {"prediction": reply.content} | sure | {name: part for name, part in parts.items() if part}


class Progress:
    """The rows so far, a line each."""

    def __init__(self, file: IO[bytes], as_cells: bool, request: str | None) -> None:
        self._file, self._as_cells = file, as_cells
        self.count = 0
        header = _FIRST_LINE + f"{request}\n".encode()
        file.seek(0)
        end = len(header) if request and file.readline() == header else 0
        for line in file if end else ():
            if not _is_whole(line):
                break
            self.count, end = self.count + 1, end + len(line)
        file.truncate(end)
        file.write(b"" if end else header)

    def add(self, columns: Mapping[Any, Any], added: Mapping[str, Any]) -> None:
        convert = _cell if self._as_cells else lambda value: None if is_null(value) else value
        parts = ({str(name): convert(value) for name, value in part.items()} for part in (columns, added))
        self._file.write(json.dumps(list(parts), default=as_plain).encode() + b"\n")
        self._file.flush()
        self.count += 1

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        self._file.seek(0)
        self._file.readline()
        return map(json.loads, self._file)


@contextlib.contextmanager
def writing(path: Path, request: str | None = None) -> Iterator[Progress]:
    """With a `request`, which tells this work from other, the rows of an attempt that was interrupted are kept."""
    target, delimiter = files.real_path(path), _DELIMITERS.get(path.suffix.lower())
    aside = _aside(target)
    with _locked(aside, path), aside.open("a+b") as file:
        file.seek(0)
        if not _FIRST_LINE.startswith(file.read(len(_FIRST_LINE))):
            raise UserError(f"{aside} exists, and is never overwritten. Move it, or pass another name than {path}.")
        progress = Progress(file, delimiter is not None, request)
        try:
            yield progress
            with whole_file(path) as text:
                _write(progress, text, delimiter)
        except BaseException:
            if not (request and progress.count):
                aside.unlink()
            raise
        aside.unlink()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[str]]:
    """What is written to it appears at `path`, unless the block fails."""
    target = files.real_path(path)
    with files.staging(_aside(target).parent, path) as scratch:
        with (scratch / "rows").open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        _publish(scratch / "rows", path if path.exists() and not path.is_file() else target)


def _aside(target: Path) -> Path:
    """Beside the file, or in the cache if only the file itself can be written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.access(target.parent, os.W_OK) and (target.is_file() or not target.exists()):
        return target.with_name(f"{target.name}.partial")
    (folder := folders.user_cache() / "predictions").mkdir(parents=True, exist_ok=True)
    return folder / f"{checksums.of_json(str(target))[:16]}.partial"


@contextlib.contextmanager
def _locked(aside: Path, path: Path) -> Iterator[None]:
    lock = filelock.FileLock(aside.with_name(f".{aside.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is writing {path}. Wait for it, or pass another name.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def _is_whole(line: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return line.endswith(b"\n") and bool(json.loads(line))
    return False


def _write(progress: Progress, file: IO[str], delimiter: str | None) -> None:
    """A column that has the name of an added one gets `_in_data` after it."""
    columns, seen = dict[str, None](), set[str]()
    for data, more in progress:
        columns |= dict.fromkeys(data)
        seen |= more.keys()
    added = [name for name in _ADDED if name in seen]
    names = {column: column for column in columns}
    for column in (column for column in columns if fold(column) in added):
        while names[column] in columns or fold(names[column]) in added:
            names[column] += "_in_data"
    if delimiter is None:
        for data, more in progress:
            file.write(_json({names[column]: value for column, value in data.items()} | more) + "\n")
        return
    table = csv.writer(file, delimiter=delimiter)
    table.writerow(map(_cell, [*names.values(), *added]))
    table.writerows([*map(data.get, names), *map(more.get, added)] for data, more in progress)


def _publish(whole: Path, target: Path) -> None:
    """An empty file that cannot be replaced, such as a mounted one, is filled."""
    if target.is_file() and target.stat().st_size:
        raise UserError(f"Something else has written {target} meanwhile. Move it, and run the command again.")
    if target.is_file() or not target.exists():
        try:
            return files.publish(whole, target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
                raise
    with whole.open("rb") as source, target.open("wb") as sink:
        shutil.copyfileobj(source, sink)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_plain).translate(_LINE_BREAKS)


def _cell(value: Any) -> str:
    """An apostrophe goes before what a spreadsheet would take for a formula."""
    text = "" if is_null(value) else _json(value) if is_list(value) or isinstance(value, Mapping | bool) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
