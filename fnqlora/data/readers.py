"""Files to rows, streamed. A reader yields `(place, row)`, and a `BadRow` for a row that it can read past."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from fnqlora.data.rows import MAX_SIZE, SURROGATE, TOO_DEEP, TOO_LARGE, BadRow, fold
from fnqlora.errors import UserError

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
}
CHUNK = 1 << 18
HEADER_WITHIN = 12  # lines

Rows = Iterator[tuple[str, Any]]
Note = Callable[[str], None]


class Passage(NamedTuple):
    """A document, or a piece of one that the next passage continues."""

    text: str
    last: bool = True


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, columns: Collection[str], note: Note) -> Rows:
    """The rows of a file. `columns` are names to look for in a table's header."""
    try:
        if FORMATS[suffix(path)] == "parquet":
            yield from _parquet(path)
            return
        # Universal newlines: CRLF reads as LF, inside quoted cells too.
        with io.TextIOWrapper(_open(path), _encoding(path, note), errors="surrogateescape") as file:
            match FORMATS[suffix(path)]:
                case "json":
                    yield from _json(file, path)
                case "table":
                    yield from _table(file, path, columns, note)
                case "text":
                    yield from _passages(file, path)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} cannot be read: {error}. Save or copy it again.") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _encoding(path: Path, note: Note) -> str:
    with _open(path) as file:
        head = file.read(1024)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head:
        raise UserError(f"{path} holds NUL bytes: is it UTF-16 with no byte-order mark? Save it as UTF-8 text.")
    # A few broken bytes in UTF-8 are bad rows: to read the whole file as Windows-1252 would garble the rest.
    broken = wide = 0
    with io.TextIOWrapper(_open(path), "utf-8", errors="surrogateescape") as text:
        while chunk := text.read(CHUNK):
            if not chunk.isascii():
                broken += len(SURROGATE.findall(chunk))
                wide += len(chunk) - len(chunk.encode("ascii", "ignore"))
    if 2 * broken <= wide or head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    note("not UTF-8, so read as Windows-1252")
    return "cp1252"


def _lines(file: IO[str]) -> Iterator[str]:
    """Lines, of which an oversized one is cut to just over the limit, so that it is never held whole."""
    while line := file.readline(MAX_SIZE + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)


def _json(file: IO[str], path: Path) -> Rows:
    """JSON Lines or a JSON document, told apart by the content."""
    first = next((line.strip() for line in _lines(file) if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first.endswith(("{", "[", ",")):
        yield from _json_document(file, path)
        return
    for number, line in enumerate(_lines(file), 1):
        if text := line.lstrip("\ufeff").strip():  # Files joined with cat keep their byte-order marks.
            try:
                row = json.loads(text) if len(line) <= MAX_SIZE else BadRow(TOO_LARGE)
            except (ValueError, RecursionError) as error:
                row = BadRow(_json_fault(error))
            yield f"line {number}", row


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')}). Mend it."
    return TOO_DEEP if isinstance(error, RecursionError) else f"broken JSON ({error})."


def _json_document(file: IO[str], path: Path) -> Rows:
    """The values of an array, or values that follow one another, decoded from a sliding buffer."""
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    buffer, start, line, in_array = "", 0, 1, False
    while True:
        if len(buffer) - start <= MAX_SIZE and (more := file.read(2 * MAX_SIZE)):
            buffer, start = buffer[start:] + more, 0
        if start == len(buffer):
            break
        end = cast(re.Match[str], gap.match(buffer, start)).end()
        if end == start and buffer[start] == "[]"[in_array]:
            in_array, end = not in_array, start + 1
        elif end == start:
            try:
                row, end = decode(buffer, start)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", start)
                ran_out = len(buffer) - at < 16 or "Unterminated" in str(error)
                if ran_out and len(buffer) - start > MAX_SIZE:
                    raise UserError(f"{path}, line {line}: {TOO_LARGE}") from None
                line += buffer.count("\n", start, at)
                raise UserError(f"{path}, line {line}: {_json_fault(error)}") from None
            yield f"line {line}", row
        line += buffer.count("\n", start, end)
        start = end
    if in_array:
        raise UserError(f"{path}, line {line}: broken JSON (the array is never closed). Is the file whole?")


def _find_header(lines: list[str], columns: Collection[str], usual: str) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names, and failing that the most cells."""

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        index, delimiter = candidate
        cells = [fold(cell) for cell in next(csv.reader([lines[index][:CHUNK]], delimiter=delimiter), [])]
        known = len({cell.strip('"') for cell in cells}.intersection(columns))
        return known, min(sum(map(bool, cells)), 2)

    return max(itertools.product(range(len(lines)), usual + ",;\t|"), key=score)


def _table(file: IO[str], path: Path, columns: Collection[str], note: Note) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SIZE))
    lines = _lines(file)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(head, columns, "\t" if suffix(path) == ".tsv" else ",")
    if any(line.strip() for line in head[:skipped]):
        note(f"the header is on line {skipped + 1}, and what stands above it is left out")
    first, *others = head[skipped].split(delimiter)
    if spaced := bool(others) and first == first.strip() and all(cell[:1] == " " for cell in others):
        note(f"the header has a space after each {delimiter!r}, so spaces that start a cell are left out")
    records = _records(itertools.chain(head[skipped:], lines), delimiter, spaced, skipped)
    place, header = next(records, ("line 1", []))
    if isinstance(header, BadRow):
        raise UserError(f"{path}, {place}: {header}")
    names = [fold(name).strip('"') for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, {place}: the header has {twice[0]!r} twice. Rename one.")
    for place, cells in records:
        if isinstance(cells, BadRow):
            yield place, cells
        elif cells == header:
            note("a repeated header is left out")
        elif any(cell.strip() for cell in cells[len(names) :]):
            fault = f"{len(cells)} cells under a header of {len(names)}"
            yield place, BadRow(f"{fault}. Put double quotes around a cell that holds {delimiter!r}.")
        else:
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _records(
    lines: Iterator[str], delimiter: str, spaced: bool, skipped: int
) -> Iterator[tuple[str, list[str] | BadRow]]:
    """The cells of each record that is not blank, with the line where it starts."""

    def within_limit(line: str) -> str:
        if len(line) > MAX_SIZE:
            raise csv.Error("over the limit")
        return line

    reader = csv.reader(map(within_limit, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        start = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            skipped += str(error) == "over the limit"  # The reader did not count that line.
            end = skipped + reader.line_num
            cure = 'Put the whole cell in double quotes, and write a quote inside it as "".'
            fault = TOO_LARGE if "limit" in str(error) else f"a quote is not closed properly. {cure}"
            yield f"line {start}" if end <= start else f"lines {start} to {end}", BadRow(fault)
        else:
            if any(cell.strip() for cell in cells):
                yield f"line {start}", cells


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the keys of all the others, as nulls: in a tool's arguments too."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {name: clean(cell) for name, cell in row.items()}


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", from_arrow(row)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _passages(file: IO[str], path: Path) -> Rows:
    """One document, in pieces that end between two words, where tokenizers split too."""
    line, text = 1, file.read(CHUNK)
    while text:
        while (more := file.read(CHUNK)).isspace():
            text += more
        words = re.match(r"(?s).*\S(?= \S)", text) if more else None
        piece = words[0] if words else text
        if broken := SURROGATE.search(piece):
            at = line + piece.count("\n", 0, broken.start())
            raise UserError(f"{path}, line {at}: a broken character. Save the file as UTF-8.")
        yield f"line {line}", Passage(piece, last=not more)
        line, text = line + piece.count("\n"), text[len(piece) :] + more
