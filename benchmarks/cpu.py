"""fnqlora beside Unsloth, TRL and torchtune on the CPU: SmolLM2-135M-Instruct, 8 examples a step, rank 8.

pip install ".[bench]"
python -m venv unsloth && unsloth/bin/pip install unsloth
python -m venv tune && tune/bin/pip install torch torchtune==0.6.1 torchao==0.10.0
python benchmarks/cpu.py GSM8K_TEST.jsonl --unsloth unsloth/bin/python --torchtune tune/bin/python

Heats choose each peer's micro-batch, and its dtype among those that the CPU has instructions for. The winners then
race, and must all fit in memory together.
To hold every side to AVX2, set ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import sys
import tempfile
from pathlib import Path

import harness
import tyro

from fnqlora.io.load import hub

OURS = "", "--dtype float32", "--matmul int8", "--quantize int8"
VARIANTS = "", "--share-prefixes off", "--quantize none", "--lora.dora", "--compile on"
MICRO_BATCHES = {"Unsloth": (2, 4, 8), "TRL": (1, 2, 4), "torchtune": (1,)}  # torchtune's 2 is no faster.
HEAT = 3  # steps, of which the first is a warm-up


def main(
    data: Path, /, unsloth: str | None = None, torchtune: str | None = None, winners: tuple[str, ...] = (),
    variants: bool = False, steps: int = 13, json: Path | None = None,
):  # fmt: skip
    """
    Args:
        data: question/answer JSON Lines. Its first rows are used.
        unsloth: the Python of an environment with Unsloth.
        torchtune: the Python of an environment with torchtune.
        winners: of earlier heats, as in Unsloth,bfloat16,4. Only these peers then race.
        variants: race fnqlora's own flags instead of the peers.
        steps: the first is a warm-up.
        json: also write the results here.
    """
    model, dtypes = hub.folder(hub.canonical("smollm2-135m"), weights=True), harness.cpu_dtypes()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows, examples, tokens = harness.first_steps(data, model, steps, scratch)
        pythons = {"Unsloth": unsloth, "TRL": sys.executable, "torchtune": torchtune}

        def peer(name, dtype, size):
            flags = model, examples, "--dtype", dtype, "--micro-batch", size
            return harness.Trainer(f"with_{name.lower()}", *flags, python=pythons[name], folder=scratch)

        def winner(name):
            results = {}
            for dtype in dtypes:
                entries = {(name, dtype, size): peer(name, dtype, size) for size in MICRO_BATCHES[name]}
                results |= harness.race(entries, tokens[:HEAT])
            return max(results, key=lambda entry: results[entry]["tokens/s"])

        entries = [entry.split(",") for entry in winners]
        entries = [] if variants else entries or [winner(name) for name, python in pythons.items() if python]
        trainers, common = {}, ("--model", model, "--data.path", rows, "--device", "cpu")
        for flags in VARIANTS if variants else (each for each in OURS if each != f"--dtype {dtypes[0]}"):
            trainers[f"fnqlora {flags}".strip()] = harness.ours(*common, *flags.split(), steps=steps, scratch=scratch)
        trainers |= {"{}, {}, batch {}".format(*entry): peer(*entry) for entry in entries}

        before = harness.matmul_rate("cpu", 2048)
        results = harness.race(trainers, tokens)
        rate, flops = (before + harness.matmul_rate("cpu", 2048)) / 2, harness.needed_flops(model, examples)
    for row in results.values():
        row["share of matmul rate"] = row["tokens/s"] * flops / rate
    print(f"torch's matmul rate in {dtypes[0]} is {rate / 1e9:.0f} GFLOP/s. A token needs {flops / 1e6:.0f} MFLOP.\n")
    harness.report(results, json)


if __name__ == "__main__":
    tyro.cli(main)
