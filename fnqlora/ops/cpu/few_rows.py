"""Products of a few rows with frozen weights, straight from their 4-bit codes. Generation is mostly these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.cpu.weights import BLOCK, describe, fit
from fnqlora.ops.formats import Weights

MAX_ROWS = 64  # as many as generation decodes together


def supports(weights: Weights, columns: int, dtype: torch.dtype) -> bool:
    return dtype in library.DTYPES and columns % BLOCK == 0 and fit(weights, columns, dtype)


class Product:
    """`x @ W.T + x @ a.T @ b.T` for layers that share `x`, described once as `c/few_rows.h` reads them.

    The adapter's rank is a multiple of 8.
    """

    def __init__(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, bs: Sequence[Tensor | None]
    ) -> None:
        self.width, self.ranks = sum(rows for _, rows in weights), 0 if a is None else len(a)
        self._description = describe(weights, columns, a, bs)
        self._kept_alive = weights, a, bs
        self._built, self._u = Library("kernels", dtype), torch.empty(MAX_ROWS, self.ranks, dtype=dtype, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], self.width)
        self._built.launch("few_rows", x.shape[0], x.contiguous(), self._description, self._u, out, self.width)
        return out
