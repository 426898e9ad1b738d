"""Greedy generation with random weights and an adapter. Prints tokens/s as JSON, with the prompts' pass in the time."""

import json
import sys
import time

import fnqlora as fq
from fnqlora.core import generation

name, device, new, *batches = sys.argv[1:]
model, base = fq.load(name, device=device, random_weights=True)
lora = fq.tree.map(lambda x: x + 0.01, fq.init_lora(fq.key(0), model, base))
result = {"step": generation.path(model, base, lora)}
for batch in map(int, batches):
    prompts = [[5 + (i + n) % 200 for n in range(64)] for i in range(batch)]
    for label in f"batch {batch}, first call", f"batch {batch}":
        began = time.perf_counter()
        fq.generate(model, base, lora, prompts, max_new_tokens=int(new), stop=[])
        result[label] = batch * int(new) / (time.perf_counter() - began)
print(json.dumps(result))
