"""Products of a few rows with frozen weights, straight from their 4-bit codes. Generation is mostly these."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora.ops import fast, native
from fnqlora.ops.formats import FORMATS, Frozen, dense

NAME = "few rows"
FEW = {"cpu": 64, "cuda": 32, "meta": 32}  # With more, decoding a weight for an ordinary matmul pays.
_LARGE = 2**16  # weights. On the CPU, a smaller matrix is not worth describing for one product.
_COLUMNS = 32  # of the output, for each Triton program

Stack = Sequence[tuple[Frozen, int]]  # weights with rows of one length, and how many rows each has


def supports(weights: Stack, columns: int, device: torch.device, dtype: torch.dtype) -> bool:
    if not fast.usable(NAME, device, dtype) or (device.type == "cpu" and not native.has_vectors()):
        return False
    whole_vectors = columns % (8 if all(weight.format == dense.NAME for weight, _ in weights) else 64) == 0
    return whole_vectors and all(FORMATS[weight.format].fits_kernels(weight.parts) for weight, _ in weights)


def suits(x: Tensor, weights: Stack) -> bool:
    """Whether `multiply` is the fastest way."""
    rows, columns = x.shape
    if rows > FEW[x.device.type] or (x.is_cpu and columns * weights[0][1] < _LARGE):
        return False
    return supports(weights, columns, x.device, x.dtype)


def multiply(x: Tensor, weights: Stack, out: Tensor, accumulate: bool) -> None:
    """Write `x @ W.T` for each weight side by side into `out`, or add it."""
    if x.is_cpu:
        OnCpu(weights, x.shape[1]).into(x, out, accumulate)
        return
    x, start = x.contiguous(), 0
    for weight, rows in weights:
        own = FORMATS[weight.format].kernel_arguments(weight.parts)
        tensors = [
            own.data if part is None else part for part in own[:-1]
        ]  # Any pointer serves for one that is unused.
        sizes = len(x), x.shape[1], rows, weight.first, start, out.stride(0)
        kind = own.group, own.scalers is not None, own.table is not None, accumulate
        fast.launch("few_rows", (-(-rows // _COLUMNS),), x, out, *tensors, *sizes, *kind, 16 << (len(x) > 16), _COLUMNS)
        start += rows


class OnCpu:
    """`x @ W.T + x @ a.T @ b.T` for layers that share `x`, described once as `c/few_rows.h` reads them.

    `a` joins the As of the layers that have a B. All are contiguous, and of one rank that is a multiple of 8.
    """

    def __init__(self, weights: Stack, columns: int, a: Tensor | None = None, bs: Sequence[Tensor | None] = ()) -> None:
        self.width, self.ranks = sum(rows for _, rows in weights), 0 if a is None else len(a)
        rank = next((b.shape[1] for b in bs if b is not None), 0)
        self._fields = [columns, rank, self.ranks, a, len(weights)]  # which keeps the tensors alive
        for (weight, rows), b in zip(weights, bs or [None] * len(weights), strict=True):
            self._fields += [*FORMATS[weight.format].kernel_arguments(weight.parts), weight.first, rows, b]
        self._words = (ctypes.c_int64 * len(self._fields))(*map(native.as_word, self._fields))
        self._u = torch.empty(FEW["cpu"], self.ranks, dtype=torch.float32, device="cpu")

    def __call__(self, x: Tensor) -> Tensor:
        return self.into(x, x.new_empty(x.shape[0], self.width), False)

    def into(self, x: Tensor, out: Tensor, accumulate: bool) -> Tensor:
        description = ctypes.addressof(self._words)
        native.launch("few_rows", x.shape[0], x.contiguous(), description, self._u, out, out.stride(0), accumulate)
        return out
