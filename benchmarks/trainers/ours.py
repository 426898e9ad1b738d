"""`fnqlora train`, whole, with a gate before each step, and before images are encoded."""

import sys
from pathlib import Path

import gate

sys.path.insert(0, str(Path(__file__).parents[2]))

from fnqlora import cli
from fnqlora.data.images.features import FeatureCache
from fnqlora.train.recovery import Recovery

attempt, fill, loss = Recovery.attempt, FeatureCache.fill, float("nan")


def gated(self, work, lengths, training):
    """Before any sampling too."""
    global loss
    gate.wait(loss)
    _, metrics, _ = result = attempt(self, work, lengths, training)
    loss = metrics["loss"]
    return result


Recovery.attempt = lambda *args, training: (gated if training else attempt)(*args, training)
FeatureCache.fill = lambda *args: (gate.wait(), fill(*args))
cli.main(["train", *sys.argv[1:]])
