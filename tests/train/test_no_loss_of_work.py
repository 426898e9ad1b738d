"""No log, report or crash costs a run its work."""

import contextlib
import os
import shutil
import signal
import sys

import psutil
import pytest

import fnqlora as fq
from fnqlora.runs import metrics
from tests import helpers
from tests.train.test_resume import running


@pytest.fixture
def inputs(tiny, sums):
    return *fq.load(tiny, device="cpu"), fq.data.load(sums, fq.load_tokenizer(tiny))


def with_effects(effects):
    """Cross-entropy, which first does what `effects` has for the number of its call."""
    calls = []

    def loss_fn(model, base, lora, batch, key):
        calls.append(None)
        effects.get(len(calls), lambda: None)()
        return fq.loss(model, base, lora, batch, key), 1, {}

    return loss_fn


def test_rows_wait_out_a_full_disk(inputs, tmp_path, capsys):
    log, aside = tmp_path / "run" / "metrics.jsonl", tmp_path / "aside"

    def fill():
        log.rename(aside)
        log.symlink_to("/dev/full")

    def free():
        aside.write_text(aside.read_text() + '{"step": 2, "lo')
        aside.replace(log)

    fq.fit(*inputs, log.parent, loss_fn=with_effects({2: fill, 5: free}), batch_size=2, max_steps=6)
    assert [row["step"] for row in helpers.metrics(log.parent)] == [1, 2, 3, 4, 5, 6]
    assert capsys.readouterr().err.count("No space left") == 1


@pytest.mark.parametrize("moment", ["start", "row", "end"])
def test_a_service_a_report_and_a_console_may_all_fail(moment, inputs, tmp_path, monkeypatch, capsys):
    def fail_at(*moments):
        if moment in moments:
            raise RuntimeError("It is down.")

    @contextlib.contextmanager
    def service(*_):
        fail_at("start")
        yield lambda row: fail_at("row")
        fail_at("end")

    monkeypatch.setitem(metrics._SINKS, "tensorboard", service)
    monkeypatch.setattr("fnqlora.runs.charts.draw", lambda *_: fail_at(moment))
    with contextlib.suppress(OSError), open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        fq.fit(*inputs, tmp_path, log_to=["tensorboard"], batch_size=4)
    assert capsys.readouterr().err.count("It is down.") == 2 and len(helpers.metrics(tmp_path)) == 3
    assert helpers.adapter_file(tmp_path) and (tmp_path / "checkpoints" / "3").is_dir()


def test_a_crash_saves_the_step_before_it(inputs, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fq.fit(*inputs, tmp_path / "parts", loss_fn=with_effects({3: lambda: 1 / 0}), batch_size=2)
    assert (tmp_path / "parts" / "checkpoints" / "2").is_dir()
    parts, whole = (
        fq.fit(*inputs, tmp_path / name, loss_fn=with_effects({}), batch_size=2, resume=True)
        for name in ("parts", "whole")
    )
    assert fq.tree.equal(parts, whole)


def test_the_state_that_was_saved_last_is_restored_though_a_later_step_is_kept(tmp_path):
    state = fq.init_state(fq.init_lora(fq.key(0), *fq.testing.tiny_model()), fq.optim.adamw(0.1), fq.key(1))
    fq.save_state(tmp_path, state._replace(step=state.step + 9))
    fq.save_state(tmp_path, state)
    assert [int(fq.restore_state(tmp_path, state, step).step) for step in (None, 9)] == [0, 9]
    fq.save_state(tmp_path, state._replace(step=state.step + 10))
    assert fq.restore_state(tmp_path, state).step == 10


def test_when_a_rank_dies_the_others_say_so_once(flags, tmp_path):
    launcher = running(flags, tmp_path, ranks=3)
    os.kill(psutil.Process(launcher.pid).children()[1].pid, signal.SIGKILL)
    output = helpers.finish(launcher, fails=True)
    assert output.count("Another rank has died") == 1 and "gloo/" not in output


def test_a_new_run_at_an_old_path_is_a_new_run_to_a_service(flags, cli, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("wandb.init", lambda id, **_: seen.append(id))
    train = "train", *flags, "--log-to", "wandb", "--resume", "--out", tmp_path / "run"
    cli(*train)
    cli(*train, "--epochs", 2)
    shutil.rmtree(tmp_path / "run")
    cli(*train)
    assert seen[0] == seen[1] != seen[2]
