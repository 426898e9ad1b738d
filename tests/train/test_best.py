"""The best evaluation: kept, named and selectable, through pruning, patience and resuming."""

import json
import os
import shutil
import signal

import pytest

import fnqlora as fq
from tests import helpers


def scripted(held_out_losses, stop_at=None):
    """The usual loss in training, and at each evaluation the next of these. One call for each, on this little data."""
    script = [iter(held_out_losses), stop_at]  # A list is no part of what resuming compares.

    def loss_fn(model, base, lora, batch, key):
        if key is not None:
            return -fq.example_logprobs(model, base, lora, batch, key).sum(), 1, {}
        if (value := next(script[0])) == script[1]:
            os.kill(os.getpid(), signal.SIGINT)
        return value, 1, {}

    return loss_fn


@pytest.fixture
def fit(tiny, sums):
    model, base = fq.load(tiny, device="cpu")
    dataset = fq.data.load(sums, fq.load_tokenizer(tiny))
    usual = {"held_out": dataset.select([0]), "eval_every": 1, "checkpoint_keep": 1, "max_steps": 6, "resume": True}
    return lambda out, loss_fn, **options: fq.fit(
        model, base, dataset, out, loss_fn=loss_fn, optimizer=fq.optim.adamw(0.01), **usual | options
    )


def kept(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


def test_the_best_is_never_pruned_and_is_named(fit, cli, capsys, tmp_path):
    run = tmp_path / "run"
    fit(run, scripted([5, 4, 2, float("nan"), 2, 3, 4]), checkpoint_every=1)
    assert "best held-out loss was 2.0000, at step 2" in capsys.readouterr().out
    assert kept(run) == [2, 6] and "at step 2." in (run / "report.html").read_text()
    cli("export", run, "--step", "best", "--to", tmp_path / "adapter")
    fit(tmp_path / "two", scripted([3, 2, 1]), max_steps=2)
    assert fq.tree.equal(helpers.adapter_file(tmp_path), helpers.adapter_file(tmp_path / "two"))


def test_patience_and_the_best_survive_a_resume(fit, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, scripted([5, 2, 3], stop_at=3), patience=3)
    assert fit(tmp_path, scripted([4, 2.5]), patience=3).step == 4 and kept(tmp_path) == [1, 4]
    assert fit(tmp_path, scripted([]), patience=3).step == 4
    assert "stopped early" in (tmp_path / "report.html").read_text()
    assert fit(tmp_path, scripted([1, 3]), patience=9).step == 6 and kept(tmp_path) == [5, 6]


def test_a_run_that_ran_out_of_patience_means_its_best_step(fit, cli, tmp_path):
    run = tmp_path / "run"
    last = fit(run, scripted([5, 2, 3, 4]), patience=2)
    fit(tmp_path / "one", scripted([5, 2]), max_steps=1)
    best = helpers.adapter_file(tmp_path / "one")
    assert fq.tree.equal(helpers.adapter_file(run), best) and last.step == 3
    with pytest.raises(fq.UserError, match="raise `patience` too"):
        fit(run, scripted([]), patience=2, max_steps=9)

    def exported(name, *flags):
        cli("export", run, *flags, "--to", tmp_path / name / "adapter")
        return helpers.adapter_file(tmp_path / name)

    assert fq.tree.equal(exported("default"), best) and not fq.tree.equal(exported("last", "--step", "last"), best)
    assert fq.tree.equal(exported("three", "--step", 3), helpers.adapter_file(tmp_path / "last"))

    record = json.loads((run / "config.json").read_text())  # as an earlier release left it
    (run / "config.json").write_text(json.dumps(record | {"adapter_step": None}))
    shutil.copytree(tmp_path / "last" / "adapter", run / "adapter", dirs_exist_ok=True)
    assert fq.tree.equal(exported("earlier"), best)


def test_the_start_is_the_best_if_training_only_harms(fit, cli, tmp_path):
    assert fit(tmp_path, scripted([1, 2, 3]), patience=2).step == 2 and kept(tmp_path) == [0, 2]
    scores = json.loads(cli("eval", tmp_path, "--step", "best", "--json"))
    assert scores["adapter"] == pytest.approx(scores["base"])


def test_a_run_that_overfits_from_the_command_line(flags, cli, tmp_path):
    unlike = helpers.write_jsonl(tmp_path / "unlike.jsonl", [{"question": "<i>Colour?", "answer": "1 blue!"}])
    run, options = tmp_path / "run", ["--optim.lr", 0.03, "--max-steps", 60, "--eval-every", 2, "--patience", 2]
    output = cli("train", *flags, *options, "--data.eval-path", unlike, "--out", run)
    rows = helpers.metrics(run, "eval_loss")
    best = min(rows, key=lambda row: row["eval_loss"])
    assert rows[-1]["step"] == best["step"] + 4 < 60 and "as --patience ran out" in output
    assert json.loads(cli("eval", run, "--json"))["adapter"]["loss"] == pytest.approx(best["eval_loss"], rel=1e-5)

    page = (run / "report.html").read_text()
    changed = page.partition("differ from the defaults")[2].partition("<details>")[0]
    assert "--optim.lr<td>0.03<td>0.0003" in changed and "--seed" not in changed
    assert "&lt;i&gt;Colour?" in page and "1 blue!" in page


def test_without_a_held_out_set_there_is_no_best(flags, cli, tmp_path):
    assert "--data.eval-fraction" in cli("train", *flags, "--patience", 2, "--out", tmp_path, fails=True)
    cli("train", *flags, "--out", tmp_path)
    assert "no held-out set" in cli("export", tmp_path, "--step", "best", "--to", tmp_path / "x", fails=True)
