import time

import pytest

import fnqlora as fq
from tests import helpers
from tests.helpers import assert_close, finish, start


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_layout_equals_one_process(ranks, tmp_path):
    assert finish(start("-m", "tests.sharding.ranks", tmp_path, "cpu", ranks=ranks)).count("all equal") == ranks


@pytest.mark.parametrize("what", ["families", "quantized", pytest.param("compiled", marks=pytest.mark.slow)])
def test_sharded_steps_of(what, tmp_path):
    assert finish(start("-m", "tests.sharding.ranks", tmp_path, "cpu", what, ranks=2)).count("all equal") == 2


@pytest.mark.parametrize("remat", [False, True])
def test_offload_on_one_device(tiny, remat):
    plain = fq.load(tiny, device="cpu")
    model, base = fq.load(tiny, device="cpu", remat=remat, placement=fq.Placement(cpu_offload=True))
    lora, batch = helpers.trained_lora(*plain), fq.pack(*helpers.examples())
    assert fq.tree.equal(helpers.gradients(model, base, lora, batch), helpers.gradients(*plain, lora, batch))
    assert base.fetched_bytes > 0 and not any(unit.gathered for unit in base.units)


def test_a_run_moves_between_two_ranks_three_and_one(flags, tmp_path, cli):
    cli("train", *flags, "--max-steps", 1, "--out", tmp_path / "start")
    flags += ["--lora.init-from", tmp_path / "start", "--optim.schedule", "constant", "--data.eval-fraction", 0.1]
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    cli("train", *flags, "--max-steps", 7, "--eval-every", 1, "--out", whole)

    layout = "--placement.shard", 2, "--placement.adapters", "shard"
    output = finish(start("train.py", *flags, *layout, "--max-steps", 2, "--out", moved, ranks=2))
    assert output.count("step 1/2") == output.count("The adapter is in") == 1
    finish(start("train.py", "--resume", "--out", moved, "--max-steps", 5, ranks=3))  # step 3 has one example
    cli("train", "--resume", "--out", moved, "--max-steps", 7, "--micro-tokens", 40)

    assert_close(helpers.adapter_file(moved), helpers.adapter_file(whole), 1e-4)  # Adam magnifies rounding.
    for ours, expected in zip(helpers.metrics(moved), helpers.metrics(whole), strict=True):
        for name in "step", "loss", "grad_norm", "tokens", "target_tokens":
            assert ours[name] == pytest.approx(expected[name], rel=1e-5)
    held_out = [row["eval_loss"] for row in helpers.metrics(whole, "eval_loss")]
    found = {row["step"]: row["eval_loss"] for row in helpers.metrics(moved, "eval_loss")}
    assert found == pytest.approx(dict(enumerate(held_out)), rel=1e-5)


def test_two_nodes_train_stop_and_resume_as_one_process_does(flags, tmp_path, cli):
    flags += ["--max-steps", 30, "--data.eval-fraction", 0.1, "--optim.lr", 3e-4]
    whole, run = tmp_path / "whole", tmp_path / "run"
    cli("train", *flags, "--out", whole)

    agents = helpers.start_nodes(2, "train.py", *flags, "--placement.shard", 2, "--out", run)
    while not (run / "metrics.jsonl").exists() or not helpers.metrics(run):
        assert all(agent.poll() is None for agent in agents), [finish(agent, fails=True) for agent in agents]
        time.sleep(0.05)
    agents[1].terminate()  # One node is taken away.
    output = "".join(finish(agent, fails=True) for agent in agents)
    assert output.count("2 copies of the base, each sharded over 2 ranks") == output.count("Saved step") == 1
    assert "torchrun --nproc-per-node 2 --nnodes 2 --rdzv-backend c10d" in output

    output = "".join(finish(agent) for agent in helpers.start_nodes(2, "train.py", "--resume", "--out", run))
    assert output.count("Resuming") == output.count("The adapter is in") == 1
    assert_close(helpers.adapter_file(run), helpers.adapter_file(whole), 1e-4)
    assert [r["loss"] for r in helpers.metrics(run)] == pytest.approx([r["loss"] for r in helpers.metrics(whole)], 1e-5)


FAILS_ON_ONE = """
import os, sys, time
sys.path.insert(0, ".")
from fnqlora import cli
from fnqlora.train import stepper
def failing(*args, **kwargs):
    sys.stdout.write(f"failing at {time.time()}\\n")  # in one write, which the other rank cannot split
    raise ValueError("rank " + "one broke")
if os.environ["RANK"] == "1":
    stepper.train_step = failing
cli.main(sys.argv[1:])
"""


def test_an_error_on_one_rank_ends_all_and_is_printed_once(flags, tmp_path):
    (tmp_path / "script.py").write_text(FAILS_ON_ONE)
    output = finish(start(tmp_path / "script.py", "train", *flags, "--out", tmp_path / "run", ranks=2), fails=True)
    assert output.count("rank one broke") == 1 and "Connection" not in output
    assert time.time() - float(output.partition("failing at")[2].split()[0]) < 30  # before torchrun's SIGKILL


def test_bad_input_on_every_rank_is_printed_once(flags):
    assert finish(start("train.py", *flags, "--lora.rank", 0, ranks=2), fails=True).count("Pass a whole number") == 1
