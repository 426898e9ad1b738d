import json
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from fnqlora.cli.data import show_data
from fnqlora.data import DataConfig, load, task
from fnqlora.data.loading import prepare
from fnqlora.errors import UserError
from tests.data.tiny import jsonl

ROWS = [{"question": f"[bold]{number}[/red] \x1b[2J", "answer": f"R{number}"} for number in range(20)]


def replies(tokenizer, data):
    return [tokenizer.decode(ids[mask], skip_special_tokens=True) for ((ids, mask),) in data]


def test_the_held_out_share_is_seeded_and_disjoint(tokenizer, write):
    config = DataConfig(path=write("a.jsonl", jsonl(ROWS)), eval_fraction=0.25)
    (train, held_out), again, other = (prepare(config, tokenizer, seed=seed) for seed in (0, 0, 1))
    assert 2 <= len(held_out) <= 8
    assert sorted(replies(tokenizer, train) + replies(tokenizer, held_out)) == sorted(r["answer"] for r in ROWS)
    assert train.fingerprint == again[0].fingerprint != other[0].fingerprint


def test_nothing_is_held_out_unless_asked_for(tokenizer, write):
    path, other = write("a.jsonl", jsonl(ROWS)), write("b.jsonl", jsonl(ROWS[:1]))
    assert prepare(DataConfig(path=path), tokenizer, seed=0)[1] is None
    assert replies(tokenizer, prepare(DataConfig(path=path, eval_path=other), tokenizer, seed=0)[1]) == ["R0"]
    with pytest.raises(UserError, match="leaves no example"):
        prepare(DataConfig(path=other, eval_fraction=0.1), tokenizer, seed=0)


def test_views_compose(tokenizer):
    data = load(ROWS, tokenizer)
    view = data.select([12, 3, 7]).select([2, 0])
    assert replies(tokenizer, view) == ["R7", "R12"]
    assert view.lengths.tolist() == [len(example.mask) for (example,) in view]
    assert view.fingerprint == data.select([7, 12]).fingerprint != data.select([12, 7]).fingerprint


def test_the_built_in_task_has_checkable_answers_and_unseen_held_out_orders(tokenizer):
    train, held_out = prepare(DataConfig(), tokenizer, seed=0)
    assert (len(train), len(held_out)) == (512, 16)
    assert not set(replies(tokenizer, train)) & set(replies(tokenizer, held_out))
    for row in task.generate()[0]:
        assert all(str(value) in row["prompt"] for value in json.loads(row["completion"]).values())


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 1},
        {"eval_fraction": float("nan")},
        {"eval_fraction": 0.1, "eval_path": "b.jsonl"},
        {"completion": "{answer}"},
        {"prompt": "{question}"},
        {"prompt": "question", "completion": "{answer}"},
        {"overlong": "trim"},
    ],
)
def test_bad_settings_name_their_argument(tokenizer, settings):
    with pytest.raises(UserError, match=f"`{next(iter(settings))}`"):
        load(ROWS, tokenizer, DataConfig(**settings))


def test_the_config_survives_json():
    config = DataConfig(path=Path("a.jsonl"), template=Path("t.jinja"))
    assert DataConfig(**json.loads(json.dumps(asdict(config)))) == config and config.path == ("a.jsonl",)


def test_the_config_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'pyarrow', 'datasets'}"
    code = f"import sys, fnqlora.data.config; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_show_data_marks_targets_and_dumps_in_file_order(tokenizer, write, tmp_path, capsys):
    path, dump = write("a.jsonl", jsonl(ROWS)), tmp_path / "dump.jsonl"
    train, held_out = prepare(DataConfig(path=path, eval_fraction=0.25), tokenizer, seed=0, progress=True)
    show_data(train, held_out, tokenizer, samples=2, dump=dump)
    printed = capsys.readouterr().out
    assert "20 rows, shape: question-answer" in printed and f"Held out: {len(held_out)} examples" in printed
    assert sum(map(int, re.findall(r"# *(\d+)$", printed, re.MULTILINE))) == 20 - len(held_out)
    assert len(re.findall(r"(?s)\[bold\](\d+)\[/red\] \\x1b\[2J.*?\n\[\[R\1<\|im_end\|>\]\]", printed)) == 2
    assert load(dump, tokenizer).fingerprint == load(ROWS, tokenizer).fingerprint


def test_show_data_gives_both_sides_of_a_pair(tokenizer, tmp_path, capsys):
    data = load([{"prompt": "A", "chosen": "Y", "rejected": "N"}], tokenizer, preference=True)
    show_data(data, None, tokenizer, samples=3, dump=tmp_path / "dump.jsonl")
    assert re.findall(r"\[\[(\w)<", capsys.readouterr().out) == ["Y", "N"]
    lines = (tmp_path / "dump.jsonl").read_text().splitlines()
    assert [json.loads(line)["side"] for line in lines] == ["chosen", "rejected"]
