"""Under torchrun: the largest rank's memory while loading, and the bytes that one micro-batch gathers."""

import json
import sys

import torch

import fnqlora as fq
from fnqlora.run import machine
from fnqlora.sharding import world

machine.configure()
load, cpu = fq.load, torch.device("cpu")
before = machine.peak_memory(cpu)["peak_memory_bytes"]
model, base = load(sys.argv[1], device=cpu, placement=fq.Placement())
before, peak = world.maximum(before, machine.peak_memory(cpu)["peak_memory_bytes"])
optimizer = fq.optim.adamw(1e-4)
state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(1))
fq.train_step(model, optimizer, base, state, [fq.pack([[1, 2]])])
stored, gathered = (base.nbytes, base.fetched_bytes) if world.size() > 1 else (fq.tree.nbytes(base), 0)
if world.rank() == 0:
    figures = {"libraries GiB": before, "peak GiB": peak, "stored GiB": stored, "gathered in a step GiB": gathered}
    print(json.dumps({name: value / 2**30 for name, value in figures.items()}))
