"""A row that is held out is never trained on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnqlora.cli import values
from fnqlora.cli.flags.training import DataFlags
from fnqlora.console import Console
from fnqlora.data import DataConfig, load, splitting
from fnqlora.data.config import Format2Config
from fnqlora.data.loading import prepare
from fnqlora.data.report import summary
from fnqlora.errors import UserError
from tests.data.tiny import STYLES, chat, jsonl, make_tokenizer

TOKENIZER = make_tokenizer()


def rows(numbers):
    return [{"id": i, "question": f"Q{n}" + " " * (i % 2), "answer": f"{n}"} for i, n in enumerate(numbers)]


def numbers(data):
    return {int(data.tokenizer.decode(ids[mask], skip_special_tokens=True)) for ((ids, mask),) in data}


@given(st.lists(st.integers(0, 60), max_size=80), st.lists(st.integers(0, 99), max_size=30), st.integers(-5, 2**40))
def test_equal_rows_fall_on_one_side_and_more_rows_move_none_out_of_training(first, more, seed):
    first = [*first, 100, 101]
    train, held_out = map(numbers, splitting.split(load(rows(first), TOKENIZER), 0.3, seed))
    assert train and held_out and not train & held_out and train | held_out == set(first)
    _, later = map(numbers, splitting.split(load(rows([*more, *first[::-1]]), TOKENIZER), 0.3, seed))
    assert len(train & later) <= (len(train) == 1)  # which had to be kept for training


def test_the_share_is_about_right_whatever_the_model_the_wording_and_the_objective():
    table = rows(range(1000))
    _, held_out = splitting.split(load(table, TOKENIZER), 0.1, 0)
    assert 75 < len(held_out) < 125
    for data in (
        load(table, make_tokenizer(STYLES["gemma"])),
        load(table, TOKENIZER, DataConfig(prompt="Say: {question}", completion="{answer}!")),
        load(table, TOKENIZER, prompts=True),
        load(
            [{"prompt": r["question"], "chosen": r["answer"], "rejected": "x"} for r in table],
            TOKENIZER,
            preference=True,
        ),
    ):
        assert splitting.split(data, 0.1, 0)[1].positions.tolist() == held_out.positions.tolist()
    assert held_out.positions[:5].tolist() == [25, 37, 61, 72, 74]  # Stored runs depend on these.


@pytest.mark.parametrize("name", ["more.jsonl", "test.jsonl"])
def test_a_held_out_file_inside_the_folder_is_removed_and_counted(name, write):
    folder = write("all/train.jsonl", jsonl(rows(range(8)))).parent
    train, held_out = prepare(DataConfig(folder, write(f"all/{name}", jsonl(rows([7, 8, 9])))), TOKENIZER, seed=0)
    assert (numbers(train), numbers(held_out)) == (set(range(7)), {7, 8, 9})
    assert summary(train)[-1] == "Removed 4 examples: also held out"
    with pytest.raises(UserError, match=r"Every row of .* is also held out"):
        prepare(DataConfig(folder / name, folder / name), TOKENIZER, seed=0)


def test_no_source_trains_on_what_another_holds_out(write):
    first = {"path": [str(write("a.jsonl", jsonl(rows(range(20)))))], "eval_fraction": 0.3}
    as_messages = [{"messages": chat(f"Q{n}", f"{n}")} for n in range(30)]
    second = {"path": [str(write("b.jsonl", jsonl(as_messages)))], "weight": 2}
    train, held_out = values.datasets(DataFlags(sources=(first, second)), TOKENIZER, 0, "examples", Console())
    assert numbers(train) == set(range(30)) - numbers(held_out)
    assert train.removed == {"also held out": len(held_out)}


def test_prompts_that_differ_only_in_their_references_are_the_same():
    train, held_out = (
        load([{"prompt": p, "answer": a} for p in "AB"[:n]], TOKENIZER, prompts=True) for a, n in [("x", 2), ("y", 1)]
    )
    assert splitting.without(train, held_out).positions.tolist() == [1]


AWKWARD = [
    {"prompt": "A", "completion": "B", "context": "It sails at noon.", "notes": "for the crew"},
    {"prompt": "A", "completion": "B", "thumbs_down": True},
    {"prompt": chat("A", "Step 1:"), "completion": [{"role": "assistant", "content": "B", "reasoning_content": "R"}]},
    {"prompt": "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n", "completion": "B" * 3000},
] * 2


@pytest.mark.parametrize(("kind", "fingerprint"), [("examples", "a543a5d310b14360"), ("prompts", "567fd67d1563a4eb")])
def test_a_run_of_format_2_gets_the_examples_that_86f760d_gave_it(kind, fingerprint, write):
    config = Format2Config(write("a.jsonl", jsonl(AWKWARD)), eval_fraction=0.25, max_length=2048)
    assert prepare(config, TOKENIZER, seed=3, kind=kind)[0].fingerprint.startswith(fingerprint)


def test_it_keeps_the_rows_that_it_had_and_no_others(write):
    path = write("a.jsonl", jsonl([{"prompt": "A", "completion": c, "label": c == "B", "file": "a.png"} for c in "BC"]))
    templates = Format2Config(path, prompt="{prompt}", completion="{completion}")
    assert len(prepare(templates, TOKENIZER, seed=0)[0]) == 2
    path.write_text(path.read_text().replace("a.png", "a"))
    assert len(prepare(Format2Config(path, skip_bad_rows=True), TOKENIZER, seed=0)[0]) == 1
