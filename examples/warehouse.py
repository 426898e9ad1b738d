"""A task that needs a tool, for examples/warehouse.yaml. Run this file to write its rows:

python examples/warehouse.py bins
"""

import json
import random
import sys
from pathlib import Path

# Rewards teach only what the model sometimes does, and one worked example makes so small a model sometimes call.
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"bin": 512}}}
SHOWN = [
    {"role": "user", "content": "How many parts are in bin 512?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "stock", "content": "37"},
    {"role": "assistant", "content": "There are 37."},
]
QUESTIONS = ["How many parts are in bin {}?", "What is the stock of bin {}?", "Count bin {} for me."]


def stock(bin: int) -> int:
    """Count the parts in a bin.

    Args:
        bin: Its number.
    """
    return random.Random(bin).randint(10, 99)


def row(number, shown):
    question = {"role": "user", "content": QUESTIONS[number % 3].format(number)}
    return {"prompt": [*shown, question], "answer": stock(number)}


def main(folder):
    """Half of the training rows have the worked example. No held-out row has, and their bins are new."""
    folder.mkdir()
    train = [row(number, SHOWN if number % 2 else []) for number in range(100, 500)]
    test = [row(number, []) for number in range(600, 616)]
    for name, rows in {"train.jsonl": train, "test.jsonl": test}.items():
        (folder / name).write_text("".join(json.dumps(each) + "\n" for each in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
