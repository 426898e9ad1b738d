"""A classifier's exact match as trained, merged, and as GGUF in llama.cpp, whose programs must be on the PATH.

python benchmarks/exports.py BANKING77_TEST.csv
"""

import csv
import json
import random
import sys
import tempfile
from pathlib import Path

import harness

import fnqlora as fq
from fnqlora import cli

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.llama_server import chat, llama_server

CATEGORIES, HELD_OUT, NEW = 10, 100, 16
with open(sys.argv[1], newline="") as stream:
    rows = list(csv.DictReader(stream))
chosen = random.Random(0).sample(sorted({row["category"] for row in rows}), CATEGORIES)
rows = [
    {"system": "Classify.", "prompt": r["text"], "completion": r["category"]} for r in rows if r["category"] in chosen
]
random.Random(0).shuffle(rows)
chats = [
    [{"role": "system", "content": r["system"]}, {"role": "user", "content": r["prompt"]}] for r in rows[:HELD_OUT]
]


def command(*words):
    cli.main(list(map(str, words)))


def in_fnqlora(model, base, lora):
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    replies = fq.generate(model, base, lora, prompts, max_new_tokens=NEW)
    return [text.strip() for text in tokenizer.batch_decode(replies, skip_special_tokens=True)]


with tempfile.TemporaryDirectory() as name:
    scratch, run = Path(name), Path(name, "run")
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[HELD_OUT:]))
    command("train", "--data.path", scratch / "rows.jsonl", "--epochs", 2, "--optim.lr", 1e-3, "--out", run)
    (model, base), tokenizer = fq.load("smollm2-135m"), fq.load_tokenizer(run / "adapter")
    model, lora = fq.load_adapter(run, model)
    answers = {"the adapter over NF4, as trained": in_fnqlora(model, base, lora)}
    for into in "original", "dequantized":
        command("export", run, "--format", "merged", "--base", into, "--to", scratch / into)
        answers[f"merged, {into}"] = in_fnqlora(*fq.load(scratch / into, quantize="none"), None)
        for kind in "q8_0", "q4_k_m":
            command(
                "export",
                run,
                "--format",
                "gguf",
                "--gguf-type",
                kind,
                "--base",
                into,
                "--to",
                to := scratch / (into + kind),
            )
            with llama_server(to / "model.gguf") as ask:
                answers[f"{kind}, {into}"] = [chat(ask, turns, NEW)[0] for turns in chats]

references = {"right": [row["completion"] for row in rows[:HELD_OUT]], "as trained": next(iter(answers.values()))}
table = {
    name: {column: sum(a == b for a, b in zip(own, other, strict=True)) for column, other in references.items()}
    for name, own in answers.items()
}
harness.report(table, None)
