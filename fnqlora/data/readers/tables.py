"""From the records of a table, wherever it is stored, to rows: which record is the header, and which are data."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora.data.readers.common import PlacedRows, ReadOptions
from fnqlora.data.rows import BadRow, ColumnName, fold
from fnqlora.errors import UserError

HEADER_WITHIN = 30  # records
_LONGEST_NAME = 200
_NAME = re.compile(r"[\w-]+( [\w-]+){0,2}")
_RULE = re.compile(r":?-{3,}:?")  # as under a Markdown table's header

Cells = Sequence[Any]  # of a record


class Header(NamedTuple):
    """The better of two is the greater."""

    fit: int  # 2 if it has a shape's columns and more than one cell, 1 if its only cell is a shape's, else 0
    likeness: tuple[bool, bool]  # failing that, for the message: whether it has a known name, and several cells
    earliness: int

    @property
    def position(self) -> int:
        return -self.earliness


def find_header(records: Sequence[Cells], options: ReadOptions) -> Header:
    """The first record that names a shape's columns, unless those above it are a table already."""
    found, widths = [], [len(filled(record)) for record in records]
    for position, record in enumerate(records):
        above = widths[max(0, position - 2) : position]
        names, several = names_of(record), widths[position] > 1
        asked_for = len(options.headers) == 1 and len(options.fit(names)) > 1
        if widths[position] and (asked_for or len(above) < 2 or min(above) < widths[position]):
            known = any(name in needs for needs in options.headers for name in names)
            fit = 1 + several if options.fit(names) else 0
            found.append(Header(fit, (known or bool(fit), several), -position))
    return max(found, default=Header(0, (False, False), 0))


def note_title(above: Iterable[Cells], place: str, options: ReadOptions) -> None:
    if title := [" ".join(map(str, cells)) for record in above if (cells := filled(record))]:
        options.note(f"the header is on {place}, and what stands above it is left out: {' / '.join(title)!r:.100}")


def rows(records: PlacedRows, path: Path, options: ReadOptions, cure: str) -> PlacedRows:
    """The first of `records` is the header. `cure` is for a record that has too many cells."""
    records = ((place, cells) for place, cells in records if isinstance(cells, BadRow) or filled(cells))
    place, header = next(records, ("", []))
    if isinstance(header, BadRow):
        raise UserError(f"{path}, {place}: {header}")
    spellings = enumerate(zip(names_of(header), header, strict=True), 1)
    names = [ColumnName(name or f"column {number}", str(cell)) for number, (name, cell) in spellings]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path}, {place}: the header has {twice[0]!r} twice. Rename one.")
    header_names = filled(names_of(header))
    needs = set(options.fit(header_names) if len(options.fit(header_names)) > 1 else header_names)

    for number, (place, cells) in enumerate(records):
        if isinstance(cells, BadRow):
            yield place, cells
            continue
        as_names = filled(names_of(cells)) if len(header_names) > 1 else []
        if cells == header or as_names == header_names:
            options.note("a repeated header is left out")
        elif needs.issubset(as_names) and all(name in header_names or _NAME.fullmatch(name) for name in as_names):
            raise UserError(f"{path}, {place}: this is a second header, with other columns. Save each table as a file.")
        elif number == 0 and len(as_names) == len(header_names) and all(map(_RULE.fullmatch, as_names)):
            options.note("the line of dashes under the header is left out")
        elif filled(cells[len(names) :]):
            yield place, BadRow(f"{len(cells)} cells under a header of {len(names)}. {cure}")
        else:
            yield place, dict(zip(names, cells, strict=False))


def filled(cells: Cells) -> list[Any]:
    return [cell for cell in cells if not isinstance(cell, str) or cell.strip()]


def names_of(cells: Cells) -> list[str]:
    return [fold(str(cell)[:_LONGEST_NAME]).strip('"') for cell in cells]
