"""A workbook is read as it is seen."""

import datetime
import zipfile

import openpyxl
import pytest
from openpyxl.worksheet.cell_range import CellRange

from fnqlora.data import DataConfig, load, readers
from fnqlora.data.readers.common import ReadOptions
from fnqlora.data.readers.number_formats import format_number
from fnqlora.data.rows import as_text
from fnqlora.data.shapes import SHAPES
from fnqlora.errors import UserError

QA = ["question", "answer"]


def book_of(*rows, merged=()):
    """The cells that a merged one covers keep their values, as LibreOffice can leave them."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for reference in merged:
        book.active.merged_cells.add(CellRange(reference))
    return book


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(path, notes):
    def read(book):
        if book:
            book.save(path)
        rows = readers.read(path, ReadOptions([shape.needs for shape in SHAPES], None, notes.append))
        return [{name: as_text(cell, name) for name, cell in row.items() if cell != ""} for _, row in rows]

    return read


def pairs(*cells):
    return [dict(zip(QA, pair, strict=True)) for pair in cells]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (7, "000", "007"),
        (1.005, "0.00", "1.01"),
        (0.125, "0%", "13%"),
        (-1234567.5, "#,##0.0", "-1,234,567.5"),
        (0.5, "#.##", ".5"),
        (-0.001, "0.00", "0.00"),
        (1e-5, "General", "0.00001"),
        (0.1 + 0.2, "General", "0.3"),
        (2.5, 'General" kg"', "2.5 kg"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (-1234.5, r"#,##0.00_);[Red]\(#,##0.00\)", "(1,234.50)"),
        (0, '0;-0;"none"', "none"),
        (5, ";;;", ""),
        (-1, "[>100]0.0;0.00", "-1.00"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.0009999, "0.00E+00", "1.00E-03"),
        (12345, "##0.0E+0", "12.3E+3"),
        (2500000, '0.0,,"M"', "2.5M"),
        (1.75, "# ?/?", "1 3/4"),
        (0.3, "?/8", "2/8"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    ],
)
def test_number_formats(value, code, shown):
    assert format_number(value, code) == shown


def test_cells_read_as_they_look(read):
    looks = [
        (-1234.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$(1,234.50)"),
        (3.0, "General", "3"),
        (True, "General", "true"),
        (datetime.datetime(2024, 3, 1), "d/m/yy", "2024-03-01"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
        ("two\nlines", "@", "two\nlines"),
        ("Smith", '"Dr "@', "Dr Smith"),
    ]
    book = book_of(["A title"], *[[]] * 40, QA, *(["q", value] for value, _, _ in looks))
    for number, (_, code, _) in enumerate(looks, 43):
        book.active.cell(number, 2).number_format = code
    assert read(book) == pairs(*(("q", shown) for _, _, shown in looks))


def test_a_formatted_number_is_still_a_number(tokenizer, path):
    book = book_of([*QA, "price"], ["a", "b", 1234.5])
    book.active["C2"].number_format = '"$"#,##0'
    book.save(path)
    assert load(path, tokenizer, DataConfig(extras="price")).extras["price"].tolist() == [1234.5]


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [
        ("#N/A", "General", "the error #N/A"),
        ("=1+1", "General", "a formula with no result"),
        (12, "[DBNum1]General", "in the format"),
    ],
)
def test_a_cell_that_cannot_be_read_is_refused_where_it_is_used(value, code, message, tokenizer, path):
    book = book_of([*QA, "id"], ["a", "b", "=1+1"], ["c", value])
    book.active["B3"].number_format = code
    book.save(path)
    with pytest.raises(UserError, match=f"sheet 'Sheet', row 3: field 'answer' is {message}"):
        load(path, tokenizer)


MERGED = {
    "a label": ([QA, ["a", "x"], ["b"], ["c", "stale"], ["d", "y"]], ["B2:B4"], ["ax", "bx", "cx", "dy"]),
    "a whole column": ([QA, ["a", "x"], ["b"]], ["B2:XFD1048576"], ["ax", "bx"]),
    "rows for height": ([QA, ["a", "x"], [], ["b", "y"]], ["A2:A3", "B2:B3"], ["ax", "by"]),
    "a title": ([["Text"], [], QA, ["a", "x"]], ["A1:D2"], ["ax"]),
    "wide columns": ([["question", None, "answer"], ["a", None, "x"]], ["A1:B1", "C1:D1", "A2:B2", "C2:D2"], ["ax"]),
    "a tall header": ([QA, [], ["a", "x"]], ["A1:A2", "B1:B2"], ["ax"]),
    "a group above": ([["Pair"], QA, ["a", "x"]], ["A1:B1"], ["ax"]),
    "a group beside": ([[*QA, "About"], [None, None, "id", "url"], ["a", "x"]], ["A1:A2", "B1:B2", "C1:D1"], ["ax"]),
    "headings": ([QA, ["Billing"], ["a", "x"], ["Last updated in May"]], ["A2:B2", "A4:C4"], ["ax"]),
}


@pytest.mark.parametrize("name", MERGED)
def test_merged_cells(name, read):
    rows, merged, expected = MERGED[name]
    assert read(book_of(*rows, merged=merged)) == pairs(*expected)


def test_a_cell_merged_over_named_columns_is_in_each(read):
    assert read(book_of(["id", *QA], [1, "OK"], merged=["B2:C2"])) == [{"id": "1", "question": "OK", "answer": "OK"}]


def test_hidden_rows_are_left_out_and_counted(read, notes):
    book = book_of(QA, ["a", "x"], ["b"], ["c", "y"], ["d", "z"], merged=["B2:B3", "A5:A6", "B5:B6"])
    for number in 2, 4, 5:
        book.active.row_dimensions[number].hidden = True
    assert read(book) == pairs("bx", "dz")
    assert notes[-1].startswith("hidden rows are left out: 3.") and "unhide" in notes[-1]
    for number in 3, 6:
        book.active.row_dimensions[number].hidden = True
    with pytest.raises(UserError, match="all rows are hidden"):
        read(book)


def test_hidden_columns_are_left_out_and_named(read, notes):
    book = book_of(["question", "system", "answer", "answer"], ["a", "secret", "old", "x"])
    book.active.column_dimensions.group("B", "C", hidden=True)
    assert read(book) == pairs("ax")
    assert "hidden columns are left out: 'system', 'answer'" in notes[-1]
    book.active["D1"] = "id"
    with pytest.raises(UserError, match="columns are hidden: 'system', 'answer'"):
        read(book)


def test_one_sheet_is_read_and_several_of_rows_are_refused(read, notes):
    book = book_of(["Read me", "first"])
    for title, rows in {"Blank": [QA], "Train": [QA, ["a", "x"]], "Test": [QA, ["b", "y"]]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    with pytest.raises(UserError, match="rows in several sheets: 'Train', 'Test'"):
        read(book)
    book["Train"].sheet_state = "hidden"
    assert read(book) == pairs("by")
    assert "hidden sheets are left out: 'Train'" in notes[0] and "not 'Sheet', 'Blank'" in notes[1]
    book["Test"].sheet_state = "veryHidden"
    with pytest.raises(UserError, match="hidden sheet 'Train'"):
        read(book)


def test_a_sheet_s_claimed_size_costs_nothing(read, path):
    def replace(old, new):
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        assert any(old in part for part in parts.values())
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, part.replace(old, new))

    book = book_of(QA, ["a", "x"])
    book.active["XFD1048576"].number_format = "0.0"
    assert read(book) == pairs("ax")
    replace(b'<row r="1048576"', b'<row r="99999999999"')
    with pytest.raises(UserError, match="beyond the end of a sheet"):
        read(None)


def test_a_folder_s_workbook_is_read_unless_it_was_exported_and_a_hidden_mark_counts(tokenizer, tmp_path):
    book = openpyxl.Workbook()
    for row in ["question", "answer", "Thumbs down"], ["a", "b", False], ["a", "a chair", True]:
        book.active.append(row)
    book.active.column_dimensions["C"].hidden = True
    book.save(tmp_path / "more.xlsx")
    book.save(tmp_path / "Rows.xlsx")
    (tmp_path / "rows.csv").write_text("question,answer\nc,d\n")
    expected = load([{"question": "a", "answer": "b"}, {"question": "c", "answer": "d"}], tokenizer)
    assert load(tmp_path, tokenizer).fingerprint == expected.fingerprint
