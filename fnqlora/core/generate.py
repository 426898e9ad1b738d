"""Generation with a cache of keys and values."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import forward, keys, operands
from fnqlora.core.batch import pack
from fnqlora.core.checks import check_length, check_tokens, checked_base, checked_lora
from fnqlora.errors import UserError, warn
from fnqlora.models import attend, backbone, families, seam
from fnqlora.models.base import Base
from fnqlora.models.model import Model
from fnqlora.models.skeleton import build
from fnqlora.ops.attention import Layout

Growing = dict[int, list[int]]  # the unfinished sequences, by the index of their prompt


@torch.no_grad()
def generate(
    model: Model,
    base: TensorDict | Base,
    lora: TensorDict | None,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 128,
    stop: Collection[int] | None = None,
    key: Tensor | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> list[list[int]]:
    """The new tokens for each prompt, a list of token ids, up to and including a token of `stop`.

    `stop` defaults to the end tokens of the model's config and generation config, and of an adapter that was loaded
    into it. Decoding is greedy, or samples if a `key` is passed.
    A prompt's samples depend on the key and its index, not on the other prompts. With a sharded
    base every rank must pass the same arguments.
    """
    if key is None and (temperature, top_p) != (1, 1):
        raise UserError("temperature and top_p apply to sampling. Pass key=fq.key(seed) as well.")
    if not (temperature > 0 and 0 < top_p <= 1 and max_new_tokens > 0):
        raise UserError("temperature and max_new_tokens must be positive, and top_p above 0 and at most 1.")
    stop, limit = model.stop_tokens if stop is None else stop, model.skeleton.position_limit or math.inf
    check_tokens(model, pack(prompts).tokens)
    check_length(model, max(map(len, prompts)), "Shorten the prompt.")
    if model.skeleton.selects_keys:
        model = dataclasses.replace(model, skeleton=build(model.skeleton.config, "sdpa", model.dtype, model.device))
    values = seam.Values(
        model, checked_base(model, base), operands.prepare(model, checked_lora(model, lora)).operands, {}
    )
    sequences = {i: [int(token) for token in prompt] for i, prompt in enumerate(prompts)}
    together = [dict(sequences)] if model.can_share_prefixes else [{i: s} for i, s in sequences.items()]

    with values.base.keep_gathered():
        for growing in together:
            states = (_packed if model.skeleton.packed else _stock)(values, growing)
            for step in range(max_new_tokens):
                rows = backbone.logits(values, next(states)).float().cpu()
                for i, row in zip(list(growing), rows, strict=True):
                    own = None if key is None else keys.fold_in(keys.fold_in(key, i), step)
                    growing[i].append(int(row.argmax()) if own is None else _sample(own, row / temperature, top_p))
                    if growing[i][-1] in stop:
                        del growing[i]
                    elif len(growing[i]) > limit and step + 1 < max_new_tokens:
                        warn(f"A text was cut short, as {model.name} has only {limit:,} positions.")
                        del growing[i]
                if not growing:
                    break
    return [sequences[i][len(prompt) :] for i, prompt in enumerate(prompts)]


def _sample(key: Tensor, logits: Tensor, top_p: float) -> int:
    probabilities, tokens = logits.softmax(0).sort(descending=True, stable=True)
    probabilities[probabilities.cumsum(0) - probabilities > top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=keys.generator(key))])


def _packed(values: seam.Values, growing: Growing) -> Iterator[Tensor]:
    """The last hidden state of each unfinished sequence, again after each new token.

    The cache keeps rows in the order computed, and `paths` lists each sequence's rows in it.
    """
    model, cache = values.model, attend.KVCache()

    def run(tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        inputs = {"input_ids": tokens[None].to(model.device), "position_ids": positions[None].to(model.device)}
        to_blocks = {"packed_layout": layout, "packed_cache": cache}
        return backbone.run(values, to_blocks, use_cache=False, **inputs)[0][0]

    switch = families.rope_switch(model.config)
    while True:
        cache.clear()
        batch = pack(list(growing.values()), share_prefixes=model.can_share_prefixes)
        size, layout = len(batch.tokens), forward.layout_of(model, batch)
        paths = dict(zip(growing, layout.rows.cpu().split(batch.bounds[1].diff().tolist()), strict=True))
        yield run(batch.tokens, batch.positions, layout)[batch.bounds[0, 1:].long() - 1]

        # Long RoPE changes its frequencies at one length, where the cache has to be built again.
        while all(len(sequence) != switch for sequence in growing.values()):
            paths = {i: torch.cat([paths[i], torch.tensor([size + n])]) for n, i in enumerate(growing)}
            size += len(paths)
            lengths = torch.tensor([0, *map(len, paths.values())])
            bounds = torch.stack([torch.arange(len(lengths)), lengths.cumsum(0)]).int()
            layout = Layout(bounds, bounds.to(model.device), torch.cat(list(paths.values())).to(model.device))
            yield run(torch.tensor([sequence[-1] for sequence in growing.values()]), lengths[1:] - 1, layout)


def _stock(values: seam.Values, growing: Growing) -> Iterator[Tensor]:
    """The same for one sequence of a model that cannot be packed, with transformers' own cache."""
    (sequence,) = growing.values()
    state: dict[str, Any] = {}
    while True:
        tokens = torch.tensor([sequence[-1:] if state else sequence], device=values.model.device)
        output = backbone.run(values, {}, input_ids=tokens, use_cache=True, **state)
        state = {k: v for k, v in output.items() if k in ("cache", "past_key_values", "cache_params")}
        yield output[0][:, -1]
