import json
import re

import pytest

from fnqlora.data import DataConfig, load
from fnqlora.data.report import summary
from fnqlora.errors import UserError
from tests.data.tiny import chat, shown

A, B = chat("A", "B")
PARTS = [{"type": "text", "text": "A"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [A | {"content": PARTS}, B | {"tool_calls": None}], "tools": None},
        {" Messages ": [{"Role": " USER ", "Content": "A"}, B]},
        {"messages": json.dumps([A, B])},
        {"id": 3, "conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}]},
        {"instruction": "A", "output": "B"},
        {"instruction": "A", "input": None, "output": "B"},
        {"instruction": "A", "input": float("nan"), "output": "B"},
        {"prompt": "A", "completion": "B"},
        {"prompt": [A], "completion": [B]},
        {"Question": "A", "Answer": "B"},
    ],
)
def test_every_shape_equals_messages(tokenizer, row):
    assert load([row], tokenizer).fingerprint == load([{"messages": [A, B]}], tokenizer).fingerprint


def test_alpaca_input_and_a_system_column(tokenizer):
    data = load([{"system": "S", "instruction": "A", "input": "I", "output": 7}], tokenizer)
    assert data.fingerprint == load([{"messages": chat("A\n\nI", "7", system="S")}], tokenizer).fingerprint


def test_templates_over_columns(tokenizer):
    config = DataConfig(prompt="{{Sort}} {My Text}", completion='{"label": "{kind}"}')
    data = load([{"my text": "{kind}", "kind": "K"}], tokenizer, config)
    assert data.fingerprint == load([{"messages": chat("{Sort} {kind}", '{"label": "K"}')}], tokenizer).fingerprint


@pytest.mark.parametrize(
    ("extra", "mask"),
    [
        ({}, [0, 1, 1, 1]),
        ({"labels": [-100, -100, 7, 0]}, [0, 0, 1, 1]),
        ({"mask": [True, False, True, False]}, [0, 0, 1, 0]),
        ({"attention_mask": [1, 1, 1, 0]}, [0, 1, 1]),
    ],
)
def test_token_ids(tokenizer, extra, mask):
    data = load([{"input_ids": [5, 6, 7, 0], **extra}], tokenizer)
    assert [array.tolist() for array in data[0][0]] == [[5, 6, 7, 0][: len(mask)], mask]
    assert data.template is None


def test_unused_columns_are_reported(tokenizer):
    data = load([{"id": 1, "topic": "C", "question": "A", "answer": "B"}], tokenizer)
    assert summary(data)[-1] == "Note on 1 row: not used: 'id', 'topic' (first at row 1)"


def test_shape_settles_an_ambiguity(tokenizer):
    row = {"instruction": "A", "output": "B", "text": "T: A B"}
    assert shown(tokenizer, load([row], tokenizer, DataConfig(shape="text"))[0][0]) == "T«: A B</s>»"


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"category": "c", "text": "t"}, "`prompt='{text}', completion='{category}'`"),
        ({"instruction": "A", "output": "B", "text": "T"}, "`shape='alpaca'` or `shape='text'`"),
        ({"system_prompt": "s", "question": "q", "response": "r"}, "`prompt='{question}', completion='{response}'`"),
        ({"en": "a", "de": "b"}, "`prompt='{en}', completion='{de}'`"),
        ({"question": "A"}, "field 'answer' is missing"),
        ({"question": "A", "answer": {"text": "B"}}, "field 'answer' is an object, where text belongs"),
        ({"question": None, "answer": "B"}, "field 'question' is null"),
        ({"question": "\ud83d", "answer": "B"}, "field 'question' holds a broken character"),
        ({"text": "a", "Text": "b"}, "the same name twice"),
        ({"messages": [A, B | {"role": "narrator"}]}, "'messages[1].role' has the unknown role 'narrator'"),
        (
            {"messages": [A | {"content": [{"type": "video"}]}, B]},
            "'messages[0].content[0]' is a part of type",
        ),
        ({"messages": [A, "B"]}, "'messages[1]' is text, where an object"),
        ({"messages": [A, B] * 501}, "limit of 1,000 turns"),
        ({"messages": nested(5000)}, "limit of 64 levels"),
        ({"input_ids": [1, 10**6]}, "'input_ids' holds 1000000"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "not shifted"),
        ({"input_ids": [1, 2], "mask": [1]}, "'mask' has 1 values for 2 tokens"),
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "Pass `preference=True`"),
        (7, "the row is a number"),
    ],
)
def test_bad_rows_are_named(tokenizer, row, message):
    with pytest.raises(UserError, match=f"the list, row 1: .*{re.escape(message)}"):
        load([row], tokenizer)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("A", "B", "C"), "chosen": "Y", "rejected": "N"},
        {"prompt": chat("A", "B", "C"), "chosen": [B | {"content": "Y"}], "rejected": [B | {"content": "N"}]},
        {"prompt": "C", "chosen": chat("A", "B", "C", "Y"), "rejected": chat("A", "B", "C", "N")},
    ],
)
def test_only_the_last_reply_of_a_pair_is_a_target(tokenizer, row):
    data = load([row], tokenizer, preference=True)
    start = tokenizer.apply_chat_template(chat("A", "B", "C"), add_generation_prompt=True, tokenize=False)
    assert [shown(tokenizer, example) for example in data[0]] == [f"{start}«{x}<|im_end|>»\n" for x in "YN"]
    assert data.lengths.tolist() == [sum(len(example.mask) for example in data[0])]


def test_a_pair_shares_its_prompt_when_a_reply_merges_with_it(tokenizer):
    chosen, rejected = load([{"prompt": "A", "chosen": "\n\nY", "rejected": "N"}], tokenizer, preference=True)[0]
    start = chosen.mask.argmax()
    assert rejected.mask.argmax() == start and chosen.input_ids[start] != rejected.input_ids[start]
    assert chosen.input_ids[:start].tolist() == rejected.input_ids[:start].tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "A", "answer": "B"}, "`preference=True` needs"),
        ({"chosen": chat("A", "Y"), "rejected": chat("C", "N")}, "differ only in their last turn"),
        ({"chosen": "Y", "rejected": "N"}, "'prompt' is missing"),
        ({"prompt": "A", "chosen": "Y", "rejected": "Y"}, "chosen and rejected are the same"),
    ],
)
def test_bad_pairs(tokenizer, row, message):
    with pytest.raises(UserError, match=message):
        load([row], tokenizer, preference=True)
