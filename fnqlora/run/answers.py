"""Generated answers as text: for prompts, and for the last reply of held-out examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from fnqlora import data
from fnqlora.core.generate import generate
from fnqlora.models.model import Model


class Question(NamedTuple):
    prompt: list[int]
    reply: list[int]  # with the token that ends it


def question(example: data.Example) -> Question:
    """An example's last run of targets, and all that comes before it."""
    edges = np.flatnonzero(np.diff(example.mask, append=False)) + 1
    start, stop = edges[-2:]
    return Question(example.input_ids[:start].tolist(), example.input_ids[start:stop].tolist())


def stop_tokens(model: Model, tokenizer: Any, chat: bool) -> list[int]:
    """The token that the template ends a reply with, and the model's end-of-sequence tokens."""
    ends = getattr(model.config, "eos_token_id", None)
    tokens = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    if chat:
        (example,) = data.load([{"prompt": "Hello", "completion": "Hello"}], tokenizer)[0]
        tokens.insert(0, question(example).reply[-1])
    return list(dict.fromkeys(token for token in tokens if token is not None))


def answers(
    model: Model, base: Any, lora: TensorDict | None, tokenizer: Any, prompts: Sequence[list[int]], **options: Any
) -> list[str]:
    return [text(tokenizer, tokens, options["stop"]) for tokens in generate(model, base, lora, prompts, **options)]


def text(tokenizer: Any, tokens: list[int], stop: list[int]) -> str:
    return tokenizer.decode(tokens[:-1] if tokens[-1] in stop else tokens).strip()
