"""What bfloat16 and integers gain and cost on the CPU, beside float32.

python benchmarks/precision.py GSM8K_TEST.jsonl larger wide closeness layouts loss
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import harness
import torch

import fnqlora as fq
from fnqlora.io.load import hub

MODEL = "smollm2-135m"
RACED = "", "--matmul int8", "--quantize int8"
IN_FLOAT32, IN_BFLOAT16 = "--dtype float32", "--dtype bfloat16"
OVER_NF4 = IN_FLOAT32, IN_BFLOAT16, f"{IN_FLOAT32} --matmul int8", f"{IN_BFLOAT16} --matmul int8"
OVER_THE_ORIGINAL = f"{IN_FLOAT32} --quantize none", f"{IN_BFLOAT16} --quantize int8"


def load(flags):
    words = flags.replace("--", "").split()
    return fq.load(MODEL, device="cpu", **dict(zip(words[::2], words[1::2], strict=True)))


def race(flags, tokens, scratch):
    options = {"steps": len(tokens), "scratch": scratch}
    trainers = {own or "default": harness.ours(*flags, *own.split(), **options) for own in RACED}
    return harness.race(trainers, tokens)


def larger(data, scratch):
    """SmolLM2-360M, over four timed steps."""
    rows, _, tokens = harness.first_steps(data, "smollm2-360m", 5, scratch)
    return race(("--model", "smollm2-360m", "--data.path", rows, "--device", "cpu"), tokens, scratch)


def wide(data, scratch):
    """Four blocks of Llama-2-7B and its head, with random weights, over three timed steps of 3 x 200 random tokens."""
    config = hub.load_config(hub.canonical("llama2-7b"), shapes_suffice=True)
    config.num_hidden_layers = 4
    config.save_pretrained(scratch / "shape")
    rows = harness.write_random_tokens(scratch / "rows.jsonl", [200] * 15, 259, targets=0.55)
    flags = "--model", scratch / "shape", "--random-weights", "--data.path", rows, "--batch-size", 3, "--device", "cpu"
    return race(flags, [600] * 4, scratch)


def first_examples(data):
    dataset = fq.data.load(data, fq.load_tokenizer(MODEL))
    return [dataset[i][0] for i in range(8)]


def gradient(model, base, batches):
    """Of a new adapter. Also each example's summed log-probability."""
    lora, sgd = fq.init_lora(fq.key(0), model, base), fq.optim.scale_by_learning_rate(1.0)
    new, _ = fq.train_step(model, sgd, base, fq.init_state(lora, sgd, fq.key(0)), batches)
    with torch.no_grad():
        sums = torch.cat([fq.example_logprobs(model, base, lora, batch) for batch in batches])
    return torch.cat([x.flatten() for x in fq.tree.leaves(fq.tree.map(torch.sub, lora, new.lora))]).double(), sums


def closeness(data, scratch):
    """To float32, on eight examples: KL for each target, and the cosine of the adapter's gradient."""
    batch, results = fq.pack(*zip(*first_examples(data), strict=True)), {}

    def measure(flags):
        model, base = load(flags)
        with torch.no_grad():
            logprobs = fq.apply(model, base, None, batch)[batch.target_rows].float().log_softmax(1)
        return logprobs, gradient(model, base, [batch])[0]

    for reference, *others in OVER_NF4, (*OVER_THE_ORIGINAL, IN_FLOAT32):
        p, exact = measure(reference)
        for flags, (q, g) in zip(others, map(measure, others), strict=True):
            kl, cosine = (p.exp() * (p - q)).sum(1).mean(), exact.dot(g) / exact.norm() / g.norm()
            results[f"{flags}, from {reference}"] = {"KL": f"{kl:.4f}", "cosine": f"{cosine:.3f}"}
    return results


def layouts(data, scratch):
    """Relative differences from one micro-batch of eight examples: of their log-probabilities, and of the gradient."""
    examples, results = first_examples(data), {}
    sequences, masks = zip(*examples, strict=True)
    for flags in IN_FLOAT32, IN_BFLOAT16, f"{IN_BFLOAT16} --matmul int8":
        model, base = load(flags)
        whole = [fq.pack(sequences, masks)]
        expected = gradient(model, base, whole)
        found = {
            "recomputed blocks": gradient(dataclasses.replace(model, remat=len(model.skeleton.blocks)), base, whole),
            "an example at a time": gradient(model, base, [fq.pack([s], [m]) for s, m in examples]),
            "shared prefixes": gradient(model, base, [fq.pack(sequences, masks, share_prefixes=True)]),
        }
        found["portable paths"] = gradient(dataclasses.replace(model, backend=model.backend.only(())), base, whole)
        for name, own in found.items():
            errors = [f"{(a - b).norm() / b.norm():.1g}" for a, b in zip(own, expected, strict=True)]
            results.setdefault(name, {})[flags] = ", ".join(reversed(errors))
    return results


def loss(data, scratch):
    """On the 5% of the rows that are held out, after 40 default steps."""
    flags = "--model", MODEL, "--data.path", data, "--data.eval-fraction", 0.05, "--max-steps", 40, "--device", "cpu"
    flags += "--eval-every", 40
    ways = IN_FLOAT32, IN_BFLOAT16, OVER_NF4[-1]
    losses = {own: harness.held_out_loss(*flags, *own.split()) for own in ways}
    sharded = *flags, *OVER_NF4[-1].split(), "--placement.shard", 2
    losses[f"{OVER_NF4[-1]}, over two ranks"] = harness.held_out_loss(*sharded, ranks=2)
    return {name: {"held-out loss": f"{value:.4f}"} for name, value in losses.items()}


if __name__ == "__main__":
    known = {f.__name__: f for f in (larger, wide, closeness, layouts, loss)}
    if not sys.argv[2:] or set(sys.argv[2:]) - known.keys():
        sys.exit(__doc__)
    for chosen in sys.argv[2:]:
        print(f"\n{chosen}: {known[chosen].__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            harness.report(known[chosen](Path(sys.argv[1]), Path(directory)), None)
