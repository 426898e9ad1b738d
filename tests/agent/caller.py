"""A tiny random model that calls tools, as some of its likeliest tokens are whole calls."""

import json

import safetensors.torch
import torch

import fnqlora as fq
from fnqlora.data.template import BUILT_IN
from tests import families

TOOLS = '''
import asyncio, random, time

def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: The other.
    """
    time.sleep(random.SystemRandom().choice([0, 0, 0.05]))
    return a + b

async def double(a: int) -> int:
    """Double.

    Args:
        a: It.
    """
    await asyncio.sleep(0)
    return 2 * a

def secret():
    raise SystemExit("It was not named.")

def varied(completion_ids, **kwargs):
    return list(map(sum, completion_ids))

def heard(completions, **kwargs):
    return [sum(turn["content"] in ("3", "7") for turn in turns if turn["role"] == "tool") for turns in completions]
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


GOOD = call("add", a=1, b=2), call("add", a=3, b=4), call("double", a=5)
BAD = call("secret"), "<tool_call>{add}</tool_call>"


def save(folder, calls=GOOD, family="llama2"):
    tokenizer = fq.testing.tiny_tokenizer()
    tokenizer.add_tokens(list(calls))
    tokenizer.chat_template = BUILT_IN["plain"].read_text()
    families.save(family, folder, vocab_size=len(tokenizer), tie_word_embeddings=False, max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    embedding, head = (next(x for name, x in weights.items() if part in name) for part in ("embed_tokens", "lm_head"))
    embedding[:, 0] = 50  # which makes the first feature a constant, and the head's first column a bias
    bias = torch.full([len(tokenizer)], -10.0)
    bias[tokenizer.convert_tokens_to_ids([*calls, "7", "x"])] = 0
    bias[tokenizer.eos_token_id] = 1.3
    head[:, 0] = bias / head.shape[1] ** 0.5
    head[:, 1:] *= 4
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
