"""A `.txt` file: one document, unless it turns out to hold rows."""

import contextlib
import re
from pathlib import Path
from typing import IO

from fnqlora.data.readers import delimited, json_rows
from fnqlora.data.readers.common import CHUNK, PlacedRows, ReadOptions
from fnqlora.data.readers.text import open_text
from fnqlora.data.rows import JSON, MAX_SIZE, SURROGATE, Passage, fold
from fnqlora.errors import UserError

_BETWEEN_WORDS = re.compile(r"(?s).*\S(?= \S)")  # where tokenizers split too
_BETWEEN_LINES = re.compile(r"(?s).*\S\s+(?=\S)")  # for scripts that have no spaces


def read(path: Path, options: ReadOptions) -> PlacedRows:
    with open_text(path, options) as file:
        head = file.read(2**16)
        is_json = head.lstrip().startswith(("[", "{")) and _starts_with_a_row(head + file.read(MAX_SIZE), options)
        file.seek(0)
        if len(options.headers) == 1 and tuple(options.headers[0]) == ("text",):  # The user has said what it is.
            yield from _passages(file, path)
        elif is_json:
            options.note("read as JSON. To learn it as one document, pass `shape='text'`")
            yield from json_rows.rows(file, path, options)
        elif dialect := _table(head, options):
            options.note("read as a table. To learn it as one document, pass `shape='text'`")
            yield from delimited.rows(file, path, options, dialect)
        elif _has_columns(head):
            raise UserError(
                f"{path} looks like a table with tabs, whose header fits no known shape. Name its columns with "
                "`prompt` and `completion`, or pass `shape='text'` to learn it as one document."
            )
        else:
            yield from _passages(file, path)


def _starts_with_a_row(head: str, options: ReadOptions) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        first, _ = JSON.raw_decode(head.lstrip("[ \t\n"))
        if json_rows.is_message(first, options):
            return head.lstrip().startswith("[")
        return isinstance(first, dict) and bool(options.fit(set(map(fold, first))))
    return False


def _table(head: str, options: ReadOptions) -> delimited.Dialect | None:
    """Prose has commas too, so with those the first line must name two of a shape's columns."""
    for delimiter in "\t,;|":
        dialect = delimited.dialect_of(head, delimiter, options)
        if dialect.header.fit == 2 and (delimiter == "\t" or len(options.fit([*map(fold, dialect.records[0])])) > 1):
            return dialect
    return None


def _has_columns(head: str) -> bool:
    first = [line.split("\t") for line in head.strip("\n").split("\n")[:5]]
    return len(first) > 1 and len(first[0]) > 1 and all(first[0]) and len(set(map(len, first))) == 1


def _passages(file: IO[str], path: Path) -> PlacedRows:
    """One document, in pieces that end between two words."""
    line, text = 1, file.read(CHUNK)
    while text:
        while (more := file.read(CHUNK)).isspace() and len(text) <= MAX_SIZE:
            text += more
        found = _BETWEEN_WORDS.match(text) if more else None
        if more and not found and len(text) > MAX_SIZE and not (found := _BETWEEN_LINES.match(text)):
            raise UserError(f"{path}, line {line}: over {MAX_SIZE:,} characters have no word break. Is it text?")
        if more and not found:
            text += more
            continue
        piece = found[0] if found else text
        if broken := SURROGATE.search(piece):
            at = line + piece.count("\n", 0, broken.start())
            raise UserError(f"{path}, line {at}: a broken character. Mend it, or pass the file's true `encoding`.")
        yield f"line {line}", Passage(piece, last=not more)
        line, text = line + piece.count("\n"), text[len(piece) :] + more
