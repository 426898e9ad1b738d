"""`fnqlora train`, whole, with a gate before each step."""

import sys
from pathlib import Path

import gate

sys.path.insert(0, str(Path(__file__).parents[2]))

from fnqlora import cli
from fnqlora.run import loop

train_step = loop.train_step


def gated(*args, **kwargs):
    gate.wait()
    return train_step(*args, **kwargs)


loop.train_step = gated
cli.main(["train", *sys.argv[1:]])
