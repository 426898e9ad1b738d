"""Floating-point products by `c/layers.h`, which decodes a weight as it multiplies and adds the low-rank term."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops.cpu import library, weights
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.formats import Frozen, Weights
from fnqlora.ops.portable.matmul import LowRank

MOST_EXPERTS = 1024  # whose descriptions the kernel has room for


def forward(
    built: Library, x: Tensor, stacked: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor
) -> None:
    (tokens, columns), bs = x.shape, [b if b is None else b.contiguous() for b in bs]
    apart, stride, _ = (0, 0, 0) if u is None else u.stride()
    layers = weights.describe(stacked, columns, None, bs)
    built.launch("project", tokens, x.contiguous(), layers, u, apart, stride, out, out.stride(0))


def backward(built: Library, grad: Tensor, stacked: Weights, out: Tensor, accumulate: bool, low_rank: LowRank) -> None:
    du, a = (low_rank[0].contiguous(), low_rank[1].contiguous()) if low_rank else (None, None)
    (tokens, width), layers = grad.shape, weights.describe(stacked, out.shape[1], a, [None] * len(stacked))
    built.launch("project_backward", tokens, grad.contiguous(), width, layers, du, out, accumulate)


def thin(built: Library, a: Tensor, b: Tensor) -> Tensor:
    b, (rows, depth), width = b if 1 in b.stride() else b.contiguous(), a.shape, b.shape[1]
    out = a.new_empty(rows, width)
    built.launch("thin", rows, depth, width, a, *a.stride(), b, *b.stride(), out)
    return out


def lora_backward(
    built: Library, grad: Tensor, starts: Sequence[int], u: Tensor, bs: Sequence[Tensor], du: Tensor
) -> list[Tensor]:
    bs, fields = [b.contiguous() for b in bs], list[Any]()
    dbs = [*map(torch.empty_like, bs)]
    for start, b, db in zip(starts, bs, dbs, strict=True):
        fields += start, b.shape[0], b, db
    layers = library.structure(fields)
    built.launch("lora_backward", *u.shape, grad.contiguous(), grad.shape[1], layers, u, du, *u.stride()[:2])
    return dbs


def grouped(
    built: Library, x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    out: Tensor,
) -> None:  # fmt: skip
    fields = _experts(lora_input, a, b, bounds, stack, x.shape[1], out.shape[1])
    built.launch("experts", library.structure(fields), x, out)


def grouped_backward(
    built: Library, grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
    stack: Frozen, dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    fields = _experts(lora_input, a, b, bounds, stack, dx.shape[1], grad.shape[1])
    du = torch.empty_like(fields[-1])
    built.launch("experts_backward", library.structure(fields), grad, du, dx, d_dropped, da.zero_(), db.zero_())


def _experts(
    lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen, columns: int, width: int
) -> list[Any]:
    """The fields of the kernel's structure. The last is the room for `u`."""
    rank, adapter = 0 if a is None else a.shape[1], [x if x is None else x.contiguous() for x in (a, b)]
    sizes, u = (len(bounds) - 1, columns, width, rank), lora_input.new_empty(len(lora_input), rank)
    return [*weights.fields(stack), *sizes, bounds.int().contiguous(), *adapter, lora_input, u]
