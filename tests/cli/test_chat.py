"""`chat`, and a bare model or a sweep in a run's place."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import fnqlora as fq
from fnqlora.core import generation
from tests import families, helpers
from tests.data.tiny import chat, make_tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 200}
    folder = families.save("llama2", tmp_path_factory.mktemp("chat"), **ids)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def heard(monkeypatch):
    """The prompts, each of which is answered with "ok"."""
    prompts, tokenizer = [], make_tokenizer()

    def decode(model, base, lora, requests, sampling, stop, emit):
        prompts.append(tokenizer.decode(requests[0].prompt))
        emit(0, tokenizer.encode("ok<|im_end|>"), True)

    monkeypatch.setattr(generation, "decode", decode)
    return prompts


def rendered(*texts, **options):
    return make_tokenizer().apply_chat_template(chat(*texts, **options), add_generation_prompt=True, tokenize=False)


def test_history_is_kept_reset_and_cut_to_the_context(model, cli, heard, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"a\n\nb\\\nc\n/reset\nd\n{'x' * 300}\n{'y' * 115}\n/exit\nnever\n"))
    output = cli("chat", model)
    assert heard == [rendered("a"), rendered("a", "ok", "b\nc"), rendered("d"), rendered("y" * 115)]
    assert output.startswith("ok\n" * 4) and "Shorten it" in output and "beginning is forgotten" in output


def test_a_run_and_its_merged_export_are_prompted_as_in_training(model, cli, heard, monkeypatch, tmp_path):
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"system": "Be brief.", "x": "a", "y": "b"}])
    cli(
        "train",
        "--model",
        model,
        "--data.path",
        rows,
        "--data.prompt",
        "Say {x}!",
        "--data.completion",
        "{y}",
        "--out",
        tmp_path / "run",
    )
    with pytest.MonkeyPatch.context() as real:
        real.undo()
        cli("export", tmp_path / "run", "--format", "merged", "--to", tmp_path / "merged")
    for name in "run", "merged":
        monkeypatch.setattr(sys, "stdin", io.StringIO("c\nd\n"))
        cli("chat", tmp_path / name)
        assert heard[-1] == rendered("Say c!", "ok", "Say d!", system="Be brief.")
    data = "--data.path", rows, "--data.prompt", "{x}", "--data.completion", "{y}", "--json"
    merged, run = (
        json.loads(cli("eval", tmp_path / name, *more))
        for name, more in (("merged", data), ("run", [*data[:2], "--json"]))
    )
    assert merged["base"]["loss"] == pytest.approx(run["adapter"]["loss"], rel=1e-4)


def test_a_bare_model_is_as_transformers_has_it(model, sums, cli, tmp_path, monkeypatch):
    tokenizer = fq.load_tokenizer(model)
    prompt = torch.tensor([tokenizer.encode(rendered("Hi"))])
    expected = helpers.stock(model).generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi"}])
    cli("generate", model, "--data.path", rows, "--to", tmp_path / "b.jsonl", "--max-new-tokens", 6)
    assert json.loads((tmp_path / "b.jsonl").read_text())["prediction"] == tokenizer.decode(expected).strip()
    assert json.loads(cli("eval", model, "--data.path", sums, "--json")).keys() >= {"base"}
    for flags, message in {("--compare",): "needs an adapter", ("--step", "best"): "bare model"}.items():
        assert message in cli("generate", model, "--prompt", "a", *flags, fails=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert "neither a run" in cli("chat", "runs/mistyped", fails=True)


def test_a_terminal_has_editing_history_and_ctrl_c(model):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fnqlora", "chat", str(model), "--max-new-tokens", "2"]
    process = subprocess.Popen(
        command,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A job in the background ignores it.
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=helpers.ROOT,
        env=os.environ | {"TERM": "xterm"},
    )

    unseen = b""

    def until(*texts):
        """What came in the same read as a text is kept for the next. Keys are typed only at a prompt."""
        nonlocal unseen
        for text in texts:
            end = time.monotonic() + 200
            while text not in unseen and time.monotonic() < end:
                unseen += os.read(ours, 1000) if select.select([ours], [], [], 1)[0] else b""
            assert text in unseen
            unseen = unseen.partition(text)[2]

    try:
        until(b"/reset forgets", b"> ")
        os.write(ours, b"elp\x01/h\r")  # Ctrl-A goes to the line's start.
        until(b"/reset forgets", b"> ")
        os.write(ours, b"\x1b[A\r")  # the line before
        until(b"/reset forgets", b"> ")
        os.write(ours, b"unsent")
        until(b"unsent")
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:  # Python sees a signal only as it waits.
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
