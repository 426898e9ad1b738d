"""`generate`, `eval` and `export` use an adapter as it was trained."""

import csv
import dataclasses
import json
import re
import shutil

import pytest
import yaml

import fnqlora as fq
from fnqlora.cli import main
from fnqlora.core import generation
from fnqlora.data import questions
from fnqlora.io.export import predictions
from tests import families, helpers
from tests.data.test_prompts import MARKED
from tests.data.tiny import make_tokenizer

REPLIES = {"a": "yes\nsir", "b": "no"}


def echo(model, base, lora, requests, sampling, stop, emit):
    for index, prompt, *_ in requests:
        emit(index, prompt[1:], True)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A run that knows a table by heart, under a template that marks the newline after a turn's end."""
    folder, tokenizer = tmp_path_factory.mktemp("learned"), make_tokenizer(MARKED)
    model = families.save("llama2", folder / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 7], "top_k": 3}))
    rows = helpers.write_jsonl(folder / "rows.jsonl", [{"x": x, "y": y} for x, y in REPLIES.items()])
    flags = ["--model", model, "--data.path", rows, "--data.prompt", "Say {x}!", "--data.completion", "{y}"]
    flags += ["--quantize", "none", "--max-steps", 80, "--optim.lr", 0.02, "--lora.targets", "all-linear", "lm_head"]
    main(["train", *map(str, flags), "--device", "cpu", "--out", str(folder / "run")])
    main(["export", str(folder / "run"), "--to", str(folder / "exported")])
    return folder


def test_an_answer_is_streamed_in_whole_characters(learned, capsys, monkeypatch):
    text, shown = "Zoë 🙂 ok", []
    tokens = fq.load_tokenizer(learned / "model").encode(text, add_special_tokens=False)

    def decode(model, base, lora, requests, sampling, stop, emit):
        capsys.readouterr()
        for count in range(1, len(tokens) + 1):
            emit(0, tokens[:count], count == len(tokens))
            shown.append(capsys.readouterr().out)

    monkeypatch.setattr(generation, "decode", decode)
    main(["generate", str(learned / "run"), "--prompt", "a"])
    assert "".join(shown[:-1]).startswith("Zoë 🙂") and "".join(shown) == text + "\n"


@pytest.mark.parametrize("name", ["run", "run/adapter", "exported"])
def test_every_form_of_it_answers_and_scores_alike(name, learned, cli):
    for prompt, reply in *REPLIES.items(), ("Say b!", "no"):
        assert cli("generate", learned / name, "--prompt", prompt) == reply + "\n"
    found, expected = (
        json.loads(cli("eval", learned / each, "--data.path", learned / "rows.jsonl", "--exact-match", "--json", *more))
        for each, more in ((name, []), ("run", ["--quantize", "none"]))
    )
    assert found == expected and found["adapter"]["exact_match"] == 1


def test_the_stops_are_the_same_in_python_and_in_a_merged_model(learned, cli, tmp_path):
    tokenizer = fq.load_tokenizer(learned / "exported")
    stops = [5, 7, tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert "original" in cli("export", learned / "run", "--format", "merged", "--to", tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == stops

    model, base = fq.load(learned / "model", quantize="none", device="cpu")
    model, lora = fq.load_adapter(learned / "exported", model)
    turns = [{"role": "user", "content": "Say a!"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert tokenizer.decode(fq.generate(model, base, lora, [prompt])[0]) == "yes\nsir<|im_end|>"
    assert model.stop_tokens == stops


def test_the_system_turn_of_all_the_data_is_the_default(tiny, cli, tmp_path, monkeypatch):
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"system": "Be brief.", "prompt": "a", "completion": "b"}])
    cli("train", "--model", tiny, "--data.path", rows, "--out", tmp_path / "run")
    monkeypatch.setattr(generation, "decode", echo)
    for more, start in ([], "System: Be brief.\n\n"), (["--system", "Hm."], "System: Hm.\n\n"), (["--system", ""], ""):
        assert cli("generate", tmp_path / "run", "--prompt", "c", *more) == f"{start}User: c\n\nAssistant:\n"


def test_eval_never_scores_rows_that_were_trained_on(flags, sums, cli, tmp_path):
    rows, run = shutil.copy(sums, tmp_path / "rows.jsonl"), tmp_path / "run"
    cli("train", *flags, "--data.path", rows, "--data.eval-fraction", 0.3, "--out", run)
    swapped = "--data.prompt", "{answer}", "--data.completion", "{question}"
    assert "keep other rows" in cli("eval", run, *swapped, fails=True)
    assert cli("eval", run) == cli("eval", run, "--data.max-length", 500)
    rows.write_text("".join(reversed(sums.read_text().splitlines(keepends=True))))
    assert "has changed since it was trained" in cli("eval", run, fails=True)


def test_a_held_out_file_needs_no_training_file_and_its_change_is_told(flags, sums, cli, tmp_path):
    train, held_out = (shutil.copy(sums, tmp_path / name) for name in ("a.jsonl", "b.jsonl"))
    train.write_text(sums.read_text().replace("What", "How much"))
    cli("train", *flags, "--data.path", train, "--data.eval-path", held_out, "--out", tmp_path / "run")
    train.unlink()
    assert "Warning" not in cli("eval", tmp_path / "run")
    held_out.write_text(sums.read_text().partition("\n")[2])
    assert "b.jsonl has changed" in cli("eval", tmp_path / "run")


def test_exact_match_compares_replies_even_if_everything_was_a_target(learned, cli):
    flags = "--data.path", learned / "rows.jsonl", "--data.train-on-all", "--exact-match", "--json"
    assert json.loads(cli("eval", learned / "run", *flags))["adapter"]["exact_match"] == 1


def test_the_tools_of_all_the_data_are_offered_again(tiny, cli, tmp_path, monkeypatch):
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"tools": [{"name": "f"}], "prompt": "a", "completion": "b"}])
    cli("train", "--model", tiny, "--data.path", rows, "--out", tmp_path / "run")
    monkeypatch.setattr(generation, "decode", echo)
    assert cli("generate", tmp_path / "run", "--prompt", "c").startswith('Tools: [{"name": "f"}]')


def test_what_differs_from_training_is_told(learned, sums, cli, tmp_path):
    for each in "run", "exported":
        assert (
            "lacks the columns" in (output := cli("eval", learned / each, "--data.path", sums))
            and "10 examples" in output
        )
    assert "10 examples" in cli("eval", learned / "run", "--data.path", sums, "--data.shape", "question-answer")
    other = shutil.copytree(learned / "model", tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("1e-06", "1e-05"))
    assert "not those that were trained on" in cli("generate", learned / "exported", "--model", other, "--prompt", "a")


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_each_row_gets_its_prediction_in_order(suffix, learned, cli, tmp_path):
    """The replies differ in length, so rows finish out of order. No row has a label."""
    rows = [{"id": f"{n:03}", "X": "ab"[n % 3 > 0], "prediction": "old"} for n in range(150)]
    rows[7] = rows[7] | {"note": "é\u2028"}
    source = helpers.write_jsonl(tmp_path / "new.jsonl", rows)
    output = cli("generate", learned / "run", "--data.path", source, "--to", to := tmp_path / f"out{suffix}")
    assert "Rows: 150/150" in output
    renamed = [{"prediction_in_data" if name == "prediction" else name: x for name, x in row.items()} for row in rows]
    expected = [row | {"prediction": REPLIES[row["X"]]} for row in renamed]
    assert [{name: x for name, x in row.items() if x} for row in read(to)] == expected
    assert "never overwritten" in cli("generate", learned / "run", "--data.path", source, "--to", to, fails=True)


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.csv", "y;x\nno;a\n;b\n", []),
        ("a.txt", "a\n\nb", []),
        ("a.tsv", "other\tid\na\t1\nb\t2\n", ["--data.prompt", "Say {other}!"]),
        (
            "a.json",
            json.dumps([{"messages": [{"role": "user", "content": f"Say {x}!"}]} for x in "ab"]),
            ["--data.shape", "messages"],
        ),
    ],
)
def test_any_kind_of_file_is_labelled(name, text, flags, learned, cli, tmp_path):
    (tmp_path / name).write_text(text)
    cli("generate", learned / "exported", "--data.path", tmp_path / name, "--to", tmp_path / "out.jsonl", *flags)
    assert [row["prediction"] for row in read(tmp_path / "out.jsonl")] == list(REPLIES.values())


USER, REPLY = {"role": "user", "content": "asked"}, {"role": "assistant", "content": "reply"}


@pytest.mark.parametrize(
    ("row", "trained_on"),
    [
        ({"instruction": "asked", "output": "reply", "prompt": "asked reply"}, []),
        ({"instruction": "asked", "prompt": "other"}, ["alpaca"]),
        ({"prompt": "other", "messages": [USER, REPLY]}, []),
        ({"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "no"}]}, ["preference"]),
        ({"prompt": "asked"}, ["preference"]),
        ({"text": "asked"}, ["messages"]),
    ],
)
def test_a_row_asks_what_it_would_in_training(row, trained_on, tmp_path):
    (question,) = questions.read(fq.data.DataConfig(helpers.write_jsonl(tmp_path / "a.jsonl", [row])), trained_on)
    assert [turn.message for turn in question.asked.turns] == [USER]


def test_a_bad_row_is_found_before_any_work_or_keeps_its_place(learned, cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": "a"}\n{"z": 1}\n{oops\n{"x": "b"}\n')
    command = "generate", learned / "run", "--data.path", tmp_path / "a.jsonl", "--to", tmp_path / "out.jsonl"
    assert "line 2: field 'x' is missing" in cli(*command, fails=True) and not (tmp_path / "out.jsonl").exists()
    assert "No prediction for 2 rows" in cli(*command, "--data.skip-bad-rows")
    assert [row["prediction"] for row in read(tmp_path / "out.jsonl")] == [REPLIES["a"], None, None, REPLIES["b"]]


def test_an_interrupted_file_is_absent_and_the_same_command_goes_on(learned, cli, tmp_path, monkeypatch):
    passes, advance, answered = iter(range(8)), generation.RunningBatch.advance, set()

    def interrupted(batch, emit):
        if passes and next(passes, None) is None:
            raise KeyboardInterrupt
        answered.update(sequence.index for sequence in batch.waiting)
        return advance(batch, emit)

    monkeypatch.setattr(generation.RunningBatch, "advance", interrupted)
    source, to = helpers.write_jsonl(tmp_path / "a.jsonl", [{"x": "b", "n": n} for n in range(300)]), tmp_path / "b.csv"
    command = "generate", learned / "run", "--data.path", source, "--to", to
    done = int(re.search(r"(\d+) rows answered", cli(*command, fails=True))[1])
    assert 0 < done < 300 and not to.exists()
    kept = (aside := tmp_path / "b.csv.partial").read_bytes() + b'[{"x": "cut sho'
    passes = None
    for more, first in (["--max-new-tokens", 9], 0), ([], done):  # Other flags make other work.
        aside.write_bytes(kept)
        answered.clear()
        cli(*command, *more)
        assert min(answered) == first and sorted(tmp_path.iterdir()) == [source, to]
        assert read(to) == [{"x": "b", "n": str(n), "prediction": "no"} for n in range(300)]
        to.unlink()
    aside.write_text("mine")
    assert "never overwritten" in cli(*command, fails=True) and aside.read_text() == "mine"


def test_columns_keep_their_spelling_at_any_destination(learned, cli, tmp_path):
    (source := tmp_path / "a.csv").write_text("Ticket ID,X,Y,Prediction\n007,b,no,old\n")
    (tmp_path / "empty.csv").touch()
    (link := tmp_path / "link.csv").symlink_to(tmp_path / "empty.csv")
    cli("generate", learned / "run", "--data.path", source, "--to", link)
    cli("eval", learned / "run", "--data.path", source, "--predictions", deep := tmp_path / "a" / "b" / "c.csv")
    expected = {"Ticket ID": "007", "X": "b", "Y": "no", "Prediction_in_data": "old", "prediction": "no"}
    assert link.is_symlink() and read(link) == [expected]
    assert read(deep) == [expected | {"reference": "no", "correct": "true"}]
    assert "is no folder" in cli("generate", tmp_path, "--data.path", source, "--to", source / "x.csv", fails=True)


def test_no_cell_becomes_a_formula(tmp_path):
    dangerous, harmless = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\tx"], ["-2.5", "a=b", 'x,"y"\nz']
    with predictions.writing(tmp_path / "out.csv") as progress:
        for text in dangerous + harmless:
            progress.add({"=own": text}, {"prediction": text})
    expected = [*(f"'{text}" for text in dangerous), *harmless]
    assert read(tmp_path / "out.csv") == [{"'=own": text, "prediction": text} for text in expected]


def test_eval_writes_each_row_and_shows_the_wrong_ones(learned, cli, tmp_path):
    rows = [{"x": "b", "y": "no", "id": 1}, {"x": "b", "y": "maybe", "id": 2}]
    source, to = helpers.write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out.jsonl"
    output = cli("eval", learned / "run", "--data.path", source, "--predictions", to, "--no-base")
    assert read(to) == [row | {"prediction": "no", "reference": row["y"], "correct": row["y"] == "no"} for row in rows]
    assert "a.jsonl, line 2: 'Say b!'" in output and "line 1:" not in output.partition("wrong")[2]
    assert "50.0%" in output and "\nbase" not in output


@pytest.mark.parametrize("format", ["peft", "merged"])
def test_a_card_has_the_result_and_nothing_private(format, flags, tmp_path, cli):
    rows = [{"system": "SECRET", "question": f"SECRET {n}", "answer": "SECRET"} for n in range(10)]
    flags += ["--data.path", helpers.write_jsonl(tmp_path / "SECRET.jsonl", rows), "--data.eval-fraction", 0.2]
    cli("train", *flags, "--max-steps", 2, "--eval-every", 1, "--checkpoint.every", 1, "--out", run := tmp_path / "run")
    cli("export", run, "--format", format, "--step", 1, "--to", tmp_path / "out")
    cli("export", shutil.copytree(run / "adapter", tmp_path / "bare"), "--format", format, "--to", tmp_path / "last")
    losses = [f"{row['eval_loss']:.4f}" for row in helpers.metrics(run, "eval_loss")]
    for folder, step in (tmp_path / "out", 1), (tmp_path / "last", 2), (run / "adapter", 2):
        card = (folder / "README.md").read_text()
        assert "fnqlora" in yaml.safe_load(card.split("---\n")[1])["tags"] and "| `optim.lr` | `0.003` |" in card
        assert [loss in card for loss in losses] == [True, step == 1, step == 2]
        assert "SECRET" not in card and str(tmp_path.parent) not in card
    if format == "merged":
        assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


def test_a_card_names_a_hub_base_and_spares_a_users_own(tmp_path):
    model, base = fq.testing.tiny_model()
    model, lora = dataclasses.replace(model, name="owner/name", revision="abc123"), fq.init_lora(fq.key(0), model, base)
    fq.save_adapter(tmp_path, model, lora)
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "owner/name" and "abc123" in card
    (tmp_path / "README.md").write_text("mine")
    fq.save_adapter(tmp_path, model, lora)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_missing_llama_cpp_is_explained_before_any_work(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    export = "export", tmp_path / "not even a run", "--format", "gguf", "--to", tmp_path / "out"
    assert "git clone" in cli(*export, fails=True) and "llama-quantize" not in cli(*export, fails=True)
    (tmp_path / "convert_hf_to_gguf.py").write_text("import a_missing_module")
    assert "conda install" in cli(*export, "--gguf-type", "q4_k_m", fails=True)
    assert "No module named 'a_missing_module'" in cli(*export, fails=True) and not (tmp_path / "out").exists()
