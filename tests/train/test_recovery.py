"""Steps that run out of memory, or fail to compile, on one rank or on one of several."""

import json
import re
import shlex
from unittest import mock

import pytest
import torch

from fnqlora.ops.backend import Backend, KernelError
from fnqlora.ops.cpu.library import Library
from fnqlora.train import resuming, stepper
from tests import helpers
from tests.helpers import adapter_file, assert_close, finish, start


def chosen(run):
    return json.loads((run / "config.json").read_text())["chosen"]


def assert_same_run(run, expected):
    assert_close(adapter_file(run), adapter_file(expected), 1e-4)
    for key in "loss", "eval_loss", "tokens":
        ours, theirs = ([row[key] for row in helpers.metrics(folder, key)] for folder in (run, expected))
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("where", ["matmul", "matmul_backward"])
def test_a_step_is_done_again_in_less_memory(where, flags, cli, tmp_path, monkeypatch):
    flags += ["--data.eval-fraction", 0.3, "--optim.schedule", "constant", "--max-steps", 4]
    cli("train", *flags, "--out", tmp_path / "whole")
    product = getattr(Backend, where)

    def limited(backend, x, *args, **kwargs):
        if len(x) > 100:
            raise torch.OutOfMemoryError
        return product(backend, x, *args, **kwargs)

    monkeypatch.setattr(Backend, where, limited)
    output = cli("train", *flags, "--max-steps", 2, "--out", run := tmp_path / "run")
    assert "ran out of memory. Trying again, and going on, with --micro-tokens" in output
    assert chosen(run)["micro_tokens"] < 200
    assert f"up to {chosen(run)['micro_tokens']} tokens" in cli("train", "--resume", "--out", run, "--max-steps", 4)
    assert_close(adapter_file(run), adapter_file(tmp_path / "whole"), 1e-4)


def test_what_was_left_to_the_planner_gives_way_first(flags, cli, tmp_path, monkeypatch):
    step, errors = stepper.train_step, []

    def failing(*args, **kwargs):
        if errors:
            raise errors.pop()
        return step(*args, **kwargs)

    monkeypatch.setattr(stepper, "train_step", failing)
    for asked, changed in ("--remat", "--micro-tokens"), ("--micro-tokens", "--remat"):
        errors.append(RuntimeError("DefaultCPUAllocator: can't allocate memory"))
        value = {"--remat": "none", "--micro-tokens": 4096}[asked]
        assert f"going on, with {changed}" in cli("train", *flags, asked, value, "--out", tmp_path / asked)


def test_a_kernel_that_fails_for_an_input_that_no_trial_had_is_left_out(flags, cli, tmp_path, monkeypatch):
    cli("train", *flags, "--out", tmp_path / "whole")
    launch = Library.launch

    def failing(built, name, *args):
        if name == "gate_backward" and args[0] > 100:
            raise KernelError("gate", "OutOfResources: shared memory")
        launch(built, name, *args)

    monkeypatch.setattr(Library, "launch", failing)
    output = cli("train", *flags, "--out", tmp_path / "run")
    assert output.count("gate failed (OutOfResources: shared memory), so the run goes on without it") == 1
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_when_nothing_more_can_be_saved_the_run_ends_with_advice(flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(stepper, "train_step", mock.Mock(side_effect=torch.OutOfMemoryError()))
    output = cli("train", *flags, "--out", tmp_path, fails=True)
    assert "ran out of memory, even with --remat all" in output and "--resume" in output


def advised(output):
    """The flags that a message advises, and the peak that it promises."""
    size, flags = re.search(r"predicted to fit in ([\d.]+ \w+).* with: (.*)", output).groups()
    return shlex.split(flags), f"predicted peak {size}"


@pytest.fixture
def unfinished(tiny, tmp_path, cli):
    """The flags of a run in which one example and the base take most of the memory, and its folder after a step."""
    rows = [{"input_ids": [5 + n] * length} for n, length in enumerate([900, *[100] * 7])]
    flags = ["--model", tiny, "--device", "cpu", "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows)]
    flags += ["--quantize", "none", "--micro-tokens", 2048, "--optim.schedule", "constant"]
    cli("train", *flags, "--max-steps", 1, "--out", tmp_path / "run")
    return flags, tmp_path / "run"


def test_with_a_checkpoint_the_advice_is_what_resuming_accepts(unfinished, cli, monkeypatch):
    _, run = unfinished
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "restore", mock.Mock(side_effect=torch.OutOfMemoryError()))
        output = cli("train", "--resume", "--out", run, "--max-steps", 2, fails=True)
    flags, peak = advised(output)
    command = shlex.split(output.partition("Add flags to: fnqlora ")[2])
    assert "--quantize" not in flags and peak in cli(*command, *flags, "--max-steps", 2)
    assert [row["step"] for row in helpers.metrics(run)] == [1, 2]


def test_advice_that_resuming_refuses_is_for_a_new_run(unfinished, cli, tmp_path, monkeypatch):
    first_flags, run = unfinished
    with monkeypatch.context() as patch:
        patch.setattr(stepper, "train_step", mock.Mock(side_effect=torch.OutOfMemoryError()))
        output = cli("train", "--resume", "--out", run, "--max-steps", 2, fails=True)
    assert "--resume" not in output and f"in a new --out, and with --lora.init-from {run} " in output
    assert "dropping 1 of 8 examples" in output
    flags, peak = advised(output)
    assert peak in cli(
        "train", *first_flags, *flags, "--lora.init-from", run, "--max-steps", 2, "--out", tmp_path / "b"
    )


def test_a_run_that_has_written_nothing_is_not_said_to_resume(flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fnqlora.io.load.loader.UnreadBase.read", mock.Mock(side_effect=torch.OutOfMemoryError()))
    output = cli("train", *flags, "--out", tmp_path, fails=True)
    assert "ran out of memory" in output and "--resume" not in output


# Rank 1 alone fails: at the given calls of a function, with the given error.
FAILING = """
import importlib, itertools, os, sys
sys.path.insert(0, ".")
import torch
from fnqlora import cli
errors = {"memory": torch.OutOfMemoryError, "compiler": torch._dynamo.exc.TorchDynamoException}
def spoil(module, name, error, *calls):
    owner, _, name = name.rpartition(".")
    owner = getattr(importlib.import_module(module), owner) if owner else importlib.import_module(module)
    function, count = getattr(owner, name), itertools.count(1)
    def failing(*args, **kwargs):
        if str(next(count)) in calls:
            raise errors[error]("spoiled")
        return function(*args, **kwargs)
    setattr(owner, name, failing)
from fnqlora.models import compiled
compiled._compiled = lambda: compiled._run
from fnqlora.train import notices
def announce(*args, announce=notices.announce):  # once the planner has made its own calls
    for fault in sys.argv[1].split(";") if os.environ["RANK"] == "1" else ():
        spoil(*fault.split())
    announce(*args)
notices.announce = announce
cli.main(sys.argv[2:])
"""
FAULTS = (
    "fnqlora.models.compiled _mark_varying compiler 2",  # in the middle of the first step's forward pass
    "fnqlora.models.layers project memory 6 30",  # in the first evaluation, and in a later forward pass
    "fnqlora.ops.cpu CpuBackend.lora_backward memory 27",  # in a backward pass
    "fnqlora.train.stepper train_step memory 2",  # before any collective
)


@pytest.mark.parametrize("layout", [(), ("--placement.shard", 2, "--placement.adapters", "shard")])
def test_all_ranks_follow_the_one_that_failed(layout, flags, cli, tmp_path):
    flags += ["--data.eval-fraction", 0.35, "--max-steps", 6, "--batch-size", 7]
    cli("train", *flags, "--out", tmp_path / "whole")
    (script := tmp_path / "script.py").write_text(FAILING)
    arguments = ";".join(FAULTS), "train", *flags, *layout, "--compile", "on", "--out", tmp_path / "run"
    output = finish(start(script, *arguments, ranks=2))
    assert output.count("goes on without it: spoiled") == 1 and output.count("Trying again") == 4
    assert ("base sharded over 2" if layout else "data parallel over 2") in output
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_running_out_inside_a_collective_ends_all_ranks_with_advice(flags, tmp_path):
    (script := tmp_path / "script.py").write_text(FAILING)
    fault = "fnqlora.sharding.units ShardedUnit._start memory 5"
    arguments = fault, "train", *flags, "--placement.shard", 2, "--out", tmp_path / "run"
    assert finish(start(script, *arguments, ranks=2), fails=True).count("ran out of memory") == 1


ONE_WITHOUT_A_COMPILER = """
import os, sys
from pathlib import Path
sys.path.insert(0, ".")
if os.environ["RANK"] == "1":
    os.environ["CC"] = "no-such-compiler"
from fnqlora import cli
from fnqlora.train import notices
def announce(job, plan, announce=notices.announce):
    Path(__file__).with_name(f"kernels-{os.environ['RANK']}").write_text(repr(plan.model.backend.kernels))
    announce(job, plan)
notices.announce = announce
cli.main(sys.argv[1:])
"""


def test_all_ranks_leave_a_path_that_fails_on_one(flags, tmp_path):
    (script := tmp_path / "script.py").write_text(ONE_WITHOUT_A_COMPILER)
    output = finish(start(script, "train", *flags, "--memory-gb", 1e-4, "--out", tmp_path / "run", ranks=2))
    first, second = ((tmp_path / f"kernels-{rank}").read_text() for rank in range(2))
    assert first == second == repr(("fused-tiles",)) and output.count("no working C compiler") == 1
    assert "base sharded over 2" in output  # as it does not fit
