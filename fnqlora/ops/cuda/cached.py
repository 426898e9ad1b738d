"""Attention of one query for each sequence, over its cells of the cache."""

import torch
from torch import Tensor

from fnqlora.ops.cuda import gpu
from fnqlora.ops.packing import Pages

_PARTS, _LEAST = 16, 128  # the most parts of a context, and the keys that a part has a multiple of
_KERNEL = "cached-attention"


def attention(
    q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int, softcap: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (sequences, heads, dim), out, window = q.shape, q.new_empty(q.shape), window or 2**30
    mixed, totals = (q.new_empty(sequences, heads, _PARTS, size, dtype=torch.float32) for size in (dim, 1))
    constants = dim, (width := gpu.next_power_of_two(dim)), _PARTS, _LEAST

    sizes = q.stride(0), pages.table.stride(0), heads, keys.shape[1]
    args = (
        q,
        keys,
        values,
        *pages[:3],
        mixed,
        totals,
        *sizes,
        scale,
        window,
        softcap,
        *constants,
        min(128, 8192 // width),
    )
    gpu.launch(_KERNEL, "cached.attend", (sequences, heads, _PARTS), *args, num_warps=4, num_stages=3)
    parts = mixed, totals, pages.lengths, out if sinks is None else sinks, out, heads, window, sinks is not None
    gpu.launch(_KERNEL, "cached.merge", (sequences, heads), *parts, *constants)
    return out
