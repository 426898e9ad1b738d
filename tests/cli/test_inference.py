"""`generate`, `eval` and `export` use an adapter as it was trained."""

import json
import shutil

import pytest

import fnqlora as fq
from fnqlora.cli import main
from tests import families, helpers
from tests.data.test_prompts import MARKED
from tests.data.tiny import make_tokenizer

REPLIES = {"a": "yes\nsir", "b": "no"}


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
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": stops, "top_k": 3}

    model, base = fq.load(learned / "model", quantize="none", device="cpu")
    model, lora = fq.load_adapter(learned / "exported", model)
    turns = [{"role": "user", "content": "Say a!"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert tokenizer.decode(fq.generate(model, base, lora, [prompt])[0]) == "yes\nsir<|im_end|>"
    assert model.stop_tokens == stops


def test_the_system_turn_of_all_the_data_is_the_default(tiny, cli, tmp_path, monkeypatch):
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"system": "Be brief.", "prompt": "a", "completion": "b"}])
    cli("train", "--model", tiny, "--data.path", rows, "--out", tmp_path / "run")
    monkeypatch.setattr("fnqlora.cli.generate.generate", lambda model, base, lora, prompts, **_: [prompts[0][1:]])
    for more, start in ([], "System: Be brief.\n\n"), (["--system", "Hm."], "System: Hm.\n\n"), (["--system", ""], ""):
        assert cli("generate", tmp_path / "run", "--prompt", "c", *more) == f"{start}User: c\n\nAssistant:\n"


def test_eval_never_scores_rows_that_were_trained_on(flags, sums, cli, tmp_path):
    rows, run = shutil.copy(sums, tmp_path / "rows.jsonl"), tmp_path / "run"
    cli("train", *flags, "--data.path", rows, "--data.eval-fraction", 0.3, "--out", run)
    assert "keep other rows" in cli("eval", run, "--data.max-length", 45, "--data.overlong", "drop", fails=True)
    assert "3 examples" in cli("eval", run, "--data.max-length", 500)
    rows.write_text("".join(reversed(sums.read_text().splitlines(keepends=True))))
    assert "has changed since it was trained" in cli("eval", run, fails=True)


def test_a_held_out_file_needs_no_training_file_and_its_change_is_told(flags, sums, cli, tmp_path):
    train, held_out = (shutil.copy(sums, tmp_path / name) for name in ("a.jsonl", "b.jsonl"))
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
    monkeypatch.setattr("fnqlora.cli.generate.generate", lambda model, base, lora, prompts, **_: [prompts[0][1:]])
    assert cli("generate", tmp_path / "run", "--prompt", "c").startswith('Tools: [{"name": "f"}]')


def test_what_differs_from_training_is_told(learned, sums, cli, tmp_path):
    assert "lacks the columns" in cli("eval", learned / "exported", "--data.path", sums)
    assert "'x' is missing" in cli("eval", learned / "run", "--data.path", sums, fails=True)
    assert "10 examples" in cli("eval", learned / "run", "--data.path", sums, "--data.shape", "question-answer")
    other = shutil.copytree(learned / "model", tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("1e-06", "1e-05"))
    assert "not those that were trained on" in cli("generate", learned / "exported", "--model", other, "--prompt", "a")

    onward = "train", "--model", learned / "model", "--data.path", sums, "--lora.init-from", learned / "run"
    output = cli(*onward, "--data.template", "plain", "--out", tmp_path / "a")
    assert "trained with --quantize none" in output and "another chat template" in output
    output = cli(*onward, "--quantize", "none", "--out", tmp_path / "b")
    assert "was trained with" not in output
