"""`fnqlora train`, whole, with a gate before each step."""

import sys
from pathlib import Path

import gate

sys.path.insert(0, str(Path(__file__).parents[2]))

from fnqlora import cli
from fnqlora.train import loop

train_step, loss = loop.train_step, float("nan")


def gated(*args, **kwargs):
    global loss
    gate.wait(loss)
    state, metrics = train_step(*args, **kwargs)
    loss = metrics["loss"]
    return state, metrics


loop.train_step = gated
cli.main(["train", *sys.argv[1:]])
