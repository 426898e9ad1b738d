"""The passes of `portable/int8.py` by `c/int8.c`."""

import torch
from torch import Tensor

from fnqlora.ops.cpu import library, weights
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.formats import Frozen
from fnqlora.ops.formats.int8 import BLOCK, allocate
from fnqlora.ops.portable.int8 import Activations
from fnqlora.ops.portable.matmul import LowRank

_LARGEST_RANK = 128  # that the kernel has room for


def supports(*sizes: int) -> bool:
    return all(size and size % BLOCK == 0 for size in sizes)


def encode(built: Library, weight: Frozen, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    codes, scales = allocate((rows, columns), weight.parts[0].device)
    room = scales.new_empty(min(torch.get_num_threads(), rows // BLOCK), BLOCK, columns)
    source = library.structure(weights.fields(weight))
    built.launch("int8_encode", source, weight.first * columns, rows, columns, room, len(room), codes, scales)
    return codes, scales


def quantize(built: Library, x: Tensor, scales: Tensor | None) -> Activations:
    x, tokens = (x if x.stride(1) == 1 else x.contiguous()).to(built.dtype), Activations.empty_like(x)
    built.launch("int8_quantize", x.shape[0], x, x.stride(0), x.shape[1], scales, *tokens)
    return tokens


def product(
    built: Library, tokens: Activations, matrix: Tensor, scales: Tensor | None, low_rank: LowRank, out: Tensor,
    accumulate: bool,
) -> None:  # fmt: skip
    """One kernel multiplies, restores and adds the low-rank term."""
    (count, width), inner, result = out.shape, len(matrix), out.to(built.dtype)
    term: tuple[Tensor | int, ...] = (0,) * 6
    if low_rank:
        u, v = (x.to(built.dtype) for x in low_rank)
        if len(v) <= _LARGEST_RANK:
            term = len(v), u, u.stride(0), v, *v.stride()
        else:
            result, accumulate = result.addmm_(u, v, beta=int(accumulate)), True
    totals, transposed = tokens.steps.new_empty(count, dtype=torch.int32), matrix.stride(0) == 1
    output = library.structure([result, result.stride(0), accumulate, tokens.steps, totals, scales, *term])
    built.launch("int8_matmul", count, inner, width, tokens.codes, matrix, transposed, output)
    if result is not out:
        out.copy_(result)
