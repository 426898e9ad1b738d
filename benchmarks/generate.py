"""Greedy generation: ours in NF4 with an adapter, alternated with transformers' and llama.cpp's without one.

python benchmarks/generate.py GSM8K_TEST.jsonl --llama-cpp CHECKOUT
python benchmarks/generate.py GSM8K_TEST.jsonl --model ibm-granite/granite-3.1-1b-a400m-instruct --batches 1
"""

import functools
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import harness
import torch
import transformers
import tyro

import fnqlora as fq
from fnqlora.core import generation
from fnqlora.io.export import llama_cpp as converter
from fnqlora.io.load import hub

NEW = 64


def main(
    data: Path, /, model: str = "smollm2-135m", batches: tuple[int, ...] = (1, 8, 32), llama_cpp: Path | None = None,
    rounds: int = 5,
):  # fmt: skip
    """`llama_cpp` is a checkout in which llama-bench and llama-quantize have been built."""
    folder = hub.folder(hub.canonical(model), weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    with data.open() as rows:
        chats = [[{"role": "user", "content": json.loads(row)["question"]}] for row in itertools.islice(rows, 64)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    loaded = fq.load(folder, device="cpu")
    policy = *loaded, fq.tree.map(lambda x: x + 0.01 * torch.randn_like(x), fq.init_lora(fq.key(0), *loaded))
    peers = {
        name: transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=name) for name in harness.cpu_dtypes()
    }

    with tempfile.TemporaryDirectory() as scratch:
        results = {}
        for batch in batches:
            padded = tokenizer.pad({"input_ids": prompts[:batch]}, return_tensors="pt")
            runners = {"fnqlora": timed(fq.generate, *policy, prompts[:batch], max_new_tokens=NEW, stop=[])}
            for name, peer in peers.items():
                runners[name] = timed(peer.generate, **padded, max_new_tokens=NEW, min_new_tokens=NEW, do_sample=False)
            if llama_cpp and batch == 1:
                runners["llama.cpp"] = by_llama_cpp(llama_cpp, folder, policy[0].config, Path(scratch))
            results[f"batch {batch}"] = race(runners, batch, rounds)
    harness.report(results, None)
    harness.report({f"after {length} tokens": after(policy, length) for length in (64, 1024, 4096)}, None)
    memory = torch.randn(2**27)
    rate = memory.nbytes / statistics.median(timed(memory.sum)() for _ in range(9))
    print(
        f"The base and the adapter have {fq.tree.nbytes(policy[1:]) / 1e6:.0f} MB. A sum reads {rate / 1e9:.0f} GB/s."
    )


def timed(f, *args, **kwargs):
    def seconds():
        began = time.perf_counter()
        f(*args, **kwargs)
        return time.perf_counter() - began

    return seconds


def by_llama_cpp(checkout, folder, config, scratch):
    """In Q4_0, on as many threads. Its time has neither a prompt nor sampling in it."""
    tools = converter.find(checkout, "q4_0")
    (scratch / "model").symlink_to(folder)
    converter.convert(tools, scratch / "model", scratch / "model.gguf", "model", config)
    flags = "-m", scratch / "model.gguf", "-p", 0, "-n", NEW, "-r", 1, "-t", torch.get_num_threads(), "-o", "json"
    run = functools.partial(subprocess.run, [tools.quantizer.with_name("llama-bench"), *map(str, flags)], check=True)
    return lambda: json.loads(run(capture_output=True).stdout)[0]["avg_ns"] / 1e9


def race(runners, batch, rounds):
    """Tokens/s, and the median of our speed over each peer's. The first round is a warm-up, in which we record."""
    times = [{name: seconds() for name, seconds in runners.items()} for _ in range(1 + rounds)]
    result = {"first call": batch * NEW / times.pop(0)["fnqlora"]}
    for name in runners:
        result[name] = batch * NEW / statistics.median(each[name] for each in times)
        if name != "fnqlora":
            result[f"to {name}"] = statistics.median(each[name] / each["fnqlora"] for each in times)
    return result


def after(policy, length):
    """The median time from one token to the next."""
    times, request = [], generation.Request(0, [5 + n % 1000 for n in range(length)], NEW)
    generation.decode(*policy, [request], generation.Sampling(), [], lambda *_: times.append(time.perf_counter()))
    return {"ms a token": 1000 * statistics.median(b - a for a, b in itertools.pairwise(times))}


if __name__ == "__main__":
    tyro.cli(main)
