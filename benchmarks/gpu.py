"""fnqlora beside transformers with PEFT and bitsandbytes on one GPU: true shapes, random weights, no download.

Both start from the same weights and adapter, and see the same examples, so their losses should agree.
Each result is printed, and written to --json, as soon as it is known.

python benchmarks/gpu.py
python benchmarks/gpu.py --toy    # the same code on a tiny model, on the CPU
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from json import loads
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import tyro

import fnqlora as fq
from fnqlora.io.load import hub

LEAN = ("--remat", "all", "--offload", "activations", "embedding")


class Case(NamedTuple):
    model: str
    lengths: list[int]  # of one step's examples
    targets: float  # their share of the tokens
    steps: int
    flags: tuple = ()
    peer_micro_batch: int = 0  # 0: no peer


CASES = {
    "long": Case("llama2-7b", [2048] * 8, 1.0, 6, peer_micro_batch=2),
    "short": Case(
        "llama2-7b", np.random.default_rng(0).gamma(9, 22, 32).astype(int).tolist(), 0.55, 8, peer_micro_batch=16
    ),
    "long, int8": Case("llama2-7b", [2048] * 8, 1.0, 6, ("--quantize", "int8")),
    "long, NF4 in integers": Case("llama2-7b", [2048] * 8, 1.0, 6, ("--matmul", "int8")),
    "lean": Case("llama3.1-8b", [2048] * 2, 1.0, 3, (*LEAN, "--micro-tokens", 4096)),
    "64k": Case("llama3.1-8b", [64_000], 1.0, 2, LEAN),
    "long, compiled": Case("llama2-7b", [2048] * 8, 1.0, 6, ("--compile", "on")),
}
GENERATING = {"generation": "llama3.1-8b", "generation, mixture": "qwen3-30b-a3b"}


def main(cases: tuple[str, ...] = (*CASES, *GENERATING), toy: bool = False, json: Path | None = None):
    device, results = "cpu" if toy else "cuda", {}
    rate = harness.matmul_rate(device, 256 if toy else 8192)
    print(f"The matmul rate is {rate / 1e12:.2f} TFLOP/s.\n", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tiny = str(fq.testing.save_tiny_model(scratch / "tiny")) if toy else None
        for label in cases:
            if label in GENERATING:
                rows = generate(tiny or GENERATING[label], device)
            else:
                case = CASES[label]
                small = {"model": tiny, "lengths": [max(8, n // 64) for n in case.lengths], "steps": 4, "flags": LEAN}
                rows = run(case._replace(**small) if toy else case, device, scratch, rate)
            for trainer, row in rows:
                results[f"{label}: {trainer}"] = row
                print(f"{label}: {trainer}: {row}\n", flush=True)
                harness.save(results, json)
    harness.report(results, json)


def generate(model: str, device: str) -> Iterator[tuple[str, dict]]:
    """256 tokens for 1 and for 16 sequences."""
    command = sys.executable, harness.TRAINERS / "generating.py", model, device, "256", "1", "16"
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    yield "fnqlora", {"failed": f"status {done.returncode}"} if done.returncode else loads(done.stdout.splitlines()[-1])


def run(case: Case, device: str, scratch: Path, rate: float) -> Iterator[tuple[str, dict]]:
    """One process at a time, since each may need most of the GPU."""
    config = hub.load_config(hub.canonical(case.model), shapes_suffice=True)
    config.save_pretrained(scratch / "shape")
    rows, examples, size = scratch / "rows.jsonl", scratch / "examples.json", len(case.lengths)
    harness.write_random_tokens(rows, case.lengths * (case.steps + 1), 259, targets=case.targets)
    dataset = fq.data.load(rows, fq.testing.tiny_tokenizer(), fq.data.DataConfig(max_length=max(case.lengths)))
    tokens = harness.in_step_order(dataset, size, case.steps, examples)

    flags = "--model", case.model, "--random-weights", "--device", device, "--batch-size", size, *case.flags
    flags += "--data.path", rows, "--data.max-length", max(case.lengths)
    flags += "--optim.schedule", "constant", "--optim.warmup-steps", 0
    peer = "with_peft", scratch / "shape", examples, "--micro-batch", case.peer_micro_batch, "--device", device
    attempts = {"fnqlora": [lambda: harness.ours(*flags, steps=case.steps, scratch=scratch)]}
    if case.peer_micro_batch:  # checkpointing slows it down, so it is only for when memory runs out
        attempts["PEFT"] = [lambda: harness.Trainer(*peer), lambda: harness.Trainer(*peer, "--checkpointing")]

    ours, flops = None, harness.needed_flops(case.model, examples)
    for name, starts in attempts.items():
        for start in starts:
            try:
                row = harness.race({name: (trainer := start())}, tokens)[name]
            except RuntimeError as error:
                print(error, flush=True)
                row = {"failed": str(error).strip().splitlines()[-1][:120]}
                continue
            del row["ratio"]  # of a race with itself
            row |= {"first loss": trainer.losses[0], "last loss": trainer.losses[-1]}
            row["share of matmul rate"] = row["tokens/s"] * flops / rate
            if name == "fnqlora":
                ours = row["tokens/s"], trainer.losses
            elif ours:
                row["ratio"] = ours[0] / row["tokens/s"]
                row["largest loss gap"] = float(np.abs(np.subtract(ours[1], trainer.losses)).max())
            break
        yield name, row


if __name__ == "__main__":
    tyro.cli(main)
