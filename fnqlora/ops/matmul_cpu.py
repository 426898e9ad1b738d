"""`matmul`'s products by `c/matmul.h`, which decodes a weight as it multiplies and adds the thin product on the way.

A slice is passed as an address, since making its view would cost as much as a small product.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fnqlora.ops import fast, native
from fnqlora.ops.formats import FORMATS, Frozen

_LARGEST_RANK = 128  # that the kernel has room for
_NO_THIN = 0, None, 0, None, 0, 0


def supports(x: Tensor, weights: Sequence[Any], columns: int, rank: int) -> bool:
    if not _usable(x) or columns % 64 or rank > _LARGEST_RANK:
        return False
    return all(rows % 16 == 0 and FORMATS[weight.format].fits_kernels(weight.parts) for weight, rows in weights)


def forward(x: Tensor, weights: Sequence[Any], u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor) -> None:
    x, start, adapted = x.contiguous(), out.data_ptr(), 0
    for (weight, rows), b in zip(weights, bs, strict=True):
        thin: Any = _NO_THIN
        if u is not None and b is not None:
            thin = b.shape[1], u.data_ptr() + 4 * adapted * u.stride(0), u.stride(1), b, b.stride(1), b.stride(0)
            adapted += 1
        native.launch("matmul", *x.shape, rows, x, x.shape[1], *_fields(weight), 1, *thin, start, out.shape[1], 0)
        start += 4 * rows


def backward(
    grad: Tensor, weights: Sequence[Any], du: Tensor | None, a: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    grad, (tokens, columns) = grad.contiguous(), out.shape
    thin: Any = _NO_THIN if du is None or a is None else (a.shape[0], du, du.stride(0), a, *a.stride())
    start = grad.data_ptr()
    for weight, rows in weights:
        sizes = tokens, rows, columns
        native.launch("matmul", *sizes, start, grad.shape[1], *_fields(weight), 0, *thin, out, columns, accumulate)
        start, thin, accumulate = start + 4 * rows, _NO_THIN, True


def supports_thin(grad: Tensor, u: Tensor) -> bool:
    return _usable(grad) and u.shape[2] % 8 == 0 and u.dtype == grad.dtype


def thin_gradients(grad: Tensor, starts: Sequence[int], u: Tensor, bs: Sequence[Tensor], du: Tensor) -> list[Tensor]:
    grad, (_, tokens, rank), dbs = grad.contiguous(), u.shape, []
    bands = min(8, 1 + tokens // 128)
    for i, (start, b) in enumerate(zip(starts, bs, strict=True)):
        rows, offset = b.shape[0], 4 * i * u.stride(0)
        db = b.new_empty(bands * rows, rank)
        native.launch(
            "thin_gradients", tokens, rows, rank, grad.data_ptr() + 4 * start, grad.shape[1],
            u.data_ptr() + offset, du.data_ptr() + offset, u.stride(1), b.contiguous(), db, bands,
        )  # fmt: skip
        dbs.append(db[:rows].clone() if bands > 1 else db)
    return dbs


def _usable(x: Tensor) -> bool:
    return x.is_cpu and fast.usable("matmul", x.device, x.dtype) and native.has_tiles()


def _fields(weight: Frozen) -> tuple[Any, ...]:
    return *FORMATS[weight.format].kernel_arguments(weight.parts), weight.first
