"""Attention in one call of `c/attention.h` or `c/cached.h`, or by torch's fused kernel a tile at a time."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import buffers
from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.packing import Pages, Problem
from fnqlora.ops.portable.attention import Gradients, by_tiles, by_tiles_backward

_KEYS = 64  # in one of the kernel's tiles
_SPARE_KEYS = 16  # after each example's, which the matrix units may add zeros to


def supports(q: Tensor, v: Tensor, problem: Problem) -> bool:
    dim = q.shape[2]
    return not problem.softcap and dim % 16 == 0 and dim == v.shape[2] <= 256


def forward(built: Library, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = buffers.empty(q, *q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    _launch(built, "attend", q, k, v, problem, out, lse)
    return out, lse


def backward(
    built: Library, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> Gradients:
    dq, dk, dv = q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)
    sums = buffers.empty(lse, 2, q.shape[1], problem.keys[-1] + _SPARE_KEYS * len(problem.keys), q.shape[2])
    _launch(built, "attend_backward", q, k, v, problem, out, lse, grad, dq, dk, dv, sums)
    return dq, dk, dv


def _launch(
    built: Library, name: str, q: Tensor, k: Tensor, v: Tensor, problem: Problem, out: Tensor, lse: Tensor,
    *others: Tensor,
) -> None:  # fmt: skip
    k, v = (k, v) if k.stride(0) == v.stride(0) else (k.contiguous(), v.contiguous())
    bounds, examples, (_, key_heads, dim) = problem.bounds.contiguous(), len(problem.queries) - 1, k.shape
    tiles = problem.keys[-1] // _KEYS + examples
    flipped = k.new_empty(key_heads, tiles, dim, _KEYS)
    sizes = examples, q.shape[1], key_heads, dim, problem.window or 2**30
    fields = bounds, *sizes, q, k, v, q.stride(0), k.stride(0), out, lse, flipped, tiles
    built.launch(name, library.structure(fields), float(problem.scale), *others)


def cached(
    q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int, softcap: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (sequences, heads, dim), out = q.shape, q.new_empty(q.shape)
    tensors = q, keys, values, *pages[:3], sinks, out
    sizes = q.stride(0), pages.table.stride(0), heads, keys.shape[1]
    settings = scale, window or 2**30, softcap, sinks is not None, dim
    Library("kernels", q.dtype).launch("cached_attention", *tensors, *sizes, *settings, sequences)
    return out


def torch_supports(q: Tensor, v: Tensor, problem: Problem) -> bool:
    return not problem.softcap and q.shape[2] == v.shape[2]


def _tile(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, problem: Problem) -> Sequence[Tensor]:
    return compat.cpu_attention(q, k, v, attn_mask=mask, scale=problem.scale)


def _tile_backward(tile: Sequence[Tensor], mask: Tensor, problem: Problem) -> Sequence[Tensor]:
    return compat.cpu_attention_backward(*tile, 0.0, False, attn_mask=mask, scale=problem.scale)


by_torch = functools.partial(by_tiles, _tile)
by_torch_backward = functools.partial(by_tiles_backward, _tile_backward)
