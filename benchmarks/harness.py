"""Trainers in processes of their own, taking turns a step at a time.

A machine's speed drifts. Steps that alternate see the same machine, so their ratio holds still.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TRAINERS = Path(__file__).parent / "trainers"


class Trainer:
    """A script from trainers/, which calls `gate.wait()` before each step."""

    def __init__(self, script: str, *flags: Any, python: str = sys.executable, folder: Path | None = None) -> None:
        """It runs in `folder`, as some peers write where they run."""
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the process)
        began = time.perf_counter()
        self._process = subprocess.Popen(
            [os.path.abspath(python), str(TRAINERS / f"{script}.py"), *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            cwd=folder,
        )
        self._reach_gate()
        self.startup = time.perf_counter() - began

    def step(self) -> None:
        began = time.perf_counter()
        print(file=self._process.stdin, flush=True)
        self._reach_gate()
        self.seconds.append(time.perf_counter() - began)
        self.losses.append(self._loss)

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def _reach_gate(self) -> None:
        for line in self._process.stdout:
            if line.startswith("GATE "):
                self.peak_bytes, self._loss = int(line.split()[1]), float(line.split()[2])
                return
        self._errors.seek(0)
        raise RuntimeError(f"{self._process.args} ended early:\n{self._errors.read()[-3000:]}")


def ours(*flags: Any, steps: int, scratch: Path) -> Trainer:
    """`fnqlora train` itself, for one step more than is timed."""
    return Trainer("ours", *flags, "--max-steps", steps + 1, "--out", tempfile.mkdtemp(dir=scratch))


def held_out_loss(*flags: Any, ranks: int = 1) -> float:
    """At the end of a whole `fnqlora train`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as out:
        command = sys.executable, *launcher, "-m", "fnqlora", "train", *flags, "--out", out
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        return [row["eval_loss"] for row in rows if "eval_loss" in row][-1]


def race(trainers: dict[str, Trainer], tokens: list[int], warmup: int = 1) -> dict[str, dict[str, float]]:
    """Figures for each trainer. `ratio` is the median over steps of the first one's speed over its own."""
    for _ in tokens:
        for name, trainer in trainers.items():
            trainer.step()
            print(f"{name}: {trainer.seconds[-1]:.1f} s", file=sys.stderr)
    first, results = next(iter(trainers.values())), {}
    for name, trainer in trainers.items():
        trainer.stop()
        pairs = zip(trainer.seconds[warmup:], first.seconds[warmup:], strict=True)
        results[name] = {
            "tokens/s": sum(tokens[warmup:]) / sum(trainer.seconds[warmup:]),
            "ratio": statistics.median(own / reference for own, reference in pairs),
            "peak GiB": trainer.peak_bytes / 2**30,
            "start s": trainer.startup,
            "first step s": trainer.seconds[0],
        }
    return results


def in_step_order(dataset: Any, batch_size: int, steps: int, path: Path) -> list[int]:
    """Write the examples of fnqlora's first steps for the peers, and return each step's tokens."""
    from fnqlora.data.steps import step_items

    chosen = [[dataset[i][0] for i in step_items(len(dataset), batch_size, 0, n)] for n in range(steps + 1)]
    path.write_text(json.dumps([[(e.input_ids.tolist(), e.mask.tolist()) for e in step] for step in chosen]))
    return [sum(len(e.input_ids) for e in step) for step in chosen[:steps]]


def first_steps(data: Path, model: Path, steps: int, scratch: Path) -> tuple[Path, Path, list[int]]:
    """Of a file's first rows, at 8 a step: those rows for fnqlora, their examples for the peers, and the tokens."""
    import fnqlora as fq

    rows, examples = scratch / "rows.jsonl", scratch / "examples.json"
    with data.open() as stream:
        rows.write_text("".join(itertools.islice(stream, 8 * (steps + 1))))
    return rows, examples, in_step_order(fq.data.load(rows, fq.load_tokenizer(model)), 8, steps, examples)


def write_random_tokens(path: Path, lengths: list[int], vocabulary: int, prefix: int = 0, targets: float = 1) -> Path:
    """Examples of random ids, after a common prefix. The last `targets` of the rest are targets."""
    import numpy as np

    generator = np.random.default_rng(0)
    common = generator.integers(3, vocabulary, prefix).tolist()
    with path.open("w") as stream:
        for length in lengths:
            mask = [0] * prefix + [int(i >= length * (1 - targets)) for i in range(length)]
            ids = common + generator.integers(3, vocabulary, length).tolist()
            print(json.dumps({"input_ids": ids, "mask": [0, *mask[1:]]}), file=stream)
    return path


def cpu_dtypes() -> list[str]:
    """Those that this CPU has instructions for, the fastest first."""
    from fnqlora import devices

    return list(dict.fromkeys([str(devices.fastest_dtype(devices.CPU)).removeprefix("torch."), "float32"]))


def matmul_rate(device: str, size: int) -> float:
    """FLOP/s of a square matmul in the dtype that training uses there: the median of 20."""
    import torch

    from fnqlora import devices

    x = torch.randn(size, size, device=device, dtype=devices.fastest_dtype(torch.device(device)))
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / statistics.median(seconds)


def needed_flops(name: str, examples: Path) -> float:
    """For each token: forward and input gradients of the blocks, causal attention, and the head on targets."""
    from fnqlora.io.load import hub

    c = hub.load_config(hub.canonical(name), shapes_suffice=True)
    masks = [mask for step in json.loads(examples.read_text()) for _, mask in step]
    tokens, width = sum(map(len, masks)), c.hidden_size
    block = 2 * width**2 * (1 + c.num_key_value_heads / c.num_attention_heads) + 3 * width * c.intermediate_size
    attention = 6 * width * sum(len(mask) ** 2 for mask in masks) / tokens
    return c.num_hidden_layers * (4 * block + attention) + 4 * width * c.vocab_size * sum(map(sum, masks)) / tokens


def report(results: dict[str, dict[str, Any]], path: Path | None) -> None:
    """A Markdown table on standard output, and JSON in `path`."""
    columns = list(dict.fromkeys(column for row in results.values() for column in row))
    print("| | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for name, row in results.items():
        cells = (row.get(column, "") for column in columns)
        text = (f"{c:,.{0 if c >= 100 else 2}f}" if isinstance(c, float) else str(c) for c in cells)
        print(f"| {name} | " + " | ".join(text) + " |", flush=True)
    save(results, path)


def save(results: dict[str, dict[str, Any]], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")
