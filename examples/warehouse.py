"""A task that needs a tool, for examples/warehouse.yaml. Run this file to write its rows:

python examples/warehouse.py > bins.jsonl
"""

import json
import random

# Rewards teach only what the model sometimes does, and this makes so small a model sometimes call.
SYSTEM = """Example:
user: How many parts are in bin 512?
assistant: <tool_call>{"name": "stock", "arguments": {"bin": 512}}</tool_call>
tool: 37
assistant: There are 37."""
QUESTIONS = ["How many parts are in bin {}?", "What is the stock of bin {}?", "Count bin {} for me."]


def stock(bin: int) -> int:
    """Count the parts in a bin.

    Args:
        bin: Its number.
    """
    return random.Random(bin).randint(10, 99)


def steps_taken(completions, **kwargs):
    """Easier to earn than the right number: a call, then one that works, then an answer in words."""

    def score(turns):
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        worked = any(map(str.isdigit, results))
        return (bool(results) + worked + (worked and turns[-1]["content"].endswith("."))) / 3

    return list(map(score, completions))


def row(number):
    return {"system": SYSTEM, "prompt": QUESTIONS[number % 3].format(number), "answer": stock(number)}


if __name__ == "__main__":
    for number in range(100, 500):
        print(json.dumps(row(number)))
