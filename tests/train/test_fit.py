"""`fq.fit`, and losses of the user's own, from Python and from a file."""

import json
import os
import signal

import pytest
import torch

import fnqlora as fq
from tests import helpers
from tests.cli.reference import expected_output
from tests.helpers import adapter_file, assert_close, finish, metrics, start

ROWS = [{"question": f"Count to {n}.", "answer": "1 " * n, "score": n / 4 - 1} for n in range(1, 10)]
SCORED = fq.data.DataConfig(extras=("score",))
MOMENTUM = fq.optim.GradientTransformation(
    lambda params: {"velocity": fq.tree.map(torch.zeros_like, params)},
    lambda grads, state, params: (
        (v := fq.tree.map(lambda v, g: 0.9 * v - 0.01 * g, state["velocity"], grads)),
        {"velocity": v},
    ),
)
WEIGHTED = """
import fnqlora as fq

def weighted(model, base, lora, batch, key):
    sums, scores = fq.example_logprobs(model, base, lora, batch, key), batch.extras["score"]
    return -(scores * sums).sum(), len(sums), {"<b>score": scores.sum()}
"""
exec(WEIGHTED, _namespace := {})
weighted = _namespace["weighted"]


@pytest.fixture
def inputs(tiny):
    return *fq.load(tiny, fq.LoraConfig(dropout=0.1), device="cpu"), fq.data.load(ROWS, fq.load_tokenizer(tiny), SCORED)


def others(dataset, *numbers):
    """Rows like those, which are not in the dataset."""
    return fq.data.load([ROWS[n] | {"question": f"And {n}?"} for n in numbers], dataset.tokenizer, SCORED)


def test_its_defaults_are_the_flags(tiny, sums, cli, tmp_path):
    cli("train", "--model", tiny, "--data.path", sums, "--device", "cpu", "--out", tmp_path / "command")
    model, base = fq.load(tiny, device="cpu")
    state = fq.fit(model, base, fq.data.load(sums, fq.load_tokenizer(tiny)), tmp_path / "python")
    assert fq.tree.equal(adapter_file(tmp_path / "python"), adapter_file(tmp_path / "command"))
    assert state.step == 2 and fq.tree.equal(fq.load_adapter(tmp_path / "python", model)[1], state.lora)


def test_a_loss_and_an_optimizer_equal_the_steps_by_hand_however_divided(inputs, tmp_path):
    model, base, dataset = inputs
    first, second = fq.split(fq.key(3))
    expected, losses = fq.init_state(fq.init_lora(first, model, base), MOMENTUM, second), []
    for batches in fq.data.batches(dataset, 4, seed=3, epochs=2):
        expected, found = fq.train_step(model, MOMENTUM, base, expected, batches, loss_fn=weighted)
        losses.append(float(found["loss"]))

    options = {"loss_fn": weighted, "optimizer": MOMENTUM, "batch_size": 4, "epochs": 2, "seed": 3}
    state = fq.fit(*inputs, tmp_path, held_out=others(dataset, 0, 8), micro_tokens=1, remat=True, **options)
    assert_close(state, expected)
    assert [row["loss"] for row in metrics(tmp_path)] == pytest.approx(losses, rel=1e-4)
    assert metrics(tmp_path, "eval_loss")[0]["eval_<b>score"] == (ROWS[0]["score"] + ROWS[8]["score"]) / 2
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;score" in page and "<b>" not in page and "weighted" in page


def test_a_loss_on_logits_is_not_misled_by_shared_prefixes(tiny, tmp_path):
    def by_hand(model, base, lora, batch, key):
        logits = fq.apply(model, base, lora, batch, key)[batch.target_rows]
        return torch.nn.functional.cross_entropy(logits, batch.target_tokens, reduction="sum"), len(logits), {}

    inputs = *fq.load(tiny, device="cpu"), fq.data.load(ROWS, fq.load_tokenizer(tiny))
    assert_close(fq.fit(*inputs, tmp_path / "a", loss_fn=by_hand).lora, fq.fit(*inputs, tmp_path / "b").lora, 1e-3)


def test_ctrl_c_saves_and_the_same_call_resumes_to_the_same_bits(inputs, tmp_path):
    calls = []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return weighted(*arguments)

    options = {"loss_fn": interrupted, "optimizer": MOMENTUM, "batch_size": 2, "resume": True}
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="Saved step 2"):
        fq.fit(*inputs, tmp_path / "parts", **options)
    assert signal.getsignal(signal.SIGINT) is handler
    whole = fq.fit(*inputs, tmp_path / "whole", **options)
    assert fq.tree.equal(fq.fit(*inputs, tmp_path / "parts", **options), whole)
    assert fq.tree.equal(fq.fit(*inputs, tmp_path / "parts", **options), whole)  # though it is finished

    model, base, dataset = inputs
    rescored = fq.data.load([row | {"score": 1} for row in ROWS], dataset.tokenizer, SCORED)
    with pytest.raises(fq.UserError, match="contents of `dataset` differ"):
        fq.fit(model, base, rescored, tmp_path / "parts", **options)
    with pytest.raises(fq.UserError, match="`batch_size` was 2, now 3"):
        fq.fit(*inputs, tmp_path / "parts", **options | {"batch_size": 3})


def test_every_command_takes_its_folder(inputs, cli, tmp_path):
    run = tmp_path / "run"
    fq.fit(*inputs, run, optimizer=MOMENTUM, held_out=inputs[2].select([1, 2]), batch_size=3, checkpoint_every=1)
    scores = json.loads(cli("eval", run, "--json", "--device", "cpu"))
    assert scores["adapter"]["loss"] == pytest.approx(metrics(run, "eval_loss")[-1]["eval_loss"], rel=1e-5)
    cli("export", run, "--step", 2, "--to", tmp_path / "second")
    reply = cli("generate", run, "--step", 2, "--prompt", "Count to 2.", "--max-new-tokens", 8, "--device", "cpu")
    assert reply == expected_output(inputs[0].name, tmp_path / "second", "Count to 2.", 8)
    cli("export", run, "--format", "merged", "--to", tmp_path / "merged")
    cli("export", run, "--step", 3, "--to", tmp_path / "adapter")
    assert fq.tree.equal(adapter_file(tmp_path), adapter_file(run))
    assert "started by fq.fit" in cli("train", "--resume", "--out", run, fails=True)


def test_a_model_that_no_folder_holds_can_be_fitted(tmp_path):
    model, base = fq.testing.tiny_model()
    assert fq.fit(model, base, fq.data.load(ROWS, fq.testing.tiny_tokenizer()), tmp_path).step == 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"batch_size": 0}, "`batch_size` is 0"),
        ({"epochs": 1.5}, "`epochs` is 1.5"),
        ({"patience": 2}, "`held_out`"),
        ({"held_out": ROWS}, "fq.data.load"),
        ({"loss_fn": "dpo"}, "`loss_fn` is 'dpo'"),
        ({"optimizer": torch.optim.AdamW}, "GradientTransformation"),
        ({"remat": "some"}, "`remat`"),
        ({"log_to": "csv"}, "`log_to`"),
    ],
    ids=str,
)
def test_an_error_names_the_argument_and_nothing_is_written(bad, message, inputs, tmp_path):
    with pytest.raises(fq.UserError, match=message) as caught:
        fq.fit(*inputs, tmp_path / "run", **bad)
    assert "--" not in str(caught.value) and not (tmp_path / "run").exists()


@pytest.fixture
def own_loss(flags, tmp_path):
    (tmp_path / "mine.py").write_text(WEIGHTED)
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    own = "--data.path", rows, "--data.extras", "score", "--loss", f"{tmp_path}/mine.py:weighted"
    return [*flags, *own, "--optim.schedule", "constant"]


def test_a_file_s_loss_resumes_sharded_unless_the_file_has_changed(own_loss, cli, tmp_path):
    """The third step has one example, so one rank has no batch."""
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cli("train", *own_loss, "--max-steps", 4, "--out", whole)
    cli("train", *own_loss, "--max-steps", 1, "--out", parts)
    finish(start("train.py", "--resume", "--max-steps", 4, "--placement.shard", 2, "--out", parts, ranks=2))
    assert_close(adapter_file(parts), adapter_file(whole), 1e-4)
    assert [row["<b>score"] for row in metrics(parts)] == pytest.approx([row["<b>score"] for row in metrics(whole)])

    (tmp_path / "mine.py").write_text(WEIGHTED.replace("-(", "-2 * ("))
    before = helpers.contents(parts)
    assert "--loss was weighted" in cli("train", "--resume", "--max-steps", 5, "--out", parts, fails=True)
    assert helpers.contents(parts) == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(*a): pass", "It has: other"),
        ("def weighted(:", "SyntaxError"),
        ("def weighted(*a): return 1.0", "(total, weight, aux)"),
        ("def weighted(*a): return 1.0, 1.0, {'step': 1}", "Rename it"),
        (None, "cannot be read"),
    ],
)
def test_a_wrong_file_gets_a_message(source, message, own_loss, cli, tmp_path):
    (tmp_path / "mine.py").write_text(source) if source else (tmp_path / "mine.py").unlink()
    assert message in cli("train", *own_loss, "--out", tmp_path / "run", fails=True)


ON_RANKS = """
import sys
import fnqlora as fq
from tests.train.test_fit import MOMENTUM, ROWS, SCORED, others, weighted
model, base = fq.load(sys.argv[1], fq.LoraConfig(dropout=0.1), device="cpu", placement=fq.Placement(adapters="shard"))
dataset = fq.data.load(ROWS, fq.load_tokenizer(sys.argv[1]), SCORED)
for epochs in 1, 2:
    fq.fit(model, base, dataset, sys.argv[2], loss_fn=weighted, optimizer=MOMENTUM, held_out=others(dataset, 0),
           epochs=epochs, resume=True)
"""


def test_on_a_placed_base_it_equals_one_process(inputs, tiny, tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(helpers.ROOT)!r})\n{ON_RANKS}")
    output = finish(start(tmp_path / "script.py", tiny, tmp_path / "ranks", ranks=2))
    fq.fit(*inputs, tmp_path / "alone", loss_fn=weighted, optimizer=MOMENTUM, epochs=2)
    assert_close(adapter_file(tmp_path / "ranks"), adapter_file(tmp_path / "alone"))
    assert output.count("step 4/4") == 1


@pytest.mark.filterwarnings("ignore:WORLD_SIZE is set")
@pytest.mark.parametrize("size", [{}, {"WORLD_SIZE": "2", "LOCAL_RANK": "1"}], ids=str)
def test_without_a_placement_a_rank_in_the_environment_means_nothing(size, flags, cli, tmp_path, monkeypatch):
    for name, value in ({"RANK": "1"} | size).items():
        monkeypatch.setenv(name, value)
    model, base = fq.testing.tiny_model()
    state = fq.init_state(helpers.trained_lora(model, base), fq.optim.adamw(0.1), fq.key(0))
    fq.save_adapter(tmp_path / "adapter", model, state.lora)
    fq.save_state(tmp_path / "state", state)
    assert fq.tree.equal(fq.load_adapter(tmp_path / "adapter", model)[1], state.lora)
    assert fq.tree.equal(fq.restore_state(tmp_path / "state", state), state)
    assert "step 3/3" in cli("train", *flags, "--out", tmp_path / "run") and adapter_file(tmp_path / "run")
