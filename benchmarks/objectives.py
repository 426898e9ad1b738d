"""A step of GRPO with tools, of KTO or of distillation on SmolLM2-135M, beside TRL's trainer on the same rows.

python benchmarks/objectives.py tools
python benchmarks/objectives.py kto|distill|distill-sampled GSM8K_TEST.jsonl
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import grpo
import warehouse

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS, NEW, TURNS, STEPS = 8, 64, 3, 4
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"bin": 512}}}
SHOWN = [  # After this, most episodes of the untrained model have a call.
    {"role": "user", "content": "How many parts are in bin 512?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "stock", "content": "37"},
    {"role": "assistant", "content": "There are 37."},
]


def rows_of(kind, data, count):
    if kind == "tools":
        questions = (warehouse.row(100 + number)["prompt"] for number in range(count))
        return [{"prompt": [*SHOWN, {"role": "user", "content": question}]} for question in questions]
    with open(data) as stream:
        sums = list(map(json.loads, itertools.islice(stream, count)))
    rows = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in sums]
    for number, (row, solved) in enumerate(zip(rows, sums, strict=True)):
        row |= {} if kind == "distill-sampled" else {"completion": [{"role": "assistant", "content": solved["answer"]}]}
        row |= {"label": number % 3 > 0} if kind == "kto" else {}
    return rows


def our_flags(kind, teacher):
    if kind == "tools":
        flags = ["--loss", "grpo", "--grpo.tools", f"{warehouse.__file__}:stock", "--data.template", "chatml"]
        flags += ["--grpo.reward", f"{grpo.__file__}:variety", "--grpo.samples", grpo.SAMPLES]
        return [*flags, "--grpo.max-new-tokens", NEW, "--grpo.max-turns", TURNS]
    if kind == "kto":
        return ["--loss", "kto"]
    sampled = ["--distill.max-new-tokens", NEW] * (kind == "distill-sampled")
    return ["--loss", "distill", "--distill.teacher", teacher, *sampled]


def save_tokenizer(model, folder, kind):
    """With tools, TRL gets the chat template that we use, and the response template that we derive from it."""
    import fnqlora as fq
    from fnqlora.data import replies, template

    tokenizer = fq.load_tokenizer(model)
    if kind == "tools":
        tokenizer.chat_template = template.BUILT_IN["chatml"].read_text()
        tokenizer.response_template = replies.response_template(tokenizer)
    tokenizer.save_pretrained(folder)


def main(kind, data=None):
    import harness

    from fnqlora.data.steps import step_items
    from fnqlora.io.load import hub

    model, teacher = (hub.folder(hub.canonical(name), weights=True) for name in ("smollm2-135m", TEACHER))
    size = grpo.PROMPTS if kind == "tools" else ROWS
    rows = [json.dumps(row) + "\n" for row in rows_of(kind, data, size * (STEPS + 1))]
    with tempfile.TemporaryDirectory() as name:
        ours, in_our_order = Path(name, "ours.jsonl"), Path(name, "theirs.jsonl")
        ours.write_text("".join(rows))
        in_our_order.write_text("".join(rows[i] for n in range(STEPS + 1) for i in step_items(len(rows), size, 0, n)))
        save_tokenizer(model, Path(name, "tokenizer"), kind)

        flags = ["--model", model, "--data.path", ours, "--device", "cpu", "--batch-size", size]
        trainers = {"fnqlora": harness.ours(*flags, *our_flags(kind, teacher), steps=STEPS, scratch=Path(name))}
        common = kind, model, teacher, in_our_order, "--dtype", harness.cpu_dtypes()[0]
        sizes = {"tools": (4, 16), "kto": (2, 4), "distill": (1, 4), "distill-sampled": (2, 8)}[kind]
        peers = {f"TRL, dense, batches of {n}": ("--dense", "--micro-batch", n) for n in sizes}
        peers[f"TRL, NF4, batches of {sizes[1]}"] = "--micro-batch", sizes[1]
        trainers |= {label: harness.Trainer("with_trl_objectives", *common, *own) for label, own in peers.items()}
        results = harness.race(trainers, [1] * STEPS)
    columns = "ratio", "peak GiB"
    table = {name: {"s a step": 1 / row["tokens/s"]} | {c: row[c] for c in columns} for name, row in results.items()}
    harness.report({name: row | {"first loss": trainers[name].losses[0]} for name, row in table.items()}, None)


if __name__ == "__main__":
    main(*sys.argv[1:])
