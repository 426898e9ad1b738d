"""Products of a few rows with frozen weights, straight from their 4-bit codes. Generation is mostly these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.cpu.weights import BLOCK, describe, fit
from fnqlora.ops.formats import Weights

MAX_ROWS = 64  # With more, decoding a weight for an ordinary matmul pays.
_LARGE = 2**16  # weights. A smaller matrix is not worth describing for one product.


def supports(weights: Weights, columns: int, dtype: torch.dtype) -> bool:
    return dtype in library.DTYPES and columns % BLOCK == 0 and fit(weights, columns, dtype)


def suits(x: Tensor, weights: Weights) -> bool:
    """Whether this is the fastest way to do one product."""
    rows, columns = x.shape
    return rows <= MAX_ROWS and columns * weights[0][1] >= _LARGE and supports(weights, columns, x.dtype)


class Product:
    """`x @ W.T + x @ a.T @ b.T` for layers that share `x`, described once as `c/few_rows.h` reads them.

    The adapter's rank is a multiple of 8.
    """

    def __init__(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None = None,
        bs: Sequence[Tensor | None] = (),
    ) -> None:  # fmt: skip
        self.width, self.ranks = sum(rows for _, rows in weights), 0 if a is None else len(a)
        self._description, self._kept_alive = (
            describe(weights, columns, a, bs or [None] * len(weights)),
            (weights, a, bs),
        )
        self._built, self._u = Library("kernels", dtype), torch.empty(MAX_ROWS, self.ranks, dtype=dtype, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.into(x, x.new_empty(x.shape[0], self.width), False)

    def into(self, x: Tensor, out: Tensor, accumulate: bool) -> Tensor:
        arguments = x.contiguous(), self._description, self._u, out, out.stride(0), accumulate
        self._built.launch("few_rows", x.shape[0], *arguments)
        return out
