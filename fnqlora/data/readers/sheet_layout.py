"""What openpyxl does not tell while it streams a sheet. Merged ranges follow the cells, so it takes its own pass."""

import dataclasses
from typing import IO, NamedTuple
from xml.parsers import expat

_MAX_ROWS = 1 << 20
_MAX_COLUMNS = 1 << 14


class Range(NamedTuple):
    """Rows count from 1, as in the sheet, and columns from 0."""

    rows: range
    columns: range


@dataclasses.dataclass
class SheetLayout:
    last_row: int = 0  # that has a value. The sheet's own dimensions may be wrong.
    width: int = 0
    hidden_rows: set[int] = dataclasses.field(default_factory=set)
    hidden_columns: set[int] = dataclasses.field(default_factory=set)
    merged: dict[int, list[Range]] = dataclasses.field(default_factory=dict)  # by their first row
    formulas_without_result: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # columns, by row


def scan(xml: IO[bytes]) -> SheetLayout:
    scanner = _Scanner()
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = scanner.start
    parser.EndElementHandler = scanner.end
    parser.CharacterDataHandler = scanner.text
    parser.ParseFile(xml)
    return scanner.layout


class _Scanner:
    def __init__(self) -> None:
        from openpyxl.utils import cell

        self.references = cell
        self.layout = SheetLayout()
        self.row = 0
        self.column = -1
        self.tag = ""  # the element that is open
        self.is_text = self.has_formula = self.has_value = False  # of the cell in hand

    def start(self, name: str, attributes: dict[str, str]) -> None:
        self.tag = name.rpartition(" ")[2] if "spreadsheetml/2006/main" in name else ""
        if self.tag == "c":
            letters = attributes.get("r", "").rstrip("0123456789")
            self.column = self.references.column_index_from_string(letters) - 1 if letters else self.column + 1
            self.is_text = attributes.get("t") == "str"  # whose result may be empty
            self.has_formula = self.has_value = False
        elif self.tag == "f":
            self.has_formula = True
        elif self.tag == "row":
            self.row = int(float(attributes.get("r", self.row + 1)))
            self.column = -1
            if self.row > _MAX_ROWS:
                raise ValueError(f"row {self.row:,} is beyond the end of a sheet")
            if _is_hidden(attributes, "ht"):
                self.layout.hidden_rows.add(self.row)
        elif self.tag == "col" and _is_hidden(attributes, "width"):
            columns = range(_MAX_COLUMNS)[int(attributes["min"]) - 1 : int(attributes["max"])]
            self.layout.hidden_columns.update(columns)
        elif self.tag == "mergeCell":
            left, top, right, bottom = self.references.range_boundaries(attributes["ref"])
            rows = range(top or 1, (bottom or _MAX_ROWS) + 1)
            columns = range((left or 1) - 1, min(right or _MAX_COLUMNS, self.layout.width))
            if rows and columns:
                self.layout.merged.setdefault(rows.start, []).append(Range(rows, columns))

    def text(self, _: str) -> None:
        self.has_value |= self.tag in ("v", "t")

    def end(self, name: str) -> None:
        self.tag = ""
        if not name.endswith(" c") or not (self.has_value or self.has_formula):
            return
        self.layout.last_row = max(self.layout.last_row, self.row)
        self.layout.width = max(self.layout.width, self.column + 1)
        if not self.has_value and not self.is_text:
            self.layout.formulas_without_result.setdefault(self.row, []).append(self.column)


def _is_hidden(attributes: dict[str, str], size: str) -> bool:
    return attributes.get("hidden") in ("1", "true") or float(attributes.get(size, 1)) == 0
