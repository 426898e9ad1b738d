import os

# The tests compare in float32, which is then the default on every CPU. tests/ops/ tries the wider instructions.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import pytest
import torch
from hypothesis import settings

import fnqlora as fq
from tests import helpers, simulator

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and so do their subprocesses
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: needs the simulated GPU, whose checks or switches it uses")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or python -m tests.simulator -m pytest"))
        elif item.get_closest_marker("simulated") and not simulator.is_active():
            item.add_marker(pytest.mark.skip(reason="needs python -m tests.simulator -m pytest"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FNQLORA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with a tokenizer."""
    return fq.testing.save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """Ten questions and answers of uneven lengths."""
    rows = [{"question": f"What is {n} + {n**3}?", "answer": f"{n + n**3}" + "!" * n} for n in range(10)]
    return helpers.write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", rows)


@pytest.fixture
def flags(tiny, sums):
    """A run of three steps an epoch, the last of them short, with dropout."""
    run = ["--model", tiny, "--data.path", sums, "--device", "cpu", "--batch-size", 4]
    return [*run, "--lora.dropout", 0.1, "--optim.lr", 3e-3]


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns all that it printed. With `fails`, it must exit cleanly."""
    from fnqlora.cli import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as exit_:
            status = exit_.code
        output = "".join(capsys.readouterr())
        assert bool(status) == fails and "Traceback" not in output, output
        return output

    return run
