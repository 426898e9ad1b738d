"""Frozen linear layers with low-rank terms. Those that share an input are one operation.

A quantised weight is decoded in forward and again in backward. Dropout's mask is likewise drawn again.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import buffers, custom, rowwise
from fnqlora.ops.backend import Backend, from_key
from fnqlora.ops.formats import Frozen, Weights
from fnqlora.ops.portable import matmul


class Layer(NamedTuple):
    """y = x @ W.T + dropout(x) @ a.T @ b.T. The adapter has x's dtype, and its scale is in `a`."""

    weight: Frozen
    out_features: int
    a: Tensor | None = None
    b: Tensor | None = None
    seeds: Tensor | None = None  # a random word for each token, when there is dropout


def project(backend: Backend, x: Tensor, layers: Sequence[Layer], dropout: float = 0.0) -> Tensor:
    """The layers' outputs side by side, for `x` of shape (tokens, in). Their adapters have one rank."""
    if custom.traced(x):
        outputs = [_formula(backend, x, layer, dropout) for layer in layers]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    adapted = [layer for layer in layers if layer.a is not None]
    seeds = [layer.seeds for layer in adapted if layer.seeds is not None]
    stacked = None if not seeds else torch.stack(seeds) if len(seeds) > 1 else seeds[0][None]
    ab = [layer.a for layer in adapted] + [layer.b for layer in adapted]
    return custom.apply_then_fill(_Project, x, backend, layers, stacked, dropout, *ab)


def join_adapters(layers: Sequence[Layer]) -> list[Tensor | None]:
    """For `prepare`: the As as one matrix, and then each B. All get one rank, which is a multiple of 8."""
    rank = 8 * max(0 if layer.a is None else -(-len(layer.a) // 8) for layer in layers)
    pad = torch.nn.functional.pad
    each_a = [pad(layer.a, (0, 0, 0, rank - len(layer.a))) for layer in layers if layer.a is not None]
    bs = [None if layer.b is None else pad(layer.b, (0, rank - layer.b.shape[1])).contiguous() for layer in layers]
    return [torch.cat(each_a) if each_a else None, *bs]


def prepare(
    backend: Backend, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, *bs: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """`project` for many calls without gradients or dropout. Each reads `a` and `bs` as they are then."""
    count = sum(b is not None for b in bs)

    def general(x: Tensor) -> Tensor:
        return backend.matmul(x, weights, None if a is None else _by_layer(backend.thin_matmul(x, a.T), count), bs)

    return backend.prepare_matmul(weights, columns, dtype, a, bs, general)


def row_norms(backend: Backend, weight: Frozen, a: Tensor, b: Tensor) -> Tensor:
    """The norms of the rows of `W + b @ a`, as float32 constants, without forming `b @ a`.

    |w + b A|^2 = |w|^2 + 2 b . (A w) + b (A A^T) b
    """
    return _row_norms(a.detach().float(), b.detach().float(), backend.key, weight.format, list(weight.parts))


def dora_gains(
    backend: Backend, layers: Sequence[Layer], magnitudes: Sequence[Tensor | None], dtype: torch.dtype
) -> list[Tensor]:
    """DoRA's g - 1, which keeps its digits in bfloat16."""
    return [
        layer.weight.parts[0].new_zeros(layer.out_features, dtype=dtype)
        if layer.a is None or layer.b is None or magnitude is None
        else (magnitude / row_norms(backend, layer.weight, layer.a, layer.b) - 1).to(dtype)
        for layer, magnitude in zip(layers, magnitudes, strict=True)
    ]


def _formula(backend: Backend, x: Tensor, layer: Layer, dropout: float) -> Tensor:
    y = _Frozen.apply(x, backend.key, layer.weight.format, list(layer.weight.parts), layer.out_features)
    if layer.a is None or layer.b is None:
        return y
    dropped = x if layer.seeds is None else rowwise.dropout(backend, x, layer.seeds[None], dropout)[0]
    return y + dropped @ layer.a.T @ layer.b.T


class _Project(torch.autograd.Function):
    """`_formula` of several layers, in few launches and with nothing saved but `x` and `u`.

    The As are joined. Without dropout, one matmul then gives every layer's `u = x @ a.T`, and one every `da`.
    """

    @staticmethod
    def forward(
        ctx: Any, later: custom.Later, x: Tensor, backend: Backend, layers: Sequence[Layer], seeds: Tensor | None,
        rate: float, *ab: Tensor,
    ) -> Tensor:  # fmt: skip
        count, (tokens, width), u = len(ab) // 2, x.shape, None
        starts = [0, *accumulate([layer.out_features for layer in layers])]
        ctx.backend, ctx.weights, ctx.in_features, ctx.rate = backend, [layer[:2] for layer in layers], width, rate
        if count:
            a = _joined(ab[:count]) if count > 1 else ab[0]
            if seeds is None:
                u = _by_layer(backend.thin_matmul(x, a.t()), count)
            else:
                u = torch.bmm(rowwise.dropout(backend, x, seeds, rate), a.view(count, -1, width).mT)
            ctx.save_for_backward(x, u, a, seeds, *ab[count:])
            ctx.starts = [start for layer, start in zip(layers, starts, strict=False) if layer.b is not None]
        out = buffers.empty(x, tokens, starts[-1])
        custom.fill(later, backend.matmul, x, ctx.weights, u, [layer.b for layer in layers], out)
        return out

    @staticmethod
    @custom.first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        backend, shape, wanted, dx = ctx.backend, (grad.shape[0], ctx.in_features), ctx.needs_input_grad[1], None
        if not (saved := ctx.saved_tensors):
            return None, backend.matmul_backward(grad, ctx.weights, buffers.empty(grad, *shape), False), *[None] * 4

        x, u, a, seeds, *bs = saved
        if seeds is None:
            du = u.new_empty(shape[0], a.shape[0])
            dbs = backend.lora_backward(grad, ctx.starts, u, bs, _by_layer(du, len(bs)))
            da = backend.thin_matmul(du.t(), x)
            das = da.chunk(len(bs)) if len(bs) > 1 else (da,)
            if wanted:
                dx = backend.matmul_backward(grad, ctx.weights, buffers.empty(x, *shape), False, (du, a))
        else:
            du = torch.empty_like(u)
            dbs = backend.lora_backward(grad, ctx.starts, u, bs, du)
            das = torch.bmm(du.mT, rowwise.dropout(backend, x, seeds, ctx.rate)).unbind()
            if wanted:
                dx = rowwise.dropout_backward(backend, torch.bmm(du, a.view(len(bs), -1, shape[1])), seeds, ctx.rate)
                backend.matmul_backward(grad, ctx.weights, dx, True)
        return None, dx, None, None, None, None, *das, *dbs


def _joined(matrices: Sequence[Tensor]) -> Tensor:
    """`cat`. Those of a pass lie one after another in a bucket, and then need no launch."""
    first = matrices[0]
    (rows, width), start = first.shape, first.storage_offset()
    for i, x in enumerate(matrices):
        if x.storage_offset() != start + i * rows * width or not (compat.are_aliases(x, first) and x.is_contiguous()):
            return torch.cat(tuple(matrices))
    return first.as_strided((len(matrices) * rows, width), (width, 1))


def _by_layer(u: Tensor, count: int) -> Tensor:
    """A contiguous (tokens, layers * rank) as (layers, tokens, rank)."""
    tokens, ranks = u.shape
    return u.as_strided((count, tokens, ranks // count), (ranks // count, ranks, 1))


@torch.library.custom_op("fnqlora::product", mutates_args=())
def _product(x: Tensor, backend: str, format: str, parts: list[Tensor], width: int, transpose: bool) -> Tensor:
    """`x @ W.T` or `x @ W`."""
    weight = Frozen(format, parts)
    if transpose:
        return from_key(backend).matmul(x, [(weight, width)])
    return from_key(backend).matmul_backward(x, [(weight, x.shape[1])], x.new_empty(len(x), width), False)


_product.register_fake(lambda x, *args: x.new_empty(x.shape[0], args[-2]))


@_product.register_vmap
def _(info: Any, dims: Any, x: Tensor, *rest: Any) -> Any:
    """All elements share one dequantisation and one matmul."""
    if any(dim is not None for dim in dims[3]):
        return custom.loop_over_batch(_product)(info, dims, x, *rest)
    x = x.movedim(dims[0], 0)
    return _product(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


class _Frozen(torch.autograd.Function):
    """`x @ W.T`, for what traces it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, backend: str, format: str, parts: list[Tensor], width: int) -> Tensor:
        return _product(x, backend, format, parts, width, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ctx.backend, ctx.format, parts, _ = inputs
        ctx.save_for_backward(*parts)
        ctx.in_features = x.shape[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight = ctx.backend, ctx.format, list(ctx.saved_tensors)
        return custom.in_backward(_product, grad, *weight, ctx.in_features, False), None, None, None, None


@torch.library.custom_op("fnqlora::row_norms", mutates_args=())
def _row_norms(a: Tensor, b: Tensor, backend: str, format: str, parts: list[Tensor]) -> Tensor:
    squares = ((b @ (a @ a.T)) * b).sum(1)
    for rows, slab in matmul.slabs(from_key(backend), [(Frozen(format, parts), len(b))], a.shape[1], torch.float32):
        squares[rows] += slab.norm(dim=1).square() + 2 * ((slab @ a.T) * b[rows]).sum(1)
    return squares.clamp(min=1e-24).sqrt()  # a row of zeros must not divide by zero


_row_norms.register_fake(lambda a, b, *weight: b.new_empty(b.shape[0]))
_row_norms.register_vmap(custom.loop_over_batch(_row_norms))
