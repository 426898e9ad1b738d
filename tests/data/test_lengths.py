import pytest

from fnqlora.data import DataConfig, load
from fnqlora.data.readers import prose
from fnqlora.data.report import summary
from fnqlora.errors import UserError
from tests.data.tiny import chat, make_tokenizer

ROWS = [{"messages": m} for m in (chat("A", "B"), chat("A", "x" * 50), chat("x" * 50, "B"), chat("A", " "))]


def test_a_cut_keeps_the_start_and_adds_no_end_token(tokenizer):
    whole, data = load(ROWS, tokenizer), load(ROWS, tokenizer, DataConfig(max_length=30))
    assert [array.tolist() for array in data[1][0]] == [array[:30].tolist() for array in whole[1][0]]
    assert len(data) == 2 and set(summary(data)[2:]) == {
        "Cut 1 row: over `max_length=30` (first at row 2)",
        "Dropped 1 row: no target within `max_length=30` (first at row 3)",
        "Dropped 1 row: an empty assistant turn (first at row 4)",
    }


def test_by_default_nothing_is_cut_and_only_what_is_over_the_context_is_dropped():
    tokenizer, rows = make_tokenizer(), [{"messages": chat("A", "x" * size)} for size in (1, 3000, 5000)]
    assert load(rows, tokenizer).lengths.tolist() == [23, 3022, 5022]
    tokenizer.model_max_length = 3022
    with pytest.warns(UserWarning, match=r"Dropped 1 row: over the model's context of 3,022 tokens \(first at row 3"):
        assert load(rows, tokenizer).lengths.tolist() == [23, 3022]


@pytest.mark.parametrize(("context", "window"), [(131_072, 2048), (1024, 1024)])
def test_windows_of_plain_text_stay_small(context, window):
    tokenizer = make_tokenizer()
    tokenizer.model_max_length = context
    data = load([{"text": "x" * 5000}], tokenizer)
    assert data.longest == window and data.target_counts.sum() == 5000


def test_drop_keeps_a_row_of_exactly_the_limit(tokenizer):
    limit = int(load(ROWS, tokenizer).lengths[0])
    data = load(ROWS, tokenizer, DataConfig(max_length=limit, overlong="drop"))
    assert data.lengths.tolist() == [limit]
    assert f"Dropped 2 rows: over `max_length={limit}` (first at row 2)" in summary(data)


def test_no_row_left_is_an_error(tokenizer):
    with pytest.raises(UserError, match=r"(?s)No row.*Dropped 3 rows.*Raise `max_length`"):
        load(ROWS, tokenizer, DataConfig(max_length=4))
    with pytest.raises(UserError, match="needs an assistant turn"):
        load([{"messages": chat("A")}], tokenizer)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("limit", [2, 7, 8, 9, 500])
def test_every_token_of_plain_text_is_a_target_once(write, monkeypatch, adds_bos, limit):
    monkeypatch.setattr(prose, "CHUNK", 16)
    tokenizer, text = make_tokenizer(adds_bos=adds_bos), "A bb  ccc é\n\nBdd ee. " * 5
    data = load([write("a.txt", text), write("b.txt", "Z")], tokenizer, DataConfig(max_length=limit))
    expected = [token for part in (text, "Z") for token in tokenizer(part + "</s>").input_ids[1:]]
    assert [token for ((ids, mask),) in data for token in ids[mask]] == expected
    assert data.lengths.max() <= limit and (data.lengths < limit).sum() <= 2
    assert {ids.tolist().count(tokenizer.bos_token_id) for ((ids, _),) in data} == {int(adds_bos)}


def test_text_that_has_its_bos_and_eos_gets_no_second():
    tokenizer = make_tokenizer(adds_bos=True)
    assert tokenizer.decode(load([{"text": "<s>A</s>"}], tokenizer)[0][0].input_ids) == "<s>A</s>"
