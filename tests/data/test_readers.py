import csv
import gzip
import io
import json
import random
import re
import sys
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnqlora.data import DataConfig, load, questions, readers
from fnqlora.data.readers import json_rows, prose
from fnqlora.data.readers.common import ReadOptions
from fnqlora.data.report import summary
from fnqlora.data.rows import MAX_SIZE
from fnqlora.errors import UserError
from tests.data.tiny import jsonl

CELLS = [("Café, “£5”; ok?", "007"), ('two\n"lines"', "1.50"), ("NA", "null")]
ROWS = [{"question": question, "answer": answer} for question, answer in CELLS]
GOOD = jsonl(ROWS[:1])
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def table(cells=CELLS, header=("question", "answer"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *cells])
    return file.getvalue()


def parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


SAVED = {
    "clean.jsonl": jsonl(ROWS),
    "bom.jsonl": jsonl(ROWS).encode("utf-8-sig"),
    "blank lines.jsonl": "\r\n" + jsonl(ROWS).replace("\n", "\r\n \r\n"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS).encode("utf-16"),
    "indented objects.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "zipped.JSONL.gz": gzip.compress(jsonl(ROWS).encode()),
    "clean.csv": table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";") + ";\n\n",
    "title.csv": "Export, March\n\n" + table(),
    "names.csv": table(header=(" Question ", "ANSWER")),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(CELLS[:1]) + table(CELLS[1:]),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "zipped.csv.gz": gzip.compress(table().encode("utf-8-sig")),
    "clean.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tokenizer, write, name):
    data = load(write(name, SAVED[name]), tokenizer)
    assert data.fingerprint == load(ROWS, tokenizer).fingerprint


LARGE = {
    "lines.jsonl": jsonl,
    "table.csv": lambda rows: table([row.values() for row in rows]),
    "one group.parquet": parquet,
    "many groups.parquet": lambda rows: parquet(rows, row_group_size=1000),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_file_is_not_held_in_memory(write, name):
    draw = random.Random(0).randbytes
    path = write(name, LARGE[name]([{"question": draw(500).hex(), "answer": "A"} for _ in range(30_000)]))
    rows, before = questions.read(DataConfig(path=(str(path),))), pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes() - before for _ in rows]
    finally:
        tracemalloc.stop()
    assert len(held) == 30_000 and max(held) < path.stat().st_size / 2


def test_several_files_and_a_folder(tokenizer, write):
    paths = [write("d/a.jsonl", GOOD), write("d/b/c.csv", table(CELLS[1:]))]
    write("d/README.md", "# About")
    write("d/.hidden.jsonl", "{")
    expected = load(ROWS, tokenizer).fingerprint
    assert load(paths, tokenizer).fingerprint == load(paths[0].parent, tokenizer).fingerprint == expected
    with pytest.raises(UserError, match=r"LICENSE\.txt"):
        load(write("d/LICENSE.txt", "Terms").parent, tokenizer)


def test_a_hub_dataset(tokenizer, monkeypatch):
    found = datasets.Dataset.from_dict({"question": ["A"], "answer": [1]})
    hub = {("owner/name", "main", "test"): found.cast_column("answer", datasets.ClassLabel(names=["no", "yes"]))}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    expected = load([{"question": "A", "answer": "yes"}], tokenizer)
    assert load("owner/name:main@test", tokenizer).fingerprint == expected.fingerprint
    with pytest.raises(UserError, match="did not load as a hub dataset"):
        load("owner/other", tokenizer)


def test_a_hub_dataset_without_the_extra(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=re.escape("fnqlora[datasets]")):
        load("owner/name", tokenizer)


BAD = {
    "broken.jsonl": (GOOD + '\n{"question": "A",\n' + GOOD, "line 3: broken JSON"),
    "missing.jsonl": (GOOD + '{"question": "A"}', "line 2: field 'answer' is missing"),
    "byte.jsonl": (GOOD.encode() + b'{"question": "\xff", "answer": "B"}', "line 2: this is not UTF-8"),
    "deep.jsonl": (GOOD + '{"question": ' + "[" * 100_000, "line 2: the row is nested over"),
    "large.jsonl": (GOOD + jsonl([{"question": "a" * MAX_SIZE}]), "line 2: the row is over the limit"),
    "large.json": ('[\n{"question": "' + "a" * 3 * MAX_SIZE + '"}]', "line 2: the row is over the limit"),
    "large.csv": (table() + "a," * MAX_SIZE, "line 6: the row is over the limit"),
    "broken.json": (f'[\n{GOOD},\n{{"question" "A"}}]', "line 4: broken JSON"),
    "short.json": (f"[\n{GOOD}", "never closed"),
    "ragged.csv": (table() + "a,b,c\n", "line 6: 3 cells under a header of 2"),
    "short.csv": (table() + "a\n", "line 6: field 'answer' is missing"),
    "quote.csv": (table() + '"a,b\nc,d\n', "lines 6 to 7: a quote is not closed"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "'answer' twice"),
    "empty.jsonl": ("\n", "is empty"),
    "empty.json": ("[]", "is empty"),
    "empty.txt": ("", "is empty"),
    "header.csv": ("question,answer\n", "is empty"),
    "short.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "cannot be read"),
    "text.parquet": ("text", "cannot be read as Parquet"),
    "sheet.xlsx": ("PK", "cannot be read as a workbook"),
    "sheet.xls": ("", "Save it as one of"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named(tokenizer, write, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        load(write(name, content), tokenizer)


def test_a_missing_file_suggests_its_neighbour(tokenizer, write):
    with pytest.raises(UserError, match=r"Did you mean .*train\.jsonl"):
        load(write("train.jsonl", GOOD).with_name("trian.jsonl"), tokenizer)


def test_bad_rows_are_skipped_and_counted_on_request(tokenizer, write):
    path = write("a.jsonl", "{oops\n" + jsonl(ROWS) + '{"question": {}, "answer": "B"}\n')
    data = load(path, tokenizer, DataConfig(skip_bad_rows=True))
    assert data.fingerprint == load(ROWS, tokenizer).fingerprint
    assert re.fullmatch(r"Dropped 2 rows: bad input.*broken JSON.*\(first at line 1\)", summary(data)[-1])


CHATS = [
    [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The Tay."}],
    [{"from": "human", "value": "Name a fruit."}, {"from": "gpt", "value": "A plum."}],
]
LISTS = {
    "lines": (jsonl(CHATS), CHATS),
    "lines and objects": (jsonl([CHATS[0], {"messages": CHATS[1]}]), CHATS),
    "objects and lines": (jsonl([{"messages": CHATS[0]}, CHATS[1]]), CHATS),
    "array": (json.dumps(CHATS), CHATS),
    "indented array": (json.dumps(CHATS, indent=2), CHATS),
    "array by lines": ("[\n" + ",\n".join(map(json.dumps, CHATS)) + "\n]", CHATS),
    "indented lists": ("\n".join(json.dumps(chat, indent=2) for chat in CHATS), CHATS),
    "one": (json.dumps(CHATS[0]), CHATS[:1]),
    "one indented": (json.dumps(CHATS[1], indent=2), CHATS[1:]),
    "one by lines": ("[" + ",\n".join(map(json.dumps, CHATS[0])) + "]", CHATS[:1]),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("layout", LISTS)
def test_a_list_of_messages_is_a_conversation(layout, name, tokenizer, write):
    text, chats = LISTS[layout]
    expected = load([{"messages": chat} for chat in chats], tokenizer)
    assert load(write(name, text), tokenizer).fingerprint == expected.fingerprint


def test_a_broken_list_of_messages_is_one_bad_row(tokenizer, write):
    path = write("a.jsonl", '[{"role": "user", "content\n' + jsonl(CHATS))
    with pytest.raises(UserError, match="line 1: broken JSON"):
        load(path, tokenizer)
    assert len(load(path, tokenizer, DataConfig(skip_bad_rows=True))) == 2


def test_objects_like_messages_are_rows_where_their_columns_are_named(tokenizer, write):
    data = load(write("a.json", json.dumps(CHATS[0])), tokenizer, DataConfig(prompt="{content}", completion="{role}"))
    expected = [{"question": turn["content"], "answer": turn["role"]} for turn in CHATS[0]]
    assert data.fingerprint == load(expected, tokenizer).fingerprint


@pytest.mark.parametrize(
    ("whole", "rows"),
    [
        ({"version": 2, "system": "Be brief.", "data": ROWS}, [row | {"system": "Be brief."} for row in ROWS]),
        ({"data": CHATS}, [{"messages": chat} for chat in CHATS]),
        ({"conversations": CHATS}, [{"messages": chat} for chat in CHATS]),
        ({"turns": CHATS[0]}, [{"messages": CHATS[0]}]),
    ],
)
def test_an_object_around_the_rows_loses_nothing(whole, rows, tokenizer, write):
    assert load(write("a.json", json.dumps(whole)), tokenizer).fingerprint == load(rows, tokenizer).fingerprint


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return [
        row for _, row in readers.read(folder / name, ReadOptions([("question", "answer")], None, lambda note: None))
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from(',;\t"\n[]{} '))
like_tables = st.lists(st.sampled_from(["a", "a,b", "a;b", "a\tb", "a|b", '"a"\tb', ""])).map("\n".join)
cells = st.lists(st.tuples((texts | like_tables).filter(str.strip), texts | like_tables), min_size=1, max_size=4)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
newlines = st.sampled_from(["\n", "\r\n"])


@quick
@given(cells, st.sampled_from(",;\t|"), encodings, newlines, st.sampled_from(["", "A title\n"]))
def test_any_table_reads_back(folder, cells, delimiter, encoding, newline, title):
    content = (title + table(cells, delimiter=delimiter)).replace("\n", newline).encode(encoding)
    rows = read(folder, "a.csv", content)
    assert rows == [{"question": q, "answer": a} for q, a in cells]


@quick
@given(cells, st.sampled_from(["lines", None, 2]), encodings, newlines)
def test_any_json_reads_back_through_a_small_buffer(folder, cells, layout, encoding, newline):
    rows = [{"question": q[:8], "answer": a[:8]} for q, a in cells] * 20
    text = jsonl(rows) if layout == "lines" else json.dumps(rows, indent=layout, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "MAX_SIZE", 160)
        assert read(folder, "a.json", text.replace("\n", newline).encode(encoding)) == rows


@quick
@given(st.lists(texts, max_size=6).map(" ".join), encodings)
def test_any_text_reads_back_in_pieces(folder, text, encoding):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prose, "CHUNK", 5)
        pieces = read(folder, "a.txt", f"a{text}".encode(encoding))
    assert "".join(piece.text for piece in pieces) == f"a{text}"
    assert [piece.last for piece in pieces] == [False] * (len(pieces) - 1) + [True]


@quick
@given(st.sampled_from(list(SAVED)), st.integers(0, 200), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_file_loads_or_is_a_user_error(folder, tokenizer, name, at, inserted, removed):
    content = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    (folder / name).write_bytes(content[:at] + inserted + content[at + removed :])
    try:
        assert len(load(folder / name, tokenizer)) > 0
    except UserError as error:
        assert name in str(error)
