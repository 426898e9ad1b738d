"""`matmul`'s products for int8 weights, in integers. With W = H diag(s) Q H, and ~ for rounding a token to 8 bits:

    x @ W.T = (~(x H) @ Q.T * s) H
    g @ W   = (~(g H * s) @ Q) H

So the same codes Q serve both. The thin products of adapters stay in floating point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fnqlora.ops import native
from fnqlora.ops.few_rows import Stack
from fnqlora.ops.formats import int8
from fnqlora.ops.integer import passes

TOKENS_AT_ONCE = 8192  # whose 32-bit sums exist together
_LARGEST_RANK = 128  # that the C kernel has room for
_FEW = 32  # tokens. With more, a CPU's AMX tiles should beat our kernel, and torch's matmul has them.

Thin = tuple[Tensor, Tensor] | None  # u and v, whose product is added


def serves(weights: Stack) -> bool:
    return all(weight.format == int8.NAME for weight, _ in weights)


def forward(x: Tensor, weights: Stack, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor) -> None:
    tokens, us = passes.quantize(x), iter(() if u is None else u.unbind())
    outs = out.split_with_sizes([rows for _, rows in weights], 1)
    for (weight, rows), b, own in zip(weights, bs, outs, strict=True):
        codes, scales, margins = int8.blocks(weight.parts, weight.first, rows)
        if not any(margins):
            _product(tokens, codes.T, scales, None if b is None else (next(us), b.T), own, False)
        else:  # It shares a block with its neighbours in a stack of experts.
            wider = own.new_empty(len(own), len(codes))
            _product(tokens, codes.T, scales, None if b is None else (next(us), pad(b.T, margins)), wider, False)
            own.copy_(wider.narrow(1, margins[0], rows))


def backward(grad: Tensor, weights: Stack, thin: Thin, out: Tensor, accumulate: bool) -> None:
    """Each weight's gradient is rounded apart, as they can differ greatly in size."""
    for (weight, rows), own in zip(weights, grad.split_with_sizes([rows for _, rows in weights], 1), strict=True):
        codes, scales, margins = int8.blocks(weight.parts, weight.first, rows)
        tokens = passes.quantize(pad(own, margins) if any(margins) else own, scales)
        _product(tokens, codes, None, thin, out, accumulate)
        thin, accumulate = None, True


def _product(
    tokens: passes.Tokens, matrix: Tensor, scales: Tensor | None, thin: Thin, out: Tensor, accumulate: bool
) -> None:
    """`out (+)= (tokens @ matrix * scales) H + u @ v`."""
    if out.is_cpu and out.dtype != torch.float32:
        wide = out.float()
        _product(tokens, matrix, scales, thin and (thin[0].float(), thin[1].float()), wide, accumulate)
        out.copy_(wide)
        return

    fused = _fuses(matrix, out)
    if thin and not (fused and thin[0].shape[1] <= _LARGEST_RANK):
        out.addmm_(*thin, beta=int(accumulate))
        thin, accumulate = None, True
    if fused:
        _fused(tokens, matrix, scales, thin, out, accumulate)
        return

    matrix = passes.arrange(matrix)
    for codes, steps, own in zip(*(x.split(TOKENS_AT_ONCE) for x in (*tokens, out)), strict=True):
        passes.restore(passes.multiply(codes, matrix), steps, scales, own, accumulate)


def _fuses(matrix: Tensor, out: Tensor) -> bool:
    """Whether one C kernel multiplies, restores and adds the thin product."""
    if not out.is_cpu or not all(passes.has_kernels(out.device, size) for size in matrix.shape):
        return False
    return out.shape[0] <= _FEW or not (native.has("amx_int8") and passes.has_matmul(out.device))


def _fused(
    tokens: passes.Tokens, matrix: Tensor, scales: Tensor | None, thin: Thin, out: Tensor, accumulate: bool
) -> None:
    weight = matrix, scales, matrix.stride(0) == 1
    low_rank: tuple[Tensor | int, ...] = (0,) * 6
    if thin:
        u, v = thin
        low_rank = len(v), u, u.stride(0), v, *v.stride()
    native.launch("int8_matmul", len(out), *matrix.shape, *tokens, *weight, *low_rank, out, out.stride(0), accumulate)
