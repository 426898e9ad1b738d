"""What a calibrated NF4 base costs and gains: its time, its KL from the original, and the loss after training.

python benchmarks/quantize.py --data gsm8k=test.jsonl --data shakespeare=plays.txt [--model M] [--steps 24]

A base is calibrated on each data set's training rows, and measured on the held-out rows of all. Then an adapter is
trained on the first `--train` data sets, over the original, over plain NF4 and over that data's own base.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import harness
import torch

import fnqlora as fq
from fnqlora.data import loading

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="smollm2-135m")
parser.add_argument("--data", action="append", required=True, metavar="NAME=FILE")
parser.add_argument("--unlike", action="append", default=[], metavar="NAME=FILE", help="only measured on")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--train", type=int, default=99)
args = parser.parse_args()
files, unlike = (dict(each.split("=", 1) for each in given) for given in (args.data, args.unlike))
FRACTION, LENGTH, MEASURED = 0.025, 256, 16


def data_flags(file):
    length = ["--data.max-length", str(LENGTH)] * file.endswith(".txt")
    return ["--data.path", file, "--data.eval-fraction", str(FRACTION), *length]


def held_out(file):
    config = fq.data.DataConfig(file, eval_fraction=FRACTION, max_length=LENGTH if file.endswith(".txt") else 2048)
    _, rows = loading.prepare(config, fq.load_tokenizer(args.model), seed=0)
    return [fq.pack(*zip(*item, strict=True)) for item in list(rows)[:MEASURED]]


@torch.no_grad()
def logprobs(loaded, batch):
    return fq.apply(*loaded, None, batch)[batch.target_rows].log_softmax(1)


def kl(loaded, batches):
    pairs = ((logprobs(original, batch), logprobs(loaded, batch)) for batch in batches)
    return f"{torch.cat([(p.exp() * (p - q)).sum(1) for p, q in pairs]).mean():.3f}"


with tempfile.TemporaryDirectory() as scratch:
    results = {"plain NF4": {}}
    for name, file in files.items():
        began, to = time.perf_counter(), f"{scratch}/{name}"
        command = [sys.executable, "-m", "fnqlora", "quantize", "--model", args.model, "--to", to, *data_flags(file)]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert not status
        results[name] = {"seconds": time.perf_counter() - began, "peak GiB": usage.ru_maxrss / 2**20}

    original = fq.load(args.model, quantize="none")
    measured = {name: held_out(file) for name, file in (files | unlike).items()}
    for name, row in results.items():
        loaded = fq.load(f"{scratch}/{name}" if name in files else args.model)
        row |= {f"KL on {other}": kl(loaded, batches) for other, batches in measured.items()}
    harness.report(results, None)

    losses = {}
    for name, file in list(files.items())[: args.train]:
        bases = {"original": (args.model, "--quantize", "none"), "plain NF4": (args.model,)}
        bases["calibrated"] = (f"{scratch}/{name}",)
        common = *data_flags(file), "--max-steps", args.steps
        own = {base: harness.held_out_loss("--model", *flags, *common) for base, flags in bases.items()}
        closed = (own["plain NF4"] - own["calibrated"]) / (own["plain NF4"] - own["original"])
        losses[name] = {base: f"{loss:.4f}" for base, loss in own.items()} | {"gap closed": f"{closed:.0%}"}
    harness.report(losses, None)
