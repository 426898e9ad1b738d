"""Whether exports are the model that was trained: two classifiers' answers, and what is left of a DPO run's gain.

    python benchmarks/exports.py BANKING77_TEST.csv FOLDER

llama.cpp's converter and programs must be on the PATH. The runs and exports stay in FOLDER, and are not made twice.
Every program gets the bare question, and its own default settings.
"""

import csv
import json
import random
import sys
from pathlib import Path

import harness
import torch
import transformers

import fnqlora as fq
from fnqlora import cli

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.llama_server import llama_server  # noqa: E402

CATEGORIES, HELD_OUT, PAIRS, NEW_TOKENS = 10, 100, 64, 16
EXPORTS = {
    "merged": ["--format", "merged"],
    "float16": ["--format", "merged", "--dtype", "float16"],
    "f16": ["--format", "gguf"],
    "q8_0": ["--format", "gguf", "--gguf-type", "q8_0"],
    "q4_k_m": ["--format", "gguf", "--gguf-type", "q4_k_m"],
    "original": ["--format", "merged", "--base", "original"],
}
IN_FLOAT32 = "merged, loaded in float32"
banking77, folder = (Path(word).resolve() for word in sys.argv[1:])


def make(output, *words):
    """Runs a command whose last word is its output."""
    if not output.exists():
        cli.main([*map(str, words), str(output)])
    return output


def read_csv(path):
    with open(path, newline="") as stream:
        return list(csv.DictReader(stream))


def write_rows(name, rows):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def export(run, name):
    return make(folder / f"{run.name}-{name}", "export", run, *EXPORTS[name], "--to")


def user(text):
    return [{"role": "user", "content": text}]


def in_fnqlora(run, column, questions):
    rows = write_rows(f"{run.name}-questions.jsonl", [{column: text} for text in questions])
    command = "generate", run, "--data.path", rows, "--max-new-tokens", NEW_TOKENS, "--to"
    answers = make(folder / f"{run.name}-answers.jsonl", *command)
    return [json.loads(line)["prediction"] for line in answers.read_text().splitlines()]


def in_transformers(path, questions, dtype="auto"):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    for text in questions:
        inputs = tokenizer.apply_chat_template(user(text), add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(tokens, skip_special_tokens=True).strip()


def in_llama_cpp(path, questions):
    with llama_server(path / "model.gguf") as ask:
        for text in questions:
            (choice,) = ask("v1/chat/completions", messages=user(text), max_tokens=NEW_TOKENS)["choices"]
            yield choice["message"]["content"].strip()


def same_answers(run, column, questions, names):
    expected = in_fnqlora(run, column, questions)
    for name in names:
        if name == IN_FLOAT32:
            answers = in_transformers(export(run, "merged"), questions, "float32")
        elif "gguf" in EXPORTS[name]:
            answers = in_llama_cpp(export(run, name), questions)
        else:
            answers = in_transformers(export(run, name), questions)
        same = sum(a == b for a, b in zip(answers, expected, strict=True))
        print(f"{run.name}, {name}: {same} of {len(questions)}", flush=True)
        yield name, same


@torch.no_grad()
def mean_margin(logprob, pairs):
    return float(sum(logprob(chosen) - logprob(rejected) for chosen, rejected in pairs) / len(pairs))


def gains(run, data, names):
    """How much likelier a chosen reply has become than its rejected one, in nats, over the base without the adapter."""
    pairs = fq.data.load(data, fq.load_tokenizer(run / "adapter"), preference=True)

    def ours(model, base, lora):
        return mean_margin(lambda x: fq.example_logprobs(model, base, lora, fq.pack([x.input_ids], [x.mask])), pairs)

    def theirs(path, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32", **options)

        def logprob(example):
            ids, mask = torch.tensor(example.input_ids).long(), torch.tensor(example.mask)
            return -model(ids[None], labels=ids.masked_fill(~mask, -100)[None]).loss * mask.sum()

        return mean_margin(logprob, pairs)

    model, base = fq.load("smollm2-135m", device="cpu")
    model, lora = fq.load_adapter(run, model)
    before = ours(model, base, None)
    yield "as trained", ours(model, base, lora) - before
    for name in names:
        options = {"gguf_file": "model.gguf"} if "gguf" in EXPORTS[name] else {}
        yield name, theirs(export(run, name), **options) - before


folder.mkdir(parents=True, exist_ok=True)
tickets = ROOT / "examples" / "tickets.csv"
as_in_the_readme = ["--data.path", tickets, "--data.prompt", "{text}", "--data.completion", "{category}"]
as_in_the_readme += ["--data.eval-fraction", 0.2, "--epochs", 4, "--optim.lr", 1e-3]
run = make(folder / "tickets", "train", *as_in_the_readme, "--out")
questions = [row["text"] for row in read_csv(tickets) + read_csv(tickets.with_name("new_tickets.csv"))]
columns = {"tickets": dict(same_answers(run, "text", questions, ["merged", "f16"]))}

rows = read_csv(banking77)
labels = random.Random(0).sample(sorted({row["category"] for row in rows}), CATEGORIES)
rows = [{"prompt": row["text"], "completion": row["category"]} for row in rows if row["category"] in labels]
random.Random(0).shuffle(rows)
data = write_rows("banking.jsonl", [{"system": "Classify."} | row for row in rows[HELD_OUT:]])
run = make(folder / "banking", "train", "--data.path", data, "--epochs", 2, "--optim.lr", 1e-3, "--out")
questions = [row["prompt"] for row in rows[:HELD_OUT]]
columns["Banking77"] = dict(same_answers(run, "prompt", questions, [*EXPORTS, IN_FLOAT32]))

labels.sort()
wrong = dict(zip(labels, labels[-1:] + labels[:-1], strict=True))
pairs = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": wrong[row["completion"]]}
    for row in rows[HELD_OUT : HELD_OUT + PAIRS]
]
data = write_rows("pairs.jsonl", pairs)
run = make(folder / "dpo", "train", "--data.path", data, "--loss", "dpo", "--out")
columns["DPO's gain"] = {name: f"{gain:.3f}" for name, gain in gains(run, data, ["merged", "f16", "q8_0"])}

names = "as trained", *EXPORTS, IN_FLOAT32
table = {name: {title: column.get(name, "") for title, column in columns.items()} for name in names}
harness.report(table, None)
