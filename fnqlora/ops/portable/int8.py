"""Products with int8 weights, in integers. With W = H diag(s) Q H, and ~ for rounding a token to 8 bits:

    x @ W.T = (~(x H) @ Q.T * s) H
    g @ W   = (~(g H * s) @ Q) H

So the same codes Q serve both. The adapters' low-rank products stay in floating point.
A weight of another format is encoded for each product, and dropped after it.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fnqlora import compat
from fnqlora.ops.formats import Frozen, Weights, int8
from fnqlora.ops.portable.matmul import LowRank

if TYPE_CHECKING:
    from fnqlora.ops.backend import Backend

TOKENS_AT_ONCE = 8192  # whose 32-bit sums exist together
ENCODED = 2**26  # weights at once in forward, which a head would far exceed
_FEWEST = 32  # tokens for torch's integer matmul, which on a GPU refuses 16 or fewer
_SLAB = 2**22  # weights that are in floats at once, without that


class Activations(NamedTuple):
    """Rotated rows, as `codes * steps[:, None]`."""

    codes: Tensor
    steps: Tensor

    @classmethod
    def empty_like(cls, x: Tensor) -> "Activations":
        return cls(x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32))


def serves(backend: "Backend", weights: Weights) -> bool:
    return backend.in_integers or {weight.format for weight, _ in weights} == {int8.NAME}


def forward(
    backend: "Backend", x: Tensor, weights: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor
) -> None:
    tokens, us, start = backend.int8_quantize(x, None), iter(() if u is None else u.unbind()), 0
    for (weight, total), b in zip(weights, bs, strict=True):
        low_rank = None if b is None else (next(us), b.T)
        for first, rows in _runs(weight, total, x.shape[1]):
            blocks = _blocks(backend, weight._replace(first=weight.first + first), rows, x)
            term = low_rank and (low_rank[0], low_rank[1].narrow(1, first, rows))
            _multiply(backend, tokens, blocks, term, out.narrow(1, start + first, rows))
        start += total


def _multiply(backend: "Backend", tokens: Activations, blocks: int8.Blocks, low_rank: LowRank, out: Tensor) -> None:
    codes, scales, margins = blocks
    if not any(margins):
        backend.int8_matmul(tokens, codes.T, scales, low_rank, out, False)
        return
    wider = out.new_empty(len(out), len(codes))  # It shares a block with its neighbours in a stack of experts.
    backend.int8_matmul(tokens, codes.T, scales, low_rank and (low_rank[0], pad(low_rank[1], margins)), wider, False)
    out.copy_(wider.narrow(1, margins[0], out.shape[1]))


def backward(
    backend: "Backend", grad: Tensor, weights: Weights, out: Tensor, accumulate: bool, low_rank: LowRank
) -> None:
    """Each weight's gradient is rounded apart, as they can differ greatly in size."""
    for (weight, rows), part in zip(weights, grad.split_with_sizes([rows for _, rows in weights], 1), strict=True):
        codes, scales, margins = _blocks(backend, weight, rows, out)
        tokens = backend.int8_quantize(pad(part, margins) if any(margins) else part, scales)
        backend.int8_matmul(tokens, codes, None, low_rank, out, accumulate)
        low_rank, accumulate = None, True


def _runs(weight: Frozen, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """The first row and the size of each run that is encoded at once. Rows after the last whole block are apart."""
    if weight.format == int8.NAME:
        yield 0, rows
        return
    whole = rows - rows % int8.BLOCK
    step = int8.BLOCK * max(1, ENCODED // (int8.BLOCK * columns))
    yield from ((first, min(step, whole - first)) for first in range(0, whole, step))
    if whole < rows:
        yield whole, rows - whole


def _blocks(backend: "Backend", weight: Frozen, rows: int, inputs: Tensor) -> int8.Blocks:
    encoded = backend.as_multiplied(weight, rows, inputs.shape[1], inputs.dtype)
    return int8.blocks(encoded.parts, encoded.first, rows)


def encode(backend: "Backend", weight: Frozen, rows: int, columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and scales that an int8 base would hold, for a model of `dtype`, but for rounding in float32."""
    codes, scales = int8.allocate((rows, columns), weight.parts[0].device)
    step = int8.rows_at_once(columns, codes.device)
    for first in range(0, rows, step):
        piece = backend.decoded(weight._replace(first=weight.first + first), min(step, rows - first), columns)
        int8.round_into(codes[first : first + step], scales[first : first + step], piece)
    return codes, scales


def quantize(backend: "Backend", x: Tensor, scales: Tensor | None) -> Activations:
    """`x H * scales`, rounded token by token. A value that is not finite makes its token's step so.

    The sum of each pair of codes fits 8 bits too. That costs half a bit, and keeps AVX2's products from saturating.
    Other devices do the same, so that all compute one function.
    """
    rotated = _scaled(int8.rotate(x.float()), scales)
    pairs = rotated[:, : x.shape[1] - 1 : 2] + rotated[:, 1::2]
    peaks = torch.cat([rotated, pairs], 1).abs_().amax(1).clamp_(min=int8.SMALLEST_PEAK)
    codes = rotated.mul_(int8.LARGEST / peaks[:, None]).round_().to(torch.int8)
    return Activations(codes, peaks / int8.LARGEST)


def product(
    backend: "Backend", tokens: Activations, matrix: Tensor, scales: Tensor | None, low_rank: LowRank, out: Tensor,
    accumulate: bool,
) -> None:  # fmt: skip
    """`out (+)= (tokens @ matrix * scales) H + u @ v`."""
    if low_rank:
        out.addmm_(*low_rank, beta=int(accumulate))
    in_integers = "integer-matmul" in backend.kernels and not (matrix.shape[0] % 8 or matrix.shape[1] % 8)
    multiply = _sums_in_integers if in_integers else _sums_in_floats
    for codes, steps, part in zip(*(x.split(TOKENS_AT_ONCE) for x in (*tokens, out)), strict=True):
        backend.int8_restore(multiply(codes, matrix), steps, scales, part, accumulate or low_rank is not None)


def restore(
    backend: "Backend", sums: Tensor, steps: Tensor, scales: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    """`out (+)= (sums * steps * scales) H`."""
    values = int8.rotate(_scaled(sums * steps[:, None], scales))
    out.add_(values) if accumulate else out.copy_(values)


def _sums_in_integers(codes: Tensor, matrix: Tensor) -> Tensor:
    if len(codes) >= _FEWEST:
        return compat.int_mm(codes, matrix)
    return compat.int_mm(pad(codes, (0, 0, 0, _FEWEST - len(codes))), matrix)[: len(codes)]


def _sums_in_floats(codes: Tensor, matrix: Tensor) -> Tensor:
    with compat.without_autocast():
        floats = codes.float()
        return torch.cat([(floats @ slab.float()).int() for slab in matrix.split(max(1, _SLAB // len(matrix)), 1)], 1)


def _scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    return x if scales is None else x.mul_(scales)
