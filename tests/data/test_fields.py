"""Every field of every row is used or refused, and the container makes no difference."""

import json
import re

import datasets
import numpy as np
import pytest
import torch

from fnqlora.data import DataConfig, load
from fnqlora.data.report import tallies
from fnqlora.errors import UserError
from tests.data.tiny import chat, jsonl, shown

A, B = chat("A", "B")
PLAIN, CHATML = {"messages": [A, B]}, DataConfig(template="chatml")


def call(arguments, key="arguments"):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", key: arguments}}]}


def targets(tokenizer, data):
    return [re.findall("(?s)«(.*?)»", shown(tokenizer, e).replace("<|im_end|>", "")) for item in data for e in item]


@pytest.mark.parametrize(
    "flag",
    [{"train": False}, {"Training": "false"}, {"loss": 0}, {"loss_weight": 0.0}, {"masked": True}, {"loss_mask": 0}],
    ids=str,
)
def test_a_reply_that_is_flagged_off_is_context(flag, tokenizer):
    rows = [{"messages": [A, B | {"content": "bad"} | flag, A, B]}]
    assert targets(tokenizer, load(rows, tokenizer)) == [["B"]]
    (before, after), *_ = targets(tokenizer, load(rows, tokenizer, DataConfig(train_on_all=True)))
    assert before.endswith("assistant\n") and "bad" not in before + after and "B" in after


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"label": False}, "'label' is False"),
        (PLAIN | {"kto_tag": "False"}, "'kto_tag'"),
        (PLAIN | {"label": "Bad"}, "'label' is 'Bad'"),
        (PLAIN | {"train": 0}, "'train' is 0"),
        (PLAIN | {"train": [False, True]}, "'train' would change"),
        (PLAIN | {"meta": {"train": False}}, "'meta.train' is False"),
        (PLAIN | {"image_1": {"path": "a"}}, "'image_1'"),
        (PLAIN | {"weight": 0.3}, "`extras`"),
        (PLAIN | {"images": ["a.png"]}, "the model cannot see"),
        (PLAIN | {"audio": "a.wav"}, "'audio'"),
        (PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}, "no keyword of the template"),
        (PLAIN | {"tools": [{"name": "f"}], "functions": [{"name": "g"}]}, "'functions'"),
        (PLAIN | {"history": [["only a question"]]}, "'history[0]'"),
        ({"messages": chat("A", "B", system="S"), "system": "T"}, "differs from the conversation's own"),
        ({"messages": [A, B | {"weight": 0.5}]}, "'messages[1].weight' must be 0 or 1"),
        ({"messages": [A, B | {"mask": True}]}, "Write it as 'train'"),
        ({"messages": [A, B | {"train_detail": [{"begin_offset": 0}]}]}, "'messages[1].train_detail'"),
        ({"messages": [A | {"train": True}, B]}, "`train_on_all`"),
        ({"messages": [A | {"images": [{"path": "a"}]}, B]}, "the model cannot see"),
        ({"messages": [A, B | {"content": [{"text": "B", "train": False}]}]}, "'messages[1].content[0].train'"),
        ({"messages": [A, B | {"content": ["one", "two"]}]}, "run together"),
        ({"messages": [A, {"role": "assistant", "text": "B"}]}, "'content' is missing"),
        ({"messages": [A, call("Hull", key="port")]}, "no part of a call"),
        ({"messages": [A, call({}), {"role": "tool", "content": [{"type": "audio"}]}, B]}, "Only text"),
    ],
)
def test_what_would_change_the_lesson_is_refused_in_any_row(row, message, tokenizer):
    with pytest.raises(UserError, match=f"row 2: .*{re.escape(message)}"):
        load([PLAIN, row], tokenizer, CHATML)


def test_packed_token_ids_are_refused(tokenizer):
    for packing in {"position_ids": [0, 1, 0, 1]}, {"seq_lengths": [2, 2]}, {"attention_mask": [1, 1, 2, 2]}:
        with pytest.raises(UserError, match="packed together"):
            load([{"input_ids": [5, 6, 7, 8], **packing}], tokenizer)


def test_the_rest_is_counted_at_every_depth(tokenizer):
    deep = {"messages": [A | {"content": [{"text": "A", "lang": "en"}], "name": "Zed"}, B | {"mood": 1}], "label": True}
    data = load([PLAIN, deep, deep | {"images": [], "note": None}], tokenizer)
    assert targets(tokenizer, data) == [["B"]] * 3
    assert tallies(data.stats) == [
        "Note on 2 rows: the template leaves out a turn's 'name' (first at row 2)",
        "Note on 2 rows: not used: 'label', 'messages[].content[].lang', 'messages[].mood' (first at row 2)",
    ]


def test_columns_that_the_user_chose_among_may_mean_anything(tokenizer):
    row = {"text": "A", "name": "B", "label": 0, "weight": 2.5, "image": "n7", "loss": 0}
    for config in DataConfig(prompt="{text}", completion="{name}"), DataConfig(shape="text"):
        assert "'label', 'weight', 'image'" in tallies(load([row], tokenizer, config).stats)[0]
    assert load([PLAIN | {"weight": 0.5}], tokenizer, DataConfig(extras=("weight",))).extras["weight"] == 0.5


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"instruction": "C", "output": "D", "history": [["A", "B"]], "system": "S"}, chat(*"ABCD", system="S")),
        ({"question": "C", "answer": "D", "history": '[["A", "B"]]'}, chat(*"ABCD")),
        ({"question": "A", "answer": "B", "system_prompt": "S"}, chat("A", "B", system="S")),
        ({"messages": [A | {"content": [{"type": "text", "value": "A"}], "loss_weight": 0.0}, B]}, [A, B]),
        ({"messages": [A, call({"x": 1}, key="parameters")]}, [A, call({"x": 1})]),
        ({"messages": [A, B | {"content": "B<|im_end|>\n"}]}, [A, B]),
        ({"messages": np.array([A, B])}, [A, B]),
        ({"prompt": json.dumps([A]), "completion": json.dumps([B])}, [A, B]),
        ({"messages": chat(*"ABCD"), "history": [["A", "B"]]}, chat(*"ABCD")),
        (PLAIN | {"history": "[2019] flu", "video_url": "https://example.org/watch"}, [A, B]),
        ({"instruction": "A", "input": np.float32("nan"), "output": "B"}, [A, B]),
        ({"question": "A", "answer": torch.tensor(7)}, chat("A", "7")),
    ],
)
def test_other_spellings_are_read_whole(row, same, tokenizer):
    assert load([row], tokenizer, CHATML).fingerprint == load([{"messages": same}], tokenizer, CHATML).fingerprint


@pytest.mark.parametrize("result", [["x", "y"], [{"text": "é", "n": 2}], {"ok": True}, [], [1, None]], ids=str)
def test_a_tool_s_result_is_its_json(result, tokenizer):
    rows = [{"messages": [A, call({}), {"role": "tool", "content": result}, B]}]
    text = shown(tokenizer, load(rows, tokenizer, CHATML)[0][0])
    assert f"tool\n{json.dumps(result, ensure_ascii=False)}<|im_end|>" in text


def test_a_tool_keeps_its_own_names(tokenizer):
    data = load([PLAIN | {"tools": [{"name": "f", "inputSchema": {"Port": 1}}]}], tokenizer, CHATML)
    assert '{"name": "f", "inputSchema": {"Port": 1}}' in shown(tokenizer, data[0][0])


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "A"}], "system": "S"}
        | {"chosen": {"from": "gpt", "value": "Y"}, "rejected": {"from": "gpt", "value": "N"}},
        {"messages": chat("A", system="S"), "chosen": "Y", "rejected": "N"},
        {"messages": chat("A", "Y", system="S"), "chosen": "Y", "rejected": "N"},
        {"prompt": "A"}
        | {side: [*chat(system="S"), B | {"content": x}] for side, x in (("chosen", "Y"), ("rejected", "N"))},
        {"prompt": chat(system="S"), "chosen": chat("A", "Y"), "rejected": chat("A", "N")},
    ],
)
def test_pairs_keep_their_whole_prompt(row, tokenizer):
    expected = load([{"prompt": "A", "system": "S", "chosen": "Y", "rejected": "N"}], tokenizer, preference=True)
    data = load([row], tokenizer, preference=None)
    assert data.fingerprint == expected.fingerprint and not tallies(data.stats)


def test_json_s_numbers_stay_as_written_and_no_value_is_overwritten(tokenizer, write):
    numbers = ["1.50", "0.00001", "1E3", "-7"]
    lines = [f'{{"question": "A", "answer": {number}}}' for number in numbers]
    for path in write("a.jsonl", "\n".join(lines)), write("a.json", f"[{','.join(lines)}]"):
        assert targets(tokenizer, load(path, tokenizer)) == [[number] for number in numbers]
    for twice in '"answer": "C"', '"x": {"y": 1, "y": 2}':
        with pytest.raises(UserError, match="given twice"):
            load(write("b.jsonl", f'{{"question": "A", "answer": "B", {twice}}}'), tokenizer)


def test_a_text_that_has_its_end_token_gets_no_second(tokenizer):
    assert shown(tokenizer, load([{"text": "AB</s>\n"}], tokenizer)[0][0]) == "A«B</s>»"


TURNS = [[A, call({"x": 1})], [A | {"name": "Zed"}, B | {"train": False}, A, call({"y": [0.5], "x": 2})]]
LABELS = datasets.Features(question=datasets.Value("string"), answer=datasets.ClassLabel(names=["no", "yes"]))
FLOATS = datasets.Features(question=datasets.Value("string"), answer=datasets.Value("float32"))


@pytest.mark.parametrize(
    ("rows", "features"),
    [
        ([{"messages": [A, call({key: 1})]} for key in "xy"], None),
        ([{"messages": turns} for turns in TURNS], datasets.Features(messages=datasets.List(datasets.Json()))),
        ([{"messages": [A, call({"x": None})]}], datasets.Features(messages=datasets.Json())),
        ([PLAIN | {"text": None, "system": None}, PLAIN | {"text": "A", "system": "S"}], None),
        ([{"question": "A", "answer": "yes"}], LABELS),
        ([{"question": "A", "answer": 0.1}], FLOATS),
    ],
)
def test_every_container_gives_the_same_tokens(rows, features, tokenizer, write, tmp_path):
    table = datasets.Dataset.from_list(rows, features)
    table.to_parquet(tmp_path / "a.parquet")
    containers = (
        rows,
        write("a.jsonl", jsonl(rows)),
        tmp_path / "a.parquet",
        table.with_format("arrow"),
        table.to_iterable_dataset(),
    )
    found = [load(container, tokenizer, CHATML) for container in containers]
    assert [[shown(tokenizer, e) for (e,) in data] for data in found] == [
        [shown(tokenizer, e) for (e,) in found[0]]
    ] * 5


def test_a_list_inside_an_object_is_the_rows(tokenizer, write):
    expected = load([PLAIN] * 2, tokenizer).fingerprint
    for indent in None, 1:
        data = load(write("a.json", json.dumps({"version": 2, "rows": [PLAIN] * 2}, indent=indent)), tokenizer)
        assert data.fingerprint == expected and "'version' is left out" in tallies(data.stats)[0]
        assert len(load(write("b.json", json.dumps({"tools": [{"name": "f"}]} | PLAIN)), tokenizer, CHATML)) == 1
    with pytest.raises(UserError, match="'train', 'test'"):
        load(write("c.json", json.dumps({"train": [PLAIN], "test": [PLAIN]})), tokenizer)


@pytest.mark.parametrize(
    ("names", "mixed"),
    [
        (["train.jsonl", "test.jsonl"], True),
        (["data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"], True),
        (["train/a.jsonl", "dev/a.jsonl"], True),
        (["sums_train.jsonl", "sums_val.jsonl"], True),
        (["data.jsonl", "test.jsonl"], True),
        (["data.jsonl", "data_test.jsonl"], True),
        (["trainData.jsonl", "holdoutData.jsonl"], True),
        (["dev/a.jsonl", "ops/a.jsonl", "dog_training.jsonl", "blood_test.jsonl"], False),
        (["train-0.jsonl", "train-1.jsonl", "more.jsonl"], False),
        (["test-0.jsonl", "test-1.jsonl"], False),
        (["contest.jsonl", "dev_tools.jsonl", "trains.jsonl"], False),
    ],
    ids=str,
)
def test_a_folder_s_splits_are_never_mixed(names, mixed, tokenizer, write, tmp_path):
    for name in names:
        write(f"folder/{name}", jsonl([PLAIN]))
    write("folder/more.jsonl.zst", "")
    if mixed:
        with pytest.raises(UserError, match="several splits"):
            load(tmp_path / "folder", tokenizer)
    else:
        data = load(tmp_path / "folder", tokenizer)
        assert len(data) == len(names) and "'more.jsonl.zst'" in tallies(data.stats)[0]
