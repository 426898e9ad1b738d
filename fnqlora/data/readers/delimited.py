"""Tables in text, split by commas, semicolons, tabs or bars."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from fnqlora.data.readers import tables
from fnqlora.data.readers.common import CHUNK, PlacedRows, ReadOptions, suffix
from fnqlora.data.readers.text import lines, open_text
from fnqlora.data.rows import MAX_SIZE, TOO_LARGE, BadRow
from fnqlora.errors import UserError

_BROKEN_QUOTE = (
    "a quote is not closed properly. A cell that starts with a quote must end with one: "
    'put the whole cell in double quotes, and write a quote inside it as "".'
)
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_QUOTED_CELL = re.compile(_QUOTED)
_WELL_QUOTED_TABS = re.compile(rf'(?:{_QUOTED}|[^"\t]*)(?:\t(?:{_QUOTED}|[^"\t]*))*')  # a record, by RFC 4180


class Dialect(NamedTuple):
    header: tables.Header
    delimiter: str
    records: list[list[str]]  # the first few
    skipped: int  # lines above the header


class _Record(NamedTuple):
    cells: list[str] | BadRow
    lines: list[str]  # as the file has them


def read(path: Path, options: ReadOptions) -> PlacedRows:
    with open_text(path, options) as file:
        head = file.read(CHUNK)
        delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
        layouts = (dialect_of(head, delimiter, options) for delimiter in delimiters)
        yield from rows(file, path, options, max(layouts, key=lambda dialect: dialect.header))


def dialect_of(head: str, delimiter: str, options: ReadOptions) -> Dialect:
    """How a file that starts with `head` would be read with this delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SIZE))
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    records = []
    starts = [0]
    for cells in itertools.islice(reader, tables.HEADER_WITHIN):
        records.append(cells)
        starts.append(reader.line_num)
    header = tables.find_header(records, options)
    return Dialect(header, delimiter, records, starts[header.position])


def rows(file: IO[str], path: Path, options: ReadOptions, dialect: Dialect) -> PlacedRows:
    if not dialect.records:
        return
    delimiter = dialect.delimiter
    position = dialect.header.position
    tables.note_title(dialect.records[:position], f"line {dialect.skipped + 1}", options)
    first, *others = dialect.records[position] or [""]
    if spaced := bool(others) and first == first.strip() and all(cell[:1] == " " for cell in others):
        options.note(f"the header has a space after each {delimiter!r}, so spaces that start a cell are left out")
    if unquoted := delimiter == "\t" and _is_written_without_quoting(file, dialect):
        options.note("it is written without quoting, so its quotes are text")
    records = _records(_from_header(file, dialect), delimiter, spaced, unquoted)
    if delimiter == "|" and others and not first and not others[-1]:  # a Markdown table, whose cells are padded
        records = map(_unpadded, records)
    placed = _placed(records, path, dialect.skipped + 1)
    yield from tables.rows(placed, path, options, f"Put double quotes around a cell that holds {delimiter!r}.")


def _from_header(file: IO[str], dialect: Dialect) -> Iterator[str]:
    file.seek(0)
    return itertools.islice(lines(file), dialect.skipped, None)


def _records(source: Iterator[str], delimiter: str, spaced: bool = False, unquoted: bool = False) -> Iterator[_Record]:
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line)
        if len(line) > MAX_SIZE:
            raise csv.Error("over the limit")
        return line

    quote = None if unquoted else '"'
    reader = csv.reader(map(take, source), delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)
    while True:
        try:
            cells: list[str] | BadRow = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = BadRow(TOO_LARGE if "limit" in str(error) else _BROKEN_QUOTE)
        yield _Record(cells, taken.copy())
        taken.clear()


def _unpadded(record: _Record) -> _Record:
    if isinstance(record.cells, BadRow):
        return record
    return record._replace(cells=[cell.strip() for cell in record.cells])


def _placed(records: Iterator[_Record], path: Path, start: int) -> PlacedRows:
    """A broken cell that may span lines cannot be skipped, since where the next row starts is unknown."""
    for cells, written in records:
        if isinstance(cells, BadRow):
            if len(written) > 1:
                raise UserError(f"{path}, lines {start} to {start + len(written) - 1}: {cells}")
            if str(cells) == _BROKEN_QUOTE and written[0].count('"') % 2 and next(records, None):
                raise UserError(f"{path}, line {start}: {cells}")
        yield f"line {start}", cells
        start += len(written)


def _is_written_without_quoting(file: IO[str], dialect: Dialect) -> bool:
    """Tabs have two standards: CSV's quoting, and none at all. The second holds where only it gives a table."""
    width = len(dialect.records[dialect.header.position])
    if width < 2 or not _may_be_unquoted(_from_header(file, dialect), width):
        return False
    for cells, written in _records(_from_header(file, dialect), "\t"):
        if isinstance(cells, BadRow) or not _WELL_QUOTED_TABS.fullmatch("".join(written).removesuffix("\n")):
            return True
        if tables.filled(cells) and len(cells) != width:
            return True
    return False


def _may_be_unquoted(source: Iterator[str], width: int) -> bool:
    """Whether each line is a row, and cells start with quotes, but none shows a writer that quotes."""
    found = False
    for number, line in enumerate(filter(str.strip, source)):
        cells = line.removesuffix("\n").split("\t")
        if len(cells) != width:
            return False
        for cell in (cell for cell in cells if cell.startswith('"')):
            if number == 0 or ('""' in cell[1:-1] and _QUOTED_CELL.fullmatch(cell)):
                return False
            found = True
    return found
