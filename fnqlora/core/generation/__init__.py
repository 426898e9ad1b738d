"""Generation. Sequences are decoded together, and one that finishes makes room for one that waits."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.batch import integers
from fnqlora.core.checks import check_images, check_length, check_tokens
from fnqlora.core.generation import running
from fnqlora.core.generation.engines import Batched
from fnqlora.core.generation.limits import SLOTS, Room
from fnqlora.core.generation.rows import Needs
from fnqlora.core.generation.running import Emit, RunningBatch
from fnqlora.core.generation.sampling import Sampling
from fnqlora.core.generation.sequence import Allowed, Ends, Sequence
from fnqlora.errors import UserError
from fnqlora.models.base import Base
from fnqlora.models.model import Model
from fnqlora.models.vision import image


class Request(NamedTuple):
    number: int  # with the key, it decides the draws
    prompt: Any
    max_new_tokens: int
    allowed: Allowed | None = None
    ends: Ends | None = None
    images: tuple[image.Image, ...] = ()


def generate(
    model: Model,
    base: TensorDict | Base,
    lora: TensorDict | None,
    prompts: Iterable[Any],
    *,
    max_new_tokens: int = 128,
    stop: Collection[int] | None = None,
    key: Tensor | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    repetition_penalty: float = 1.0,
    images: Iterable[Any] | None = None,
) -> list[list[int]]:
    """The new tokens for each prompt, a list of token ids, up to and including a token of `stop`.

    `stop` defaults to the end tokens of the model's config and generation config, and of an adapter that was loaded
    into it. Decoding is greedy, or samples if a `key` is passed. `repetition_penalty` is transformers', and acts on
    both. A prompt's samples depend on the key and its index, not on the other prompts. Any number of prompts runs in
    bounded memory. With a sharded base every rank must make the call.

    `images` has, for each prompt, what a dataset's `images(item)` gives.
    """
    sampling = Sampling(key, repetition_penalty, temperature, top_k, top_p)
    if not max_new_tokens > 0:
        raise UserError(f"max_new_tokens is {max_new_tokens}. Pass 1 or more.")
    prompts = list(prompts)
    shown = [()] * len(prompts) if images is None else [tuple(each) for each in images]
    if len(shown) != len(prompts):
        raise UserError(f"There are {len(shown)} lists of images for {len(prompts)} prompts. Pass one each.")
    checked = [_checked(model, i, *each) for i, each in enumerate(zip(prompts, shown, strict=True))]  # before any work
    if not checked:
        raise UserError("There are no prompts. Pass at least one sequence of token ids.")
    requests = (Request(i, prompt, max_new_tokens, images=shown[i]) for i, prompt in enumerate(checked))
    replies = complete(model, base, lora, requests, sampling, stop)
    return [replies[i] for i in range(len(checked))]


def complete(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, requests: Iterable[Request],
    sampling: Sampling, stop: Collection[int] | None, advance: Callable[[], None] = lambda: None,
    reserve: Room | None = None,
) -> dict[int, list[int]]:  # fmt: skip
    """What `decode` ends with, by each request's number."""
    replies = {}

    def keep(index: int, tokens: list[int], finished: bool) -> None:
        if finished:
            replies[index] = tokens
            advance()

    decode(model, base, lora, requests, sampling, stop, keep, reserve)
    return replies


def decode(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, requests: Iterable[Request],
    sampling: Sampling, stop: Collection[int] | None, emit: Emit, reserve: Room | None = None,
) -> None:  # fmt: skip
    """Requests are read as there is room for them.

    `emit` is called for each new token, and must not use the model. `reserve` is as for `running.run`.
    """
    coming = (
        Sequence(number, _checked(model, number, prompt, images), count, sampling, allowed, ends, images=images)
        for number, prompt, count, allowed, ends, images in requests
    )

    def until_all_are_done(batch: RunningBatch) -> None:
        while True:
            for sequence in itertools.islice(coming, max(0, SLOTS - len(batch.waiting))):
                batch.add(sequence)
            if not batch.advance(emit):
                return

    running.run(model, base, lora, stop, until_all_are_done, reserve)


def path(model: Model, base: TensorDict | Base, lora: TensorDict | None) -> str:
    """How the model's steps run, found by generating a few tokens."""

    def describe(batch: RunningBatch) -> str:
        batch.add(Sequence(0, np.array([1, 2, 3]), 3))
        batch.finish()
        if not isinstance(batch.engine, Batched):
            return "not recorded: it needs transformers' own cache"
        if obstacle := batch.engine.recordings.obstacle:
            return f"not recorded: {obstacle}"
        calls = batch.engine.recordings.made[1, Needs.of([])].calls
        return f"replayed in {'one call' if calls == 1 else f'{calls} calls'}"

    return running.run(model, base, lora, [], describe)


def _checked(model: Model, index: int, prompt: Any, images: tuple[image.Image, ...]) -> np.ndarray:
    tokens = integers(prompt, f"prompts[{index}]")
    check_tokens(model, torch.from_numpy(tokens))
    check_images(model, torch.from_numpy(tokens), bool(image.places(tokens, images, f"prompts[{index}]")))
    check_length(model, len(tokens), "Shorten the prompt.")
    return tokens
