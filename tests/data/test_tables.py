"""Headers, quotes and encodings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnqlora.data import DataConfig, load, readers
from fnqlora.data.readers.common import ReadOptions
from fnqlora.data.report import tallies
from fnqlora.data.rows import MAX_SIZE, as_text
from fnqlora.data.shapes import SHAPES
from fnqlora.errors import UserError
from tests.data.tiny import shown

QA = "question,answer\n"


def cells(path, encoding=None):
    request = ReadOptions([shape.needs for shape in SHAPES], encoding, lambda note: None)
    return [[as_text(row[name], name) for name in ("question", "answer")] for _, row in readers.read(path, request)]


@pytest.mark.parametrize(
    ("name", "text", "second"),
    [
        ("a.csv", QA + 'a,b\n"As CSV:\ninstruction,output,text\n.",d\n', ["As CSV:\ninstruction,output,text\n.", "d"]),
        ("a.csv", QA + "a,b\nprompt,completion\n", ["prompt", "completion"]),
        ("a.csv", QA + "a,b\ninstruction;output;text,d\n", ["instruction;output;text", "d"]),
        ("a.csv", f'\ufeff{QA}a,b\n\ufeff"Question","Answer "\nc,d\n', ["c", "d"]),
        ("a.csv", '"Asked\non",question,answer\n1,a,b\n2,c,d\n', ["c", "d"]),
        ("a.csv", f'Text\n"Two\nlines"\n{QA}a,b\nc,d\n', ["c", "d"]),
        ("a.csv", f"Made,today\nRows,2\n\n{QA}a,b\nc,d\n", ["c", "d"]),
        ("a.csv", QA + 'a,b\nc,"x\n1,2"\n', ["c", "x\n1,2"]),
        ("a.txt", "question\tanswer\na\tb\nc\td\n", ["c", "d"]),
        ("a.txt", QA + "a,b\nc,d\n", ["c", "d"]),
        ("a.csv", "| question | answer |\n|---|---|\n| a | b |\n| c  | d |\n", ["c", "d"]),
        ("a.csv", "question,answer,kind\na,b,c\nWhat's asked?,question,answer\n", ["What's asked?", "question"]),
        ("a.txt", '{"question": "a", "answer": "b"}\n{"question": "c", "answer": "d"}', ["c", "d"]),
    ],
)
def test_the_header_is_told_from_the_data(name, text, second, write):
    assert cells(write(name, text)) == [["a", "b"], second]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "en,de\nyes,ja\nquestion,answer\nno,nein\n", "'en', 'de', which fit no known shape"),
        ("a.csv", QA + "a,b\nanswer,question\nd,c\n", "line 3: this is a second header"),
        ("a.csv", QA + '"Hi" he said,b\n', "line 2: a quote is not closed"),
        ("a.tsv", 'question\tanswer\n"say ""a"""\tb\n"Hi" he said\td\n', "line 3: a quote is not closed"),
        ("a.tsv", '"question"\t"answer"\n"Hi" he said\t"d"\n', "line 2: a quote is not closed"),
        ("a.txt", "en\tde\nyes\tja\n", "looks like a table"),
        ("a.txt", "x" * 3 * MAX_SIZE, "no word break"),
        ("a.txt", "x" + " " * 3 * MAX_SIZE, "no word break"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_told_is_refused(name, text, message, tokenizer, write):
    with pytest.raises(UserError, match=message):
        load(write(name, text), tokenizer)


def test_columns_that_templates_name_are_found_under_any_preamble(tokenizer, write):
    data = load(write("a.csv", "Report,Q3\nRows,4\nx,y\na,b\n"), tokenizer, DataConfig(prompt="{x}", completion="{y}"))
    assert len(data) == 1 and "'Report Q3 / Rows 4'" in "".join(tallies(data.stats))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("cell", ["Hello,\n\nThanks,\nA customer", "a,b\nc,d\ne", "a\tb\nc", 'a\tb\nc "d" e'])
def test_a_cell_of_lines_that_look_like_rows_is_one_cell(cell, delimiter, write):
    quoted = '"' + cell.replace('"', '""') + '"'
    text = f"question{delimiter}answer\n{quoted}{delimiter}b\n---{delimiter}---\n"
    assert cells(write("a.csv", text)) == [[cell, "b"], ["---", "---"]]


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hi" he said', "b"], ["c", '"Yes"']],
        [['"Never closed', "b"], ["c", "d"]],
        [['"Yes"', 'a 5" nail']],
        [['"a', "b"], ["c", 'd"']],
    ],
)
def test_tabs_written_without_quoting_keep_their_quotes(rows, write):
    text = "".join("\t".join(row) + "\n" for row in [["question", "answer"], *rows])
    assert cells(write("a.tsv", text)) == rows


def test_a_broken_quote_is_skipped_only_where_its_row_s_end_is_known(tokenizer, write):
    skipping = DataConfig(skip_bad_rows=True)
    assert len(load(write("a.csv", QA + '"Hi" he said,b\nc,d\ne,"cut sh'), tokenizer, skipping)) == 1
    for text, place in ('"a,b\nc,d\ne,f\n', "lines 3 to 5"), ('a,"He said "hi" and\nleft, sadly"\n', "line 3"):
        with pytest.raises(UserError, match=f"{place}: a quote is not closed"):
            load(write("a.csv", QA + "a,b\n" + text), tokenizer, skipping)


def test_prose_stays_prose(tokenizer, write):
    for text, shape in ("Text, they said.\n\tA question, answer it.\n", "auto"), ("question\tanswer\na\tb", "text"):
        (example,) = load(write("a.txt", text), tokenizer, DataConfig(shape=shape))[0]
        assert tokenizer.decode(example.input_ids) == f"{text}</s>"


def test_a_column_with_no_name_has_its_number(tokenizer, write):
    data = load(write("a.csv", "question,\na,b\n"), tokenizer, DataConfig(prompt="{question}", completion="{column 2}"))
    assert data.fingerprint == load([{"question": "a", "answer": "b"}], tokenizer).fingerprint


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Děkuji předem", "cp1250"),
        ("Сколько стоит билет до Москвы?", "cp1251"),
        ("Die Gebühr beträgt 5 €", "cp1252"),
        ("Πόσο κοστίζει το εισιτήριο", "cp1253"),
        ("Teşekkür ederim", "cp1254"),
        ("Ačiū už pagalbą", "cp1257"),
        ("切符はいくらですか", "shift_jis"),
    ],
)
def test_another_encoding_is_refused_however_late_it_shows_and_is_read_when_named(text, encoding, write):
    path = write("a.csv", (QA + f"{'a plain row ' * 100},b\n" * 300 + f"{text},b\n").encode(encoding))
    with pytest.raises(UserError, match=r"a\.csv, line 302: this is not UTF-8.*`encoding='cp1252'`.*cp1250"):
        cells(path)
    assert cells(path, encoding)[-1] == [text, "b"]


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.csv", f"Přehled\n{QA}a,b\n", 1),
        ("a.csv", "question,answer,č\na,b,1\n", 1),
        ("a.csv", "question,answer,id\na,b,1\nc,d,ř2\n", 3),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n{"question": "ř", "answer": "b"}', 2),
        ("a.json", '{"data": [\n{"question": "a", "answer": "b"},\n{"question": "ř", "answer": "b"}]}', 3),
        ("a.txt", "Dear all,\r\nděkuji", 2),
    ],
)
def test_skipping_bad_rows_does_not_skip_an_encoding(name, text, line, tokenizer, write):
    with pytest.raises(UserError, match=f"line {line}: this is not UTF-8"):
        load(write(name, text.encode("cp1250")), tokenizer, DataConfig(skip_bad_rows=True))


def test_a_named_encoding_that_does_not_fit_is_refused(tokenizer, write):
    path = write("a.csv", (QA + "a,b\nchuť,b\n").encode("cp1250"))
    with pytest.raises(UserError, match="line 3: this is not cp1252"):
        load(path, tokenizer, DataConfig(encoding="cp1252", skip_bad_rows=True))


@pytest.mark.parametrize("named", ["cp1250", "utf-8", "utf-16-be"])
@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins(marked, named, write):
    assert cells(write("a.csv", (QA + "Děkuji,b\n").encode(marked)), named) == [["Děkuji", "b"]]


def test_utf16_without_a_mark_is_refused_and_is_read_when_named(write):
    path = write("a.csv", (QA + "a,b\n").encode("utf-16-le"))
    with pytest.raises(UserError, match="`encoding='utf-16-le'`"):
        cells(path)
    assert cells(path, "utf-16-le") == [["a", "b"]]


def test_utf8_with_a_broken_byte_is_not_garbled(tokenizer, write):
    path = write("a.csv", (QA + "Where is the café you told me about?,b\n").encode() + b"caf\xe9,b\n")
    with pytest.raises(UserError, match="`encoding='utf-8'`"):
        load(path, tokenizer)
    ((example,),) = load(path, tokenizer, DataConfig(encoding="utf-8", skip_bad_rows=True))
    assert "café" in shown(tokenizer, example)
    with pytest.raises(UserError, match="`encoding` is 'klingon'"):
        DataConfig(encoding="klingon")


@given(
    st.text("ab é→∑£§—ж文😀", min_size=1), st.sampled_from(["utf-8", "utf-16", "utf-32"]), st.sampled_from([1, 9000])
)
def test_unicode_is_unicode_however_odd(tmp_path_factory, text, encoding, times):
    (path := tmp_path_factory.mktemp("odd") / "a.csv").write_bytes((QA + f"a{text},b\n" * times).encode(encoding))
    assert cells(path)[-1] == [f"a{text}", "b"]
