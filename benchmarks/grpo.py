"""A step of GRPO on SmolLM2-135M beside TRL's GRPOTrainer, on the same GSM8K questions.

python benchmarks/grpo.py GSM8K_TEST.jsonl
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

PROMPTS, SAMPLES, NEW, STEPS = 2, 8, 64, 3


def variety(completion_ids, **_):
    """It differs within every group, so that none is left out of training."""
    return [len(set(ids)) / len(ids) + sum(ids) % 97 / 1000 for ids in completion_ids]


def main(data):
    import harness

    from fnqlora.data.steps import step_items
    from fnqlora.io.load import hub

    model, count = hub.folder(hub.canonical("smollm2-135m"), weights=True), PROMPTS * (STEPS + 1)
    with tempfile.TemporaryDirectory() as name, open(data) as stream:
        questions = (json.loads(line)["question"] for line in itertools.islice(stream, count))
        rows = [json.dumps({"prompt": [{"role": "user", "content": question}]}) + "\n" for question in questions]
        ours, in_our_order = Path(name, "ours.jsonl"), Path(name, "theirs.jsonl")
        ours.write_text("".join(rows))
        in_our_order.write_text("".join(rows[i] for n in range(STEPS + 1) for i in step_items(count, PROMPTS, 0, n)))

        flags = ["--model", model, "--data.path", ours, "--device", "cpu", "--batch-size", PROMPTS, "--loss", "grpo"]
        flags += ["--grpo.samples", SAMPLES, "--grpo.max-new-tokens", NEW, "--grpo.reward", f"{__file__}:variety"]
        bases = itertools.product({"NF4": (), "dense": ("--dense",)}.items(), harness.cpu_dtypes())
        peers = {f"TRL, {base}, {dtype}": (*own, "--dtype", dtype) for (base, own), dtype in bases}
        trainers = {"fnqlora": harness.ours(*flags, steps=STEPS, scratch=Path(name))}
        trainers |= {label: harness.Trainer("with_trl_grpo", model, in_our_order, *own) for label, own in peers.items()}
        results = harness.race(trainers, [1] * STEPS)
    columns = "ratio", "peak GiB"
    table = {name: {"s a step": 1 / row["tokens/s"]} | {c: row[c] for c in columns} for name, row in results.items()}
    harness.report(table, None)


if __name__ == "__main__":
    main(sys.argv[1])
