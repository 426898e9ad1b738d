"""Products with frozen weights of any format, as if they were stacked. No quantised weight is kept dense."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fnqlora.ops import few_rows, integer, matmul_cpu, native
from fnqlora.ops.few_rows import Stack
from fnqlora.ops.formats import FORMATS, dense


def forward(
    x: Tensor, weights: Stack, u: Tensor | None = None, bs: Sequence[Tensor | None] = (), out: Tensor | None = None
) -> Tensor:
    """`x @ W.T` for each weight, side by side. To one that has a `b`, the next of `u`'s matrices @ `b.T` is added."""
    widths = [rows for _, rows in weights]
    out = x.new_empty(x.shape[0], sum(widths)) if out is None else out
    bs = bs or [None] * len(widths)
    if integer.serves(weights):
        integer.forward(x, weights, u, bs, out)
        return out
    few = few_rows.suits(x, weights)
    if not few and matmul_cpu.supports(x, weights, x.shape[1], 0 if u is None else u.shape[2]):
        matmul_cpu.forward(x, weights, u, bs, out)
        return out

    if u is not None:  # the big product accumulates onto the small ones
        own = iter(u.unbind())
        for part, b in zip(out.split_with_sizes(widths, 1), bs, strict=True):
            part.zero_() if b is None else torch.mm(next(own), b.T, out=part)
    if few:
        few_rows.multiply(x, weights, out, u is not None)
        return out
    for rows, slab in slabs(weights, x.shape[1], x.dtype):
        _addmm_(_columns(out, rows), x, slab.T, u is not None)
    return out


def backward(
    grad: Tensor, weights: Stack, out: Tensor, accumulate: bool, du: Tensor | None = None, a: Tensor | None = None
) -> Tensor:
    """Write `grad @ W + du @ a` into `out`, or add it."""
    if integer.serves(weights):
        integer.backward(grad, weights, None if du is None or a is None else (du, a), out, accumulate)
        return out
    if matmul_cpu.supports(grad, weights, out.shape[1], 0 if a is None else a.shape[0]):
        matmul_cpu.backward(grad, weights, du, a, out, accumulate)
        return out

    if du is not None and a is not None:
        _addmm_(out, du, a, accumulate)
    for rows, slab in slabs(weights, out.shape[1], grad.dtype):
        _addmm_(out, _columns(grad, rows), slab, accumulate or a is not None or rows.start > 0)
    return out


def thin_gradients(grad: Tensor, starts: Sequence[int], u: Tensor, bs: Sequence[Tensor], du: Tensor) -> list[Tensor]:
    """The gradients of `forward`'s `bs`, whose columns begin at `starts`. `du`, laid out like `u`, gets that one's."""
    if matmul_cpu.supports_thin(grad, u):
        return matmul_cpu.thin_gradients(grad, starts, u, bs, du)
    dbs = []
    for start, own, own_du, b in zip(starts, u.unbind(), du.unbind(), bs, strict=True):
        part = _columns(grad, slice(start, start + b.shape[0]))
        # On CPUs the plain layouts are 2 to 5 times slower.
        torch.mm(part, b.T.contiguous().T if b.is_cpu else b, out=own_du)
        dbs.append((own.T @ part).T if b.is_cpu else part.T @ own)
    return dbs


def slabs(weights: Stack, columns: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Dense runs of rows that cover the weights. On a GPU, quantised ones make a single run."""
    sizes, device = [rows * columns for _, rows in weights], weights[0][0].parts[0].device
    if device.type != "cpu" and all(weight.format != dense.NAME for weight, _ in weights):
        stacked = torch.empty(sum(sizes), dtype=dtype, device=device)
        for (weight, _), own in zip(weights, stacked.split_with_sizes(sizes), strict=True):
            FORMATS[weight.format].decode_into(weight.parts, own, weight.first * columns)
        yield slice(0, sum(sizes) // columns), stacked.view(-1, columns)
        return

    start = 0
    for weight, rows in weights:
        for slab in FORMATS[weight.format].slabs(
            weight.parts, range(weight.first, weight.first + rows), columns, dtype
        ):
            yield slice(start, start + slab.shape[0]), slab
            start += slab.shape[0]


def _addmm_(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    if out.is_cpu and out.dtype != torch.float32 and native.only_avx2():  # where 16 bits are 10 to 50 times slower
        out.copy_(torch.addmm(out.float(), a.float(), b.float(), beta=int(accumulate)))
    else:
        out.addmm_(a, b, beta=int(accumulate))


def _columns(x: Tensor, columns: slice) -> Tensor:
    return x if columns.stop - columns.start == x.shape[1] else x[:, columns]
