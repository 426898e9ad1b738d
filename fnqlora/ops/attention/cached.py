"""Attention of one new token for each sequence, which reads the keys and values where they lie in a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import custom, fast, native

NAME = "cached attention"


class Pages(NamedTuple):
    """Sequence `i` has the slots `table[seats[i], :lengths[i]]`, of which the last is its new token's."""

    table: Tensor  # int32
    seats: Tensor
    lengths: Tensor
    longest: int


def supports(q: Tensor) -> bool:
    fits = q.shape[2] % 16 == 0 and native.has_vectors() if q.is_cpu else q.shape[2] <= 512
    return fits and fast.usable(NAME, q.device, q.dtype)


def attention(
    q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int = 0, softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`q` is (sequences, heads, dim), and the cache is (slots, key heads, dim). The settings are those of training."""
    if custom.traced(q) or not (q.dtype == keys.dtype == values.dtype and supports(q)):
        return _formula(q, keys, values, pages, scale, window or pages.longest, softcap, sinks)
    sequences, heads, dim = q.shape
    q, out = q if q.stride()[1:] == (dim, 1) else q.contiguous(), q.new_empty(q.shape)
    tensors = q, keys, values, *pages[:3], out if sinks is None else sinks.float(), out
    sizes = q.stride(0), pages.table.stride(0), heads, keys.shape[1]
    settings = float(scale), window or 2**30, float(softcap), sinks is not None, dim
    if q.is_cpu:
        native.launch("cached_attention", *tensors, *sizes, *settings, sequences)
    else:
        width = 1 << (dim - 1).bit_length()
        fast.launch("cached_attention", (sequences, heads), *tensors, *sizes, *settings, width, min(128, 8192 // width))
    return out


def _formula(
    q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int, softcap: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    places = pages.lengths[:, None] - 1 - torch.arange(min(window, pages.longest), device=q.device)  # the newest first
    slots = pages.table[pages.seats[:, None], places.clamp(min=0)]
    grouped = q.float().unflatten(1, (keys.shape[1], -1))
    scores = scale * torch.einsum("skgd,slkd->skgl", grouped, keys[slots].float()).float()
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill(places[:, None, None] < 0, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    total = total if sinks is None else torch.logaddexp(total, sinks.float().view(*grouped.shape[1:3], 1))
    return torch.einsum("skgl,slkd->skgd", (scores - total).exp(), values[slots].float()).flatten(1, 2).to(q.dtype)
