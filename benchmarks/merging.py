"""Held-out loss of a run's adapter, and of its merges into each base, as transformers loads them.

python benchmarks/merging.py RUN HELD_OUT.jsonl
"""

import sys
import tempfile
from pathlib import Path

import harness
import torch
import transformers

import fnqlora as fq
from fnqlora import cli
from fnqlora.runs import record

run, rows = map(Path, sys.argv[1:])
examples = [example for (example,) in fq.data.load(rows, fq.load_tokenizer(run / "adapter"))]
model, base = fq.load(record.read(run / "config.json").settings["model"], device="cpu")
model, lora = fq.load_adapter(run, model)
batch = fq.pack(*zip(*examples, strict=True))
results = {"the adapter over NF4, as trained": {"loss": f"{fq.loss(model, base, lora, batch):.4f}"}}

for choice in "original", "dequantized":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        cli.main(["export", str(run), "--format", "merged", "--base", choice, "--to", f"{folder}/merged"])
        merged, total = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/merged", dtype="float32"), 0
        for ids, mask in (map(torch.tensor, example) for example in examples):
            total += merged(ids[None], labels=ids.masked_fill(~mask, -100)[None]).loss * mask.sum()
    results[f"--base {choice}"] = {"loss": f"{total / batch.target_weights.sum():.4f}"}
harness.report(results, None)
