"""How tokenising scales: time for each row and peak memory at two sizes, and the second start.

    python benchmarks/data_scale.py [--rows 100000 1000000] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each measurement is a fresh process. Its time is that of `fq.data.load`, without imports and the tokenizer.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fnqlora.data import load
from fnqlora.data.task import CITIES, ITEMS


def write_rows(path, rows):
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            items = generator.choices(ITEMS, k=generator.randint(2, 20))
            question = f"Order {number} for {generator.choice(CITIES)} has {', '.join(items)}. Sort them."
            print(json.dumps({"question": question, "answer": ", ".join(sorted(items))}), file=file)


def measure(path, model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    data = load(path, tokenizer)
    tokens = int(data.lengths.sum())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e6, tokens


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    print("| Rows | Tokens | First start | For each row | Peak memory | Second start |\n" + "| --- " * 6 + "|")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FNQLORA_CACHE"] = folder
        for rows in arguments.rows:
            path = Path(folder) / f"{rows}.jsonl"
            write_rows(path, rows)
            seconds, peak, tokens = in_fresh_process(path, arguments.model)
            again, _, _ = in_fresh_process(path, arguments.model)
            results.append((seconds / rows, peak))
            each = f"{1e6 * seconds / rows:.0f} us"
            print(f"| {rows:,} | {tokens:,} | {seconds:.1f} s | {each} | {peak:.0f} MB | {again:.1f} s |")
    (small, small_peak), (large, large_peak) = results
    print(f"\nTime for each row: {large / small:.2f} times (goal: at most 1.2).")
    print(f"Peak memory: {large_peak - small_peak:+.0f} MB (goal: at most +500).")


if __name__ == "__main__":
    main()
