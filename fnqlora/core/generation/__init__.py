"""Generation. Sequences are decoded together, and one that finishes makes room for one that waits."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import keys, operands
from fnqlora.core.batch import integers
from fnqlora.core.checks import check_length, check_tokens, checked_base
from fnqlora.core.generation.engines import Batched, Sequence, Single, Waiting
from fnqlora.core.generation.limits import SLOTS
from fnqlora.core.generation.sampling import Sampling
from fnqlora.errors import UserError, warn
from fnqlora.models import bound, seam
from fnqlora.models.base import Base
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Skeleton, build

Emit = Callable[
    [int, list[int], bool], None
]  # takes a prompt's index, its new tokens so far, and whether those are all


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
) -> list[list[int]]:
    """The new tokens for each prompt, a list of token ids, up to and including a token of `stop`.

    `stop` defaults to the end tokens of the model's config and generation config, and of an adapter that was loaded
    into it. Decoding is greedy, or samples if a `key` is passed. `repetition_penalty` is transformers', and acts on
    both. A prompt's samples depend on the key and its index, not on the other prompts. Any number of prompts runs in
    bounded memory. With a sharded base every rank must make the call.
    """
    sampling = Sampling(key, repetition_penalty, temperature, top_k, top_p)
    if not max_new_tokens > 0:
        raise UserError(f"max_new_tokens is {max_new_tokens}. Pass 1 or more.")
    checked = [_checked(model, i, prompt) for i, prompt in enumerate(prompts)]  # before any work is done
    if not checked:
        raise UserError("There are no prompts. Pass at least one sequence of token ids.")
    replies = complete(model, base, lora, ((i, x, max_new_tokens) for i, x in enumerate(checked)), sampling, stop)
    return [replies[i] for i in range(len(checked))]


def complete(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, requests: Iterable[tuple[int, Any, int]],
    sampling: Sampling, stop: Collection[int] | None, advance: Callable[[], None] = lambda: None,
) -> dict[int, list[int]]:  # fmt: skip
    """What `decode` ends with, by index."""
    replies = {}

    def keep(index: int, tokens: list[int], finished: bool) -> None:
        if finished:
            replies[index] = tokens
            advance()

    decode(model, base, lora, requests, sampling, stop, keep)
    return replies


@torch.no_grad()
def decode(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, requests: Iterable[tuple[int, Any, int]],
    sampling: Sampling, stop: Collection[int] | None, emit: Emit,
) -> None:  # fmt: skip
    """A request is an index, a prompt and the most new tokens. They are read as there is room for them.

    `emit` is called for each new token, and must not use the model.
    """
    stops = {int(token) for token in (model.stop_tokens if stop is None else stop)}
    if model.skeleton.selects_keys:
        model = dataclasses.replace(model, skeleton=_unpacked(model.skeleton, model.dtype, model.device))
    base, limit = checked_base(model, base), model.skeleton.position_limit or math.inf
    values = seam.Values(model, base, operands.prepare(model, lora).operands, {})
    coming = (Sequence(index, _checked(model, index, prompt), count) for index, prompt, count in requests)

    def run(bound: bound.Bound) -> None:
        engine = Batched(bound) if model.skeleton.packed else Single(bound)
        waiting, sampler = Waiting(), _Sampler(model, sampling)
        while True:
            waiting.extend(itertools.islice(coming, max(0, SLOTS - len(waiting))))
            busy = bool(waiting or engine.live)
            if not (base.ranks.all_reduce_max(busy) if base.sharded else busy):
                return
            if not busy:  # Another rank is, and needs this one's shards.
                waiting.append(Sequence(-1, np.zeros(1, np.int64), 1))
            admitted = engine.admit(waiting)
            sampler.admit(admitted)
            hidden = engine.start(admitted) if admitted else engine.step()
            sequences = admitted or list(engine.live)
            for sequence, token in zip(sequences, sampler.choose(bound.logits(hidden), sequences), strict=True):
                sequence.new.append(token)
                finished = token in stops or len(sequence.new) >= sequence.max_new_tokens
                if not finished and sequence.length > limit:
                    warn(f"A text was cut short, as {model.name} has only {limit:,} positions.")
                    finished = True
                if finished:
                    engine.release(sequence)
                if busy:
                    emit(sequence.index, sequence.new, finished)

    bound.run(values, run)


class _Sampler:
    """What sampling has to know of each slot's sequence."""

    def __init__(self, model: Model, sampling: Sampling) -> None:
        self._sampling, self._device = sampling, model.device
        self._words: dict[int, list[int]] = {}
        penalises = sampling.repetition_penalty != 1
        self._seen = torch.zeros(SLOTS, model.vocab_size, dtype=torch.bool, device=model.device) if penalises else None

    def admit(self, sequences: list[Sequence]) -> None:
        if sequences and self._sampling.key is not None:
            words = keys.fold_in(self._sampling.key, torch.tensor([s.index for s in sequences]))
            self._words |= zip((s.slot for s in sequences), words.tolist(), strict=True)
        if self._seen is not None:
            for sequence in sequences:
                self._seen[sequence.slot].zero_()[torch.tensor(sequence.tokens, device=self._device)] = True

    def choose(self, logits: Tensor, sequences: list[Sequence]) -> list[int]:
        """A pass's one wait for the device."""
        logits = logits.float()
        if self._seen is not None:
            slots = torch.tensor([s.slot for s in sequences]).to(self._device, non_blocking=True)
            logits = self._sampling.penalised(logits, self._seen[slots])
        if self._sampling.key is None:
            tokens = logits.argmax(1)
        else:
            counters = torch.tensor([[*self._words[s.slot], len(s.new)] for s in sequences])
            tokens = self._sampling.draw(logits, counters.to(self._device, non_blocking=True))
        if self._seen is not None:
            self._seen[slots, tokens] = True
        return tokens.tolist()


def _checked(model: Model, index: int, prompt: Any) -> np.ndarray:
    tokens = integers(prompt, f"prompts[{index}]")
    check_tokens(model, torch.from_numpy(tokens))
    check_length(model, len(tokens), "Shorten the prompt.")
    return tokens


@functools.lru_cache(maxsize=1)
def _unpacked(skeleton: Skeleton, dtype: torch.dtype, device: torch.device) -> Skeleton:
    return build(skeleton.config, "sdpa", dtype, device)
