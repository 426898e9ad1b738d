"""A frozen matmul with a low-rank term, over a dense or an NF4 weight.

An NF4 weight is dequantised in forward and again in backward, and never kept dense.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import nf4
from fnqlora.ops.custom import in_backward, loop_over_batch


class Frozen(NamedTuple):
    """A matrix as plain tensors: dense, or the fields of an `nf4.Payload`."""

    data: Tensor
    scalers: Tensor | None = None
    factors: Tensor | None = None
    mean: Tensor | None = None


def frozen(weight: Tensor) -> Frozen:
    return Frozen(*nf4.unwrap(weight)) if isinstance(weight, nf4.NF4Tensor) else Frozen(weight)


def linear(x: Tensor, weight: Frozen, out_features: int) -> Tensor:
    """`x @ W.T` for `x` of shape (tokens, in)."""
    return _Linear.apply(x, None, None, None, *weight, out_features)


def lora_linear(x: Tensor, weight: Frozen, a: Tensor, b: Tensor, scale: float, dropped: Tensor | None = None) -> Tensor:
    """`x @ W.T + scale * dropped @ a.T @ b.T`, where `dropped` is `x` unless given."""
    a, b = (a * scale).to(x.dtype), b.to(x.dtype)
    if dropped is not None:
        return _Linear.apply(x, dropped @ a.T, None, b, *weight, len(b))
    # Autograd carries the gradient from the thin product to `a`; its path to `x` joins the big matmul.
    return _Linear.apply(x, x.detach() @ a.T, a.detach(), b, *weight, len(b))


def row_norms(weight: Frozen, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """The norms of the rows of `W + scale * b @ a`, as constants, without forming `b @ a`.

    |w + b A|^2 = |w|^2 + 2 b . (A w) + b (A A^T) b
    """
    return _row_norms(a.detach(), b.detach() * scale, *weight)


def _slabs(weight: Frozen, rows: int, columns: int, dtype: torch.dtype) -> Iterable[tuple[slice, Tensor]]:
    data, scalers, factors, mean = weight
    if scalers is not None and factors is not None and mean is not None:
        return nf4.slabs(nf4.Payload(data, scalers, factors, mean), rows, columns, dtype)
    step = rows if data.dtype == dtype else max(1, 2**24 // columns)
    return ((slice(i, i + step), data[i : i + step].to(dtype)) for i in range(0, rows, step))


@torch.library.custom_op("fnqlora::product", mutates_args=())
def _product(
    x: Tensor, u: Tensor | None, v: Tensor | None,
    data: Tensor, scalers: Tensor | None, factors: Tensor | None, mean: Tensor | None,
    width: int, transpose: bool,
) -> Tensor:  # fmt: skip
    """`x @ W.T` or `x @ W`, plus `u @ v`. The big product accumulates onto the small one."""
    weight = Frozen(data, scalers, factors, mean)
    out, beta = (x.new_empty(len(x), width), 0) if u is None or v is None else (u @ v, 1)
    if transpose:
        for rows, slab in _slabs(weight, width, x.shape[1], x.dtype):
            out[:, rows].addmm_(x, slab.T, beta=beta)
    else:
        for rows, slab in _slabs(weight, x.shape[1], width, x.dtype):
            out.addmm_(x[:, rows], slab, beta=1 if rows.start else beta)
    return out


@_product.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape[0], args[-2])


@_product.register_vmap
def _(info: Any, dims: Any, x: Tensor, u: Tensor | None, v: Tensor | None, *rest: Any) -> Any:
    """All elements share one dequantisation and one matmul."""
    if any(dim is not None for dim in dims[3:]):
        return loop_over_batch(_product)(info, dims, x, u, v, *rest)

    def leading(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor[None] if dim is None else tensor.movedim(dim, 0)

    x = leading(x, dims[0])
    out = _product(x.flatten(0, 1), None, None, *rest).unflatten(0, x.shape[:2])
    return (out if u is None or v is None else out + leading(u, dims[1]) @ leading(v, dims[2])), 0


class _Linear(torch.autograd.Function):
    """`x @ W.T + u @ b.T`. Given `a`, `u` is `x @ a.T`, and the gradient of `x` covers that path."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, u: Tensor | None, a: Tensor | None, b: Tensor | None,
        data: Tensor, scalers: Tensor | None, factors: Tensor | None, mean: Tensor | None, width: int,
    ) -> Tensor:  # fmt: skip
        return _product(x, u, None if b is None else b.T, data, scalers, factors, mean, width, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:-1])
        ctx.in_features = inputs[0].shape[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        u, a, b, *weight = ctx.saved_tensors
        dx = du = db = None
        if b is not None:
            du, db = grad @ b.T.contiguous().T, (u.T @ grad).T  # other layouts are 2 to 5 times slower on CPUs
        if ctx.needs_input_grad[0]:
            dx = in_backward(_product, grad, du, a, *weight, ctx.in_features, False)
        return dx, du, None, db, None, None, None, None, None


@torch.library.custom_op("fnqlora::row_norms", mutates_args=())
def _row_norms(
    a: Tensor, b: Tensor, data: Tensor, scalers: Tensor | None, factors: Tensor | None, mean: Tensor | None
) -> Tensor:
    squares = ((b @ (a @ a.T)) * b).sum(1)
    for rows, slab in _slabs(Frozen(data, scalers, factors, mean), len(b), a.shape[1], torch.float32):
        squares[rows] += slab.norm(dim=1).square() + 2 * ((slab @ a.T) * b[rows]).sum(1)
    return squares.clamp(min=1e-24).sqrt()  # a row of zeros must not divide by zero


_row_norms.register_fake(lambda a, b, *weight: b.new_empty(b.shape[0]))
_row_norms.register_vmap(loop_over_batch(_row_norms))
