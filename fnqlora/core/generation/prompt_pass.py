"""A pass over many tokens of each of some sequences, whose keys and values go into the cache."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora.core.generation.limits import PROMPT_TOKENS
from fnqlora.core.generation.sequence import Sequence
from fnqlora.models.bound import Bound
from fnqlora.models.cache import Cache
from fnqlora.models.vision import sight
from fnqlora.ops.packing import Layout


def prompt_pass(bound: Bound, cache: Cache, sequences: list[Sequence]) -> Tensor:
    """The final hidden states of the tokens that they have not borrowed, end to end."""
    device = bound.model.device
    fresh = [cell for s in sequences for cell in s.cells[s.borrowed : s.length]]
    every = [cell for s in sequences for cell in s.cells[: s.length]]
    row_of = {cell: row for row, cell in enumerate(fresh)}
    borrows = not row_of.keys() >= set(every)
    sizes = [[s.length - s.borrowed for s in sequences], [s.length for s in sequences]]
    bounds = torch.tensor([[0, *itertools.accumulate(each)] for each in sizes], dtype=torch.int32)
    rows = upload(every if borrows else [row_of[cell] for cell in every], device)
    tokens = upload(np.concatenate([s.tokens[s.borrowed :] for s in sequences]), device)
    positions = upload(np.concatenate([np.arange(s.borrowed, s.length) for s in sequences]), device)

    cache.cells, cache.slots = upload(fresh, device), upload([s.slot for s in sequences], device)
    cache.pages, cache.borrows = None, borrows
    images = sight.place([s.prompt for s in sequences], [s.images for s in sequences], [s.borrowed for s in sequences])
    return bound.packed(tokens, positions, Layout(bounds, bounds.to(device, non_blocking=True), rows), cache, images)


def is_too_much(computed: int, in_full: int) -> bool:
    """For one pass: so many tokens to compute, and so many with the borrowed ones."""
    return max(computed, in_full // 8) > PROMPT_TOKENS


def in_passes(sequences: Iterable[Sequence]) -> Iterator[list[Sequence]]:
    group: list[Sequence] = []
    computed = in_full = 0
    for sequence in sequences:
        if group and is_too_much(computed + sequence.length - sequence.borrowed, in_full + sequence.length):
            yield group
            group, computed, in_full = [], 0, 0
        group.append(sequence)
        computed, in_full = computed + sequence.length - sequence.borrowed, in_full + sequence.length
    yield from [group] if group else ()


def upload(integers: Any, device: torch.device) -> Tensor:
    return torch.tensor(integers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
