"""Granite 3.1 1B-A400M, a mixture of 32 experts, beside transformers + PEFT + bitsandbytes on the CPU.

Both adapt attention and the experts at rank 8, recompute every block, and take the same 8 examples a step.

python benchmarks/mixture.py GSM8K_TEST.jsonl
"""

import tempfile
from pathlib import Path

import harness
import tyro

from fnqlora.io.load import hub

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(
    data: Path, /, dtype: str | None = None, experts: str = "grouped_mm",
    micro_batch: int = 4, steps: int = 4, json: Path | None = None,
):  # fmt: skip
    """
    Args:
        data: question/answer JSON Lines. Its first rows are used.
        dtype: the peer's. The default is the fastest that the CPU has instructions for.
        experts: the peer's implementation of them, such as grouped_mm or eager.
        micro_batch: the peer's. It forms every adapted expert in each pass, but pads.
        steps: the first is a warm-up.
        json: also write the results here.
    """
    model, dtype = hub.folder(MODEL, weights=True), dtype or harness.cpu_dtypes()[0]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows, examples, tokens = harness.first_steps(data, model, steps, scratch)
        flags = "--model", model, "--data.path", rows, "--device", "cpu", "--remat", "all"
        trainers = {"fnqlora": harness.ours(*flags, steps=steps, scratch=scratch)}
        peer = model, examples, "--micro-batch", micro_batch, "--dtype", dtype, "--experts", experts
        trainers[f"PEFT, {dtype}, {experts}, batch {micro_batch}"] = harness.Trainer("with_peft_experts", *peer)
        results = harness.race(trainers, tokens)
    harness.report({label: row | {"first loss": trainers[label].losses[0]} for label, row in results.items()}, json)


if __name__ == "__main__":
    tyro.cli(main)
