"""Labelling with --choices beside free generation, and the server with eight clients beside one.

python benchmarks/using.py labels RUN BANKING77_TEST.csv
python benchmarks/using.py server RUN_OR_MODEL GSM8K_TEST.jsonl
"""

import csv
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal
from unittest import mock

import harness
import tyro

ROWS, EXACT_ROWS, CLIENTS, NEW = 256, 32, 8, 128


def main(what: Literal["labels", "server"], run: Path, data: Path, /, rounds: int = 5):
    harness.report({"labels": labels, "server": server}[what](run, data, rounds), None)


def labels(run, data, rounds):
    """In one process, so that the time to start and to load is on neither side."""
    import torch

    from fnqlora.core import generation
    from fnqlora.data.messages import Chat, turn
    from fnqlora.evaluate.answers import ReplyFormat
    from fnqlora.evaluate.labels import Labels
    from fnqlora.evaluate.policy import Policy
    from fnqlora.runs.run import Run
    from fnqlora.runs.trained import open_run
    from fnqlora.train import process

    process.keep_freed_memory()
    trained = open_run(Run(run), None, torch.device("cpu"), "auto", base_name=None, revision=None)
    model, base = trained.open_base()
    policy, replies = Policy(model, base.read(), trained.lora), ReplyFormat.of(model, trained.tokenizer, True)
    with data.open(newline="") as file:
        texts, prompter = [row["text"] for row in csv.DictReader(file)], trained.prompter()
    prompts = [prompter.input_of(trained.filled(Chat([turn("user", x)]))) for x in texts[:: len(texts) // ROWS][:ROWS]]
    requests = [generation.Request(i, prompt.tokens, 256) for i, prompt in enumerate(prompts)]
    choices = Labels(trained.notes["labels"], replies)
    sides = {
        "free": lambda: generation.complete(*policy[:3], requests, generation.Sampling(), replies.stop),
        "choices": lambda: choices.choose(policy, prompts, lambda label: None),
    }
    times = [{name: timed(side)[0] for name, side in sides.items()} for _ in range(1 + rounds)][1:]
    each = {f"{name}, ms a row": 1000 * statistics.median(x[name] for x in times) / ROWS for name in sides}
    ratio = statistics.median(x["choices"] / x["free"] for x in times)

    def confidences():
        found = []
        choices.choose(policy, prompts[:: ROWS // EXACT_ROWS], lambda label: found.append(label.confidence))
        return found

    estimated = confidences()
    with mock.patch("fnqlora.core.choosing.search._FEW", len(choices.texts)):  # so that every label is computed
        errors = [abs(a - b) for a, b in zip(estimated, confidences(), strict=True)]
    each |= {"ratio": ratio, "error, in hundredths": 100 * statistics.fmean(errors), "largest": 100 * max(errors)}
    return {f"{len(choices.texts)} labels": each}


def server(run, data, rounds):
    """The clients call through the openai package, on the same cores as the server."""
    import openai

    with data.open() as rows:
        questions = [json.loads(row)["question"] for row in itertools.islice(rows, CLIENTS)]
    command = [sys.executable, "-m", "fnqlora", "serve", str(run), "--port", "0", "--quantize", "nf4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        client = openai.OpenAI(base_url=re.search(r"http://\S+", process.stdout.readline())[0], api_key="none")
        options = {"model": client.models.list().data[0].id, "max_tokens": NEW}

        def ask(question, stream):
            request = options | {"messages": [{"role": "user", "content": question}]}
            if not stream:
                reply = client.chat.completions.create(**request)
                return reply.choices[0].message.content, reply.usage.completion_tokens
            *chunks, last = client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens

        def all_by(clients, stream):
            with ThreadPoolExecutor(clients) as pool:
                return timed(lambda: list(pool.map(ask, questions, itertools.repeat(stream))))

        try:
            results = {}
            for name, stream in ("whole", False), ("streamed", True):
                pairs = [(all_by(1, stream), all_by(CLIENTS, stream)) for _ in range(1 + rounds)][1:]
                tokens = sum(count for _, count in pairs[0][0][1])
                results[name] = {
                    "one client, tokens/s": tokens / statistics.median(one[0] for one, _ in pairs),
                    "eight": tokens / statistics.median(many[0] for _, many in pairs),
                    "ratio": statistics.median(one[0] / many[0] for one, many in pairs),
                    "same answers": str(all(one[1] == many[1] for one, many in pairs)),
                }
            return results
        finally:
            process.terminate()


def timed(f):
    began = time.perf_counter()
    result = f()
    return time.perf_counter() - began, result


if __name__ == "__main__":
    tyro.cli(main)
