"""Products of a few rows with frozen weights, straight from their 4-bit codes. Generation is mostly these."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.cpu.weights import BLOCK, describe, fit
from fnqlora.ops.formats import Frozen, Weights, dense

MAX_ROWS = 64  # as many as generation decodes together
_STORED = None, torch.bfloat16, torch.float16  # a dense weight's dtype, if that is narrower than the model's
_COMPARED = 2**18  # weights at once


def supports(weights: Weights, columns: int, dtype: torch.dtype) -> bool:
    return (
        dtype in library.DTYPES and columns % BLOCK == 0 and fit(weights, columns, _narrower(weights, dtype) or dtype)
    )


def in_16_bits(weight: Tensor) -> Tensor:
    """A float32 matrix in a 16-bit dtype that holds it exactly, or else itself."""
    pieces = weight.view(-1).split(_COMPARED)
    exact = (dtype for dtype in _STORED[1:] if all(torch.equal(x.to(dtype).float(), x) for x in pieces))
    return weight.to(next(exact, weight.dtype))


def _narrower(weights: Weights, dtype: torch.dtype) -> torch.dtype | None:
    stored = (weight.parts[0].dtype for weight, _ in weights if weight.format == dense.NAME)
    return next((each for each in stored if each in _STORED and dtype == torch.float32), None)


class Product:
    """`x @ W.T + x @ a.T @ b.T` for layers that share `x`, described once as `c/few_rows.h` reads them.

    The adapter's rank is a multiple of 8.
    """

    def __init__(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, bs: Sequence[Tensor | None]
    ) -> None:
        self._width, self._ranks = sum(rows for _, rows in weights), 0 if a is None else len(a)
        self._description, self._stored = describe(weights, columns, a, bs), _STORED.index(_narrower(weights, dtype))
        self._kept_alive = weights, a, bs
        self._built = Library("kernels", dtype)

    def __call__(self, x: Tensor) -> Tensor:
        u, out = x.new_empty(x.shape[0], self._ranks), x.new_empty(x.shape[0], self._width)
        self._built.launch("few_rows", x.shape[0], x.contiguous(), self._description, self._stored, u, out, self._width)
        return out


class Experts:
    """The same for a stack, with an expert for each row of the result. `a` and `b` have a matrix for each expert."""

    def __init__(
        self, stack: Frozen, width: int, columns: int, dtype: torch.dtype, a: Tensor | None, b: Tensor | None
    ) -> None:
        self._width, self._rank = width, 0 if a is None else a.shape[1]
        self._description: array = describe([(stack, width)], columns, a, [None if b is None else b[0]])
        self._kept_alive = stack, a, b
        self._built = Library("kernels", dtype)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        rows = chosen.shape[0]
        u, out = x.new_empty(rows, self._rank), x.new_empty(rows, self._width)
        self._built.launch("few_experts", rows, rows // x.shape[0], chosen, x.contiguous(), self._description, u, out)
        return out
