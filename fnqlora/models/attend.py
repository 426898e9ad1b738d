"""The attention function that the skeleton is registered with."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from fnqlora.ops.attention import Layout, attention

NAME = "fnqlora"
KVCache = dict[nn.Module, tuple[Tensor, Tensor]]  # every row computed so far, by attention module


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: Layout,
    packed_cache: KVCache | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, rows, dim) to (1, rows, heads, dim). The seam adds the `packed_` arguments."""
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    k, v = with_cached(module, k, v, packed_cache)
    scale = q.shape[2] ** -0.5 if scaling is None else float(scaling)
    return attention(q, k, v, packed_layout, scale, sliding_window or 0, float(softcap or 0))[None], None


def with_cached(module: nn.Module, k: Tensor, v: Tensor, cache: KVCache | None) -> tuple[Tensor, Tensor]:
    """The cached keys and values followed by the new ones, which join the cache."""
    if cache is None:
        return k, v
    if module in cache:
        k, v = (torch.cat(pair) for pair in zip(cache[module], (k, v), strict=True))
    cache[module] = k, v
    return k, v


AttentionInterface.register(NAME, attend)
