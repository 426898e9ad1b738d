"""One sheet of a workbook, as a person sees it: formats applied, and merged cells in each of their rows."""

import datetime
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from fnqlora.data.readers import number_formats, tables
from fnqlora.data.readers.sheet_layout import Range, SheetLayout
from fnqlora.data.rows import Unreadable

_NO_RESULT = Unreadable("a formula with no result. Open the workbook in a spreadsheet, and save it")


class SheetRow(NamedTuple):
    number: int
    cells: list[Any]  # A merged cell is in the first of its columns that is not hidden.
    merged: dict[int, Range]  # by that column
    hidden: bool = False


class _Formatted(str):
    """A number as it is shown, which is still that number where one is asked for."""

    value: float

    def __float__(self) -> float:
        return float(self.value)


def rows(worksheet: Any, layout: SheetLayout) -> Iterator[SheetRow]:
    """Rows that show nothing new, being empty or the lower part of merged cells, come as one row of no cells."""
    ranges: dict[int, tuple[Range, Any]] = {}  # with their values, by their first column
    unseen_until = 0  # the end of merged cells whose rows have all been hidden so far
    after_gap = True
    for number, cells in _stored(worksheet, layout):
        hidden = number in layout.hidden_rows
        for area in layout.merged.get(number, ()):
            value = cells[area.columns.start] if area.columns.start < len(cells) else ""
            ranges[area.columns.start] = area, value
            if hidden and tables.filled([value]):
                unseen_until = max(unseen_until, area.rows.stop)
        reveals = not hidden and number < unseen_until
        if reveals:
            unseen_until = 0

        row = SheetRow(number, cells, {}, hidden)
        if reveals or tables.filled(cells):
            ranges = {column: (area, value) for column, (area, value) in ranges.items() if number in area.rows}
            row = _with_merged(row, list(ranges.values()), layout)
        if reveals or _shows_its_own(row):
            after_gap = False
            yield row
        elif not after_gap and not hidden:
            after_gap = True
            yield SheetRow(number, [], {})


def _stored(worksheet: Any, layout: SheetLayout) -> Iterator[tuple[int, list[Any]]]:
    """Up to the last row that can show a value, which a merged cell does below its hidden rows."""
    worksheet.reset_dimensions()
    numbers = range(1, layout.last_row + len(layout.hidden_rows) + 1)
    for number, stored in zip(numbers, itertools.chain(worksheet.rows, itertools.repeat(())), strict=False):
        cells = [_shown(cell) for cell in stored[: layout.width]]
        for column in layout.formulas_without_result.get(number, ()):
            _put(cells, column, _NO_RESULT)
        yield number, cells


def _with_merged(row: SheetRow, ranges: list[tuple[Range, Any]], layout: SheetLayout) -> SheetRow:
    """Some programs keep the old values of the cells that a merged one covers."""
    for area, value in ranges:
        covered = slice(area.columns.start, area.columns.stop)
        row.cells[covered] = [""] * len(row.cells[covered])
        column = next((column for column in area.columns if column not in layout.hidden_columns), area.columns.start)
        _put(row.cells, column, value)
        row.merged[column] = area
    return row


def _shows_its_own(row: SheetRow) -> bool:
    from_above = {column for column, area in row.merged.items() if area.rows.start < row.number}
    return bool(tables.filled([cell for column, cell in enumerate(row.cells) if column not in from_above]))


def _put(cells: list[Any], column: int, value: Any) -> None:
    cells += [""] * (column + 1 - len(cells))
    cells[column] = value


def _shown(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"the error {value}. Mend the cell")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in cell.number_format:
        return value.date()
    if isinstance(value, datetime.timedelta):
        return _duration(value)
    try:
        return _formatted(value, cell.number_format) if type(value) in (str, int, float) else value
    except number_formats.UnknownFormat:
        return Unreadable(f"in the format {cell.number_format!r:.60}, which cannot be read. Choose another")


def _formatted(value: str | float, code: str) -> str:
    from openpyxl.styles.numbers import BUILTIN_FORMATS
    from openpyxl.utils.escape import unescape

    if code == BUILTIN_FORMATS[44]:  # Accounting, which openpyxl lists without its semicolons
        code = code.replace(")_(", ");_(")
    if isinstance(value, str):
        return number_formats.format_text(unescape(value).replace("\r\n", "\n"), code)
    text = _Formatted(number_formats.format_number(value, code))
    text.value = value
    return text


def _duration(value: datetime.timedelta) -> str:
    minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{'-' * (value.days < 0)}{hours}:{minutes:02}:{seconds:02}"
