"""Bytes to text. Nothing is guessed: a file is as its byte-order mark says, or as the user says, or else UTF-8."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fnqlora.data.readers.common import CHUNK, ReadOptions, open_bytes
from fnqlora.data.rows import MAX_SIZE
from fnqlora.errors import UserError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` calls the byte-order marks
_LIKELY = (
    "`encoding='cp1252'` for Western Europe, cp1250 for Central Europe, cp1251 for Cyrillic, cp1253 for Greek, "
    "cp1254 for Turkish, cp1257 for the Baltic, cp932 for Japanese, gb18030 for Chinese or cp949 for Korean"
)


@contextlib.contextmanager
def open_text(path: Path, options: ReadOptions) -> Iterator[IO[str]]:
    """CRLF reads as LF, inside quoted cells too.

    A byte that does not decode refuses the file. Only if the user has said that it is UTF-8 is the fault that of one
    row, in which the byte reads as a lone surrogate.
    """
    with open_bytes(path) as raw:
        mark = json.detect_encoding(raw.read(4))
    named = options.encoding and codecs.lookup(options.encoding).name.removesuffix("-sig")
    encoding = mark if mark in _MARKED else named or "utf-8"
    if named and not named.startswith(encoding.removesuffix("-sig")):
        options.note(f"read as {_spelled(encoding)}, as its byte-order mark says, and not as {options.encoding}")
    errors = "surrogateescape" if named == "utf-8" == encoding.removesuffix("-sig") else "strict"
    try:
        with io.TextIOWrapper(open_bytes(path), encoding, errors) as file:
            if "\0" in file.read(256):
                cure = "Remove them, or if it is UTF-16 with no byte-order mark, pass `encoding='utf-16-le'`."
                raise UserError(f"{path} holds NUL bytes. {cure}")
            file.seek(0)
            yield file
    except UnicodeDecodeError:
        raise _undecodable(path, encoding, bool(named)) from None


def lines(file: IO[str], limit: int = MAX_SIZE) -> Iterator[str]:
    """An oversized line is cut to just over the limit, so that it is never held whole."""
    while line := file.readline(limit + 1):
        yield line.removeprefix("\ufeff")  # Files that were joined keep their byte-order marks.
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)


def _undecodable(path: Path, encoding: str, named: bool) -> UserError:
    fault = f"{path}, line {_first_broken_line(path, encoding)}: this is not {_spelled(encoding)}."
    if encoding in ("utf-16", "utf-32"):
        return UserError(f"{fault} The file is damaged, so save or copy it again.")
    mend = "" if named else " If it is UTF-8 with a few broken bytes, `encoding='utf-8'` finds their rows."
    if encoding == "utf-8-sig":
        return UserError(f"{fault} The file's byte-order mark says that it is, so mend the line.{mend}")
    return UserError(f"{fault} Save the file as UTF-8, or name its encoding: {_LIKELY}.{mend}")


def _first_broken_line(path: Path, encoding: str) -> int:
    """Where replacing the bytes that do not decode, and dropping them, first give different text."""
    number = 1
    with (
        io.TextIOWrapper(open_bytes(path), encoding, "replace") as replaced,
        io.TextIOWrapper(open_bytes(path), encoding, "ignore") as dropped,
    ):
        while (piece := replaced.readline(CHUNK)) and piece == dropped.readline(CHUNK):
            number += piece.endswith("\n")
    return number


def _spelled(encoding: str) -> str:
    return encoding.removesuffix("-sig").replace("utf", "UTF")
