"""Every number and text of every command has a limit, `~` works in every path, and no file is overwritten."""

import json
import shutil
import typing

import pytest

import fnqlora as fq
from fnqlora import settings
from fnqlora.cli import parsing
from fnqlora.cli.flags import COMMANDS
from tests import helpers

NEEDED = {
    "train": [],
    "plan": [],
    "data": [],
    "sweep": [],
    "eval": ["run"],
    "generate": ["run", "--prompt", "a", "--temperature", "1"],
    "export": ["run", "--to", "b", "--format", "gguf"],
    "quantize": ["--model", "a", "--to", "b", "--data.path", "c"],
}
ABSURD = {int: ["9" * 30, "-" + "9" * 30], float: ["1e300", "-1e300", "nan"], str: ["x" * 4001 + "\0"]}
HIDDEN = ("given", "sources", "format_2_fingerprints", "vocab_size", "run", "step", "help")


def cases(command):
    inherited = settings.hints(COMMANDS["train"]) if command in ("plan", "data", "sweep") else ()
    for name, hint in settings.hints(COMMANDS[command]).items():
        if name not in inherited and name.rpartition(".")[2] not in HIDDEN:
            kinds = {hint, *typing.get_args(hint)}
            yield from ((name, value) for kind in ABSURD.keys() & kinds for value in ABSURD[kind])


@pytest.mark.parametrize("command", NEEDED)
def test_an_absurd_value_is_refused_as_the_flags_are_parsed(command):
    accepted = []
    for name, value in cases(command):
        flag = "--" + name.replace("_", "-")
        try:
            parsing.parse(command, [*NEEDED[command], f"{flag}={value}"])
            accepted.append((flag, value[:10]))
        except (fq.UserError, parsing.BadFlags) as error:
            assert len(str(error)) < 11_000, flag
    assert not accepted


def test_flags_that_can_only_add_may_be_repeated():
    words = ["--data.ignore", "a", "b", "--seed", "1", "--data.ignore=c", "--seed", "2"]
    assert ((flags := parsing.parse("train", words)).data.ignore, flags.seed) == (("a", "b", "c"), 2)


@pytest.mark.parametrize("keywords", ["&a {x: *a}", "{2024-01-01: x}", "{day: 2024-13-45}", """'{"a": "\\ud83d"}'"""])
def test_odd_keywords_in_a_file_are_refused(keywords, cli, tmp_path):
    (config := tmp_path / "a.yaml").write_text(f"data:\n  template_kwargs: {keywords}")
    assert "kwargs" in cli("train", "--config", config, fails=True)


def test_a_long_text_in_a_file_is_refused_and_not_shown_whole(cli, tmp_path):
    for name in "encoding", "template":
        (config := tmp_path / "a.yaml").write_text(f"data: {{{name}: {'x' * 100_000}}}")
        assert f"--data.{name}" in (message := cli("train", "--config", config, fails=True)) and len(message) < 11_000


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("learning_rate", "optim.lr"),
        ("num_train_epochs", "epochs"),
        ("lora_r", "lora.rank"),
        ("lora.r", "lora.rank"),
        ("optim.learning_rate", "optim.lr"),
        ("max_seq_length", "data.max_length"),
        ("data.max_lenght", "data.max_length"),
        ("rank", "lora.rank"),
        ("zebra_count", None),
    ],
)
def test_an_unknown_name_gets_the_right_hint_or_none(words, meant, cli, tmp_path):
    (config := tmp_path / "a.yaml").write_text(f"{words}: 1\n")
    for arguments in ["--config", config], [f"--{words}", 1]:
        hint = cli("train", *arguments, fails=True).partition("Did you mean ")[2].strip("-?\n").replace("-", "_")
        assert hint == (meant or "")


def test_the_home_folder_works_in_every_path(tiny, sums, cli, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    shutil.copytree(tiny, home / "model")
    shutil.copy(sums, home / "a.jsonl")
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    (home / "a.yaml").write_text("model: ~/model\nout: ~/run\nmax_steps: 1\ndata:\n  - {path: ~/a.jsonl}\n")
    cli("train", "--config=~/a.yaml")
    assert json.loads((home / "run" / "config.json").read_text())["settings"]["model"] == str(home / "model")
    assert "Resuming" in cli("train", "--resume", "--out=~/run")
    cli("data", "--lora.init-from=~/run", "--data.path=~/a.jsonl", "--dump=~/dump.jsonl")
    cli("generate", "~/run", "--data.path=~/a.jsonl", "--to=~/said.csv", "--max-new-tokens", 1)
    cli("export", "~/run", "--to=~/peft")
    model, lora = fq.load_adapter("~/peft", fq.load("~/model", device="cpu")[0])
    fq.save_adapter("~/again", model, lora)
    assert not list(elsewhere.iterdir())
    assert all((home / name).exists() for name in ("dump.jsonl", "said.csv", "peft", "again"))
    assert "no such home folder" in cli("train", "--out=~no-such-user/run", fails=True)


def test_a_dump_overwrites_nothing(tiny, sums, cli, tmp_path):
    held_out = helpers.write_jsonl(tmp_path / "held.jsonl", [{"question": "A", "answer": "B"}])
    (notes := tmp_path / "notes.txt").write_text("mine")
    (link := tmp_path / "link.jsonl").symlink_to(notes)
    before = helpers.contents(tmp_path)
    for path in held_out, notes, link, tmp_path:
        words = "--model", tiny, "--data.path", sums, "--data.eval-path", held_out, "--dump", path
        assert "is never overwritten" in cli("data", *words, fails=True)
    assert helpers.contents(tmp_path) == before
