"""Excel's `.xlsx`: which sheet holds the table, and which of its rows and columns are data."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora.data import verdicts
from fnqlora.data.images.columns import OF_IMAGES
from fnqlora.data.readers import sheet, sheet_layout, tables
from fnqlora.data.readers.common import PlacedRows, ReadOptions, open_bytes
from fnqlora.data.readers.sheet import SheetRow
from fnqlora.data.rows import Unreadable
from fnqlora.errors import UserError

_UNHIDE = "unhide them, and save the workbook"


class _Table(NamedTuple):
    worksheet: Any
    layout: sheet_layout.SheetLayout
    head: list[SheetRow]  # the first visible rows
    header: tables.Header

    @property
    def has_rows(self) -> bool:
        return any(row.cells for row in self.head[self.header.position + 1 :])


def read(path: Path, options: ReadOptions) -> PlacedRows:
    from openpyxl.reader.excel import ExcelReader

    try:
        with open_bytes(path) as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = ExcelReader(file, read_only=True, data_only=True)
                book.read()
            if table := _choose(book, path, options):
                rows = tables.rows(_records(table, path, options), path, options, "Name the column.")
                has_pictures = any(name.startswith("xl/media/") for name in book.archive.namelist())
                yield from _without_pasted_pictures(rows, options) if has_pictures else rows
    except UserError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, in the XML parser or in openpyxl.
        raise UserError(f"{path} cannot be read as a workbook: {error!r}. Save it again, with no password.") from None


def _without_pasted_pictures(rows: PlacedRows, options: ReadOptions) -> PlacedRows:
    """A picture floats over its cell, or leaves an error in it. So a column of them reads as empty."""
    options.note("the pictures that are pasted into it are not read")
    for place, row in rows:
        for name in filter(OF_IMAGES.fullmatch, row) if isinstance(row, dict) else ():
            if not str(row[name]).strip():
                row[name] = Unreadable(
                    "empty, and pasted pictures are not read. Save them as files, and give their paths"
                )
        yield place, row


def _tables(book: Any, worksheets: Iterable[Any], options: ReadOptions) -> Iterator[_Table]:
    """Of the sheets that are not empty."""
    files = {entry.name: relation.target for entry, relation in book.parser.find_sheets()}
    for worksheet in worksheets:
        with book.archive.open(files[worksheet.title]) as xml:
            layout = sheet_layout.scan(xml)
        visible = (row for row in sheet.rows(worksheet, layout) if not row.hidden)
        head = list(itertools.islice(visible, tables.HEADER_WITHIN + 2))
        if layout.last_row:
            header = tables.find_header([row.cells for row in head[: tables.HEADER_WITHIN]], options)
            yield _Table(worksheet, layout, head, header)


def _choose(book: Any, path: Path, options: ReadOptions) -> _Table | None:
    """Of several sheets of rows, one may be for testing, or a copy. So they are not joined."""
    hidden = [worksheet for worksheet in book.wb.worksheets if worksheet.sheet_state != "visible"]
    found = list(_tables(book, (worksheet for worksheet in book.wb.worksheets if worksheet not in hidden), options))
    fitting = [table for table in found if table.header.fit and table.has_rows]
    if len(fitting) > 1:
        raise UserError(
            f"{path} has rows in several sheets: {_titles(table.worksheet for table in fitting)}. "
            "Hide all but the one to read, or save each as a file and pass those that you want."
        )
    if not fitting and (table := next((t for t in _tables(book, hidden, options) if t.header.fit), None)):
        raise UserError(f"{path} has its rows in the hidden sheet {table.worksheet.title!r}. Unhide it, and save.")
    if not found:
        return None
    best = max(fitting or found, key=lambda table: table.header)
    if hidden:
        options.note(f"hidden sheets are left out: {_titles(hidden)}. To read one, unhide it, and save the workbook")
    if others := [table.worksheet for table in found if table is not best]:
        name = best.worksheet.title
        options.note(f"only the sheet {name!r} is read, and not {_titles(others)}, with no rows under such columns")
    return best


def _titles(worksheets: Iterable[Any]) -> str:
    return ", ".join(repr(worksheet.title) for worksheet in worksheets)


def _records(table: _Table, path: Path, options: ReadOptions) -> PlacedRows:
    """The header and the rows under it, without what is hidden."""
    place = f"sheet {table.worksheet.title!r}"
    if not table.head:
        raise UserError(f"{path}, {place}: all rows are hidden. To read them, {_UNHIDE}.")
    header = _header(table, options)
    above = table.head[: table.header.position]
    tables.note_title((row.cells for row in above), f"row {header.number}", options)
    # A reply that is marked as bad stays so, even if the mark is out of sight.
    table.layout.hidden_columns -= {at for at, name in enumerate(header.cells) if verdicts.may_judge(str(name))}
    names = _visible(header.cells, table.layout)
    if left_out := _hidden_names(header, table.layout):
        if table.header.fit and not options.fit(tables.names_of(names)):
            raise UserError(f"{path}, {place}: columns are hidden: {left_out}. To read them, {_UNHIDE}.")
        options.note(f"hidden columns are left out: {left_out}. To include them, {_UNHIDE}")
    yield f"{place}, row {header.number}", names

    named = [column for column, name in enumerate(header.cells) if tables.filled([name])]
    kept = hidden = headings = 0
    for row in sheet.rows(table.worksheet, table.layout):
        if row.number <= header.number or not row.cells:
            continue
        if row.hidden:
            hidden += 1
        elif _is_heading(row, named, table.layout):
            headings += 1
        else:
            kept += 1
            yield f"{place}, row {row.number}", _visible(_under(len(header.cells), row, named), table.layout)
    if hidden and not kept:
        raise UserError(f"{path}, {place}: all rows are hidden. To read them, clear any filter, {_UNHIDE}.")
    if hidden:
        options.note(f"hidden rows are left out: {hidden:,}. To include them, clear any filter, {_UNHIDE}")
    if headings:
        options.note(f"headings, each one cell merged across the table's columns, are left out: {headings:,}")


def _header(table: _Table, options: ReadOptions) -> SheetRow:
    """Where names are merged downward, beside a group's name over those of its columns, the lowest names count."""
    header, *below = table.head[table.header.position :]
    needs = options.fit(tables.names_of(header.cells))
    for row in below:
        pairs = itertools.zip_longest(header.cells, row.cells, fillvalue="")
        names = [lower if tables.filled([lower]) else upper for upper, lower in pairs]
        reaches = any(header.number in area.rows for area in row.merged.values())
        if not reaches or not needs or not set(needs).issubset(tables.names_of(names)):
            break
        header = row._replace(cells=names)
    return header


def _hidden_names(header: SheetRow, layout: sheet_layout.SheetLayout) -> str:
    """A column that has no name goes by its letter."""
    from openpyxl.utils import get_column_letter

    names = dict(enumerate(header.cells))
    columns = sorted(column for column in layout.hidden_columns if column < layout.width)
    return ", ".join(repr(str(names.get(column, "")) or get_column_letter(column + 1)) for column in columns[:20])


def _is_heading(row: SheetRow, named: list[int], layout: sheet_layout.SheetLayout) -> bool:
    """Of a section, or a footnote: the row's only cell, merged over several of the columns."""
    if not row.merged or len(tables.filled(_visible(row.cells, layout))) != 1:
        return False
    areas = (area for column, area in row.merged.items() if tables.filled([row.cells[column]]))
    shown = [column for column in named if column not in layout.hidden_columns]
    return any(sum(column in area.columns for column in shown) > 1 for area in areas)


def _under(width: int, row: SheetRow, named: list[int]) -> list[Any]:
    """As wide as the header at least, with a merged cell in each named column that it covers."""
    cells = row.cells + [""] * (width - len(row.cells))
    for first, area in row.merged.items():
        if covered := [column for column in named if column in area.columns]:
            cells[first] = ""
            for column in covered:
                cells[column] = row.cells[first]
    return cells


def _visible(cells: list[Any], layout: sheet_layout.SheetLayout) -> list[Any]:
    """Hidden ones are emptied and not removed, so that the others keep their columns' numbers."""
    return ["" if column in layout.hidden_columns else cell for column, cell in enumerate(cells)]
