"""A stack of frozen linear layers with low-rank terms, each applied to its own run of rows: a mixture's experts.

The stack is one matrix of any format, with expert after expert. No adapted weight is formed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops import buffers, custom, routing
from fnqlora.ops.backend import Backend, from_key
from fnqlora.ops.formats import Frozen


def project(
    backend: Backend, x: Tensor, bounds: Tensor, weight: Frozen, width: int,
    a: Tensor | None = None, b: Tensor | None = None, dropped: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`x @ W[e].T + dropped @ a[e].T @ b[e].T` for the rows `bounds[e]:bounds[e + 1]`, as (rows, width).

    `a` is (experts, rank, in) and holds the scale, and `b` is (experts, width, rank). `dropped` defaults to `x`.
    """
    arguments = x, dropped, a, b, bounds, backend.key, weight.format, list(weight.parts), width
    return _Opaque.apply(*arguments) if custom.traced(x) else custom.apply_then_fill(_Direct, *arguments)


def prepare(
    backend: Backend, stack: Frozen, shape: tuple[int, int, int], dtype: torch.dtype, a: Tensor | None, b: Tensor | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """`project` for a few unsorted rows, many times and without gradients. `shape` is (experts, out, in).

    The function takes `x` and `chosen`, each result's expert. If that is k times as long, each row of `x` serves k.
    The adapter's rank is a multiple of 8.
    """
    experts, width, columns = shape

    def general(x: Tensor, chosen: Tensor) -> Tensor:
        routes = routing.route(chosen.view(x.shape[0], -1), experts)
        # A CPU's recording replays the custom op as a whole, so that it may read the bounds.
        multiply = _forward_op if x.is_cpu else _forward
        y = multiply(x[routes.tokens], None, a, b, routes.bounds, backend.key, stack.format, list(stack.parts), width)
        return y[routes.rows]

    return backend.prepare_experts(stack, width, columns, dtype, a, b, general)


def _forward(
    x: Tensor, dropped: Tensor | None, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, backend: str, format: str, parts: list[Tensor], width: int,
) -> Tensor:  # fmt: skip
    out = x.new_empty(x.shape[0], width)
    _fill(out, x, dropped, a, b, bounds, backend, format, parts)
    return out


def _fill(
    out: Tensor, x: Tensor, dropped: Tensor | None, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, backend: str, format: str, parts: list[Tensor],
) -> None:  # fmt: skip
    x = x.contiguous()
    lora_input = x if dropped is None else dropped.contiguous()
    from_key(backend).grouped_matmul(x, lora_input, a, b, bounds, Frozen(format, parts), out)


def _allocate_gradients(grad: Tensor, a: Tensor | None, b: Tensor | None, columns: int, apart: bool) -> list[Tensor]:
    """Of x, dropped, a and b. One that does not exist is empty."""
    inputs = [(grad.shape[0], columns), (grad.shape[0], columns if apart else 0)]
    return [grad.new_empty(shape) for shape in (*inputs, *((0,) if t is None else t.shape for t in (a, b)))]


def _backward(
    grad: Tensor, lora_input: Tensor | None, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, backend: str, format: str, parts: list[Tensor], columns: int, apart: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """With `apart`, the adapter's input was not `x`, and has a gradient of its own."""
    dx, d_dropped, da, db = _allocate_gradients(grad, a, b, columns, apart)
    lora_input = grad.new_empty(0) if lora_input is None else lora_input.contiguous()
    saved = grad.contiguous(), lora_input, a, b, bounds, Frozen(format, parts)
    from_key(backend).grouped_matmul_backward(*saved, dx, d_dropped if apart else None, da, db)
    return dx, d_dropped, da, db


_forward_op = torch.library.custom_op("fnqlora::grouped", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fnqlora::grouped_backward", _backward, mutates_args=())
_forward_op.register_fake(lambda x, *rest: x.new_empty(x.shape[0], rest[-1]))
_backward_op.register_fake(lambda grad, x, a, b, *rest: tuple(_allocate_gradients(grad, a, b, *rest[-2:])))
_forward_op.register_vmap(custom.loop_over_batch(_forward_op))
_backward_op.register_vmap(custom.loop_over_batch(_backward_op))


def _save(
    ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, backend: str, format: str, parts: list[Tensor], width: int,
) -> None:  # fmt: skip
    """Backward works the adapter's first product out again, so that all can be saved before anything is computed."""
    ctx.backend, ctx.format, ctx.columns, ctx.apart = backend, format, x.shape[1], dropped is not None
    ctx.save_for_backward(None if a is None else dropped if ctx.apart else x, a, b, bounds, *parts)


def _gradients(ctx: Any, grad: Tensor) -> Any:
    lora_input, a, b, bounds, *parts = ctx.saved_tensors
    arguments = grad, lora_input, a, b, bounds, ctx.backend, ctx.format, parts, ctx.columns, ctx.apart
    dx, d_dropped, da, db = custom.in_backward(_backward_op if custom.traced(grad) else _backward, *arguments)
    lora = (None, None) if a is None else (da, db)
    return dx, d_dropped if ctx.apart else None, *lora, *[None] * 5


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, later: custom.Later, x: Tensor, *others: Any) -> Tensor:
        _save(ctx, x, *others)
        out = buffers.empty(x, x.shape[0], others[-1])
        custom.fill(later, _fill, out, x, *others[:-1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *_gradients(ctx, grad)


class _Opaque(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, dropped: Tensor | None, a: Tensor | None, b: Tensor | None,
        bounds: Tensor, backend: str, format: str, parts: list[Tensor], width: int,
    ) -> Tensor:  # fmt: skip
        return _forward_op(x, dropped, a, b, bounds, backend, format, parts, width)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _save(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gradients(ctx, grad)
