"""Causal attention over examples laid end to end. Its cost is the sum of their squared lengths."""

import functools
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops.backend import PORTABLE, Backend, from_key
from fnqlora.ops.custom import in_backward, loop_over_batch, traced
from fnqlora.ops.packing import Ahead, Layout, Pages, describe


def attention(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int = 0,
    softcap: float = 0.0, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attention of (tokens, heads, dim) tensors; `k` and `v` may have fewer heads.

    A query sees `window` keys, its own included, and scores are capped at `softcap`. 0 turns either off.
    `sinks` is a frozen score for each head, which joins every softmax and has no value.
    """
    inputs = q, k, v, *layout[:3], backend.key, scale, window, softcap, sinks
    ahead = None if layout.ahead is None or (layout.ahead.only_sliding and not window) else layout.ahead
    return _Opaque.apply(*inputs)[0] if traced(q) and ahead is None else _Direct.apply(ahead, *inputs)


def cached_attention(
    backend: Backend, q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int = 0,
    softcap: float = 0.0, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The same for one new token of each sequence, without a gradient. The cache is (cells, key heads, dim)."""
    backend = PORTABLE if traced(q) or not q.dtype == keys.dtype == values.dtype else backend
    q, sinks = q if q.stride()[1:] == (q.shape[2], 1) else q.contiguous(), None if sinks is None else sinks.float()
    return backend.cached_attention(q, keys, values, pages, float(scale), window, float(softcap), sinks)


def _operands(q: Tensor, k: Tensor, v: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With each example's keys together. The kernels take strides, so slices of one projection are not copied."""
    if rows.shape[0] != q.shape[0]:
        k, v = k.index_select(0, rows), v.index_select(0, rows)
    q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % 8 == 0 else x.contiguous() for x in (q, k, v))
    return q, k, v


def _forward(
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    backend: str, scale: float, window: int, softcap: float, sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the scores' log-sum-exp as (heads, tokens)."""
    problem = describe(host_bounds, bounds, scale, window, softcap)
    out, lse = from_key(backend).attention(*_operands(q, k, v, rows), problem)
    if sinks is None:
        return out, lse
    # Backward needs no change: it works the weights out from this log-sum-exp, and their mean from this output.
    total = torch.logaddexp(lse, sinks.float()[:, None])
    return out.mul_((lse - total).exp().T[:, :, None]), total


def _backward(
    grad: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    backend: str, scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem = describe(host_bounds, bounds, scale, window, softcap)
    results = grad.contiguous(), out.contiguous(), lse.contiguous()
    dq, dk, dv = from_key(backend).attention_backward(*results, *_operands(q, k, v, rows), problem)
    if rows.shape[0] != q.shape[0]:  # a shared key sums its gradient over the examples, in float32
        dk = k.new_zeros(k.shape, dtype=torch.float32).index_add_(0, rows, dk.float())
        dv = v.new_zeros(v.shape, dtype=torch.float32).index_add_(0, rows, dv.float())
    return dq.contiguous(), dk.to(k.dtype).contiguous(), dv.to(v.dtype).contiguous()


_forward_op = torch.library.custom_op("fnqlora::attention", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fnqlora::attention_backward", _backward, mutates_args=())


@_forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


_backward_op.register_fake(lambda *args: tuple(t.new_empty(t.shape) for t in args[3:6]))
_forward_op.register_vmap(loop_over_batch(_forward_op))
_backward_op.register_vmap(loop_over_batch(_backward_op))


def _look_ahead(ahead: Ahead, out: Tensor, lse: Tensor, *inputs: Any) -> None:
    """Merge the later keys' part into the output and the log-sum-exp, from which backward works both parts out."""
    operands, _ = _of_the_runs(ahead, *inputs)
    later, later_lse = _forward(*operands, None)  # type: ignore[call-arg]
    earlier_lse = lse[:, ahead.queries]
    total = torch.logaddexp(earlier_lse, later_lse)
    shares = [(part - total).exp().T[:, :, None] for part in (earlier_lse, later_lse)]
    out[ahead.queries] = (out[ahead.queries] * shares[0] + later * shares[1]).to(out.dtype)
    lse[:, ahead.queries] = total


def _look_ahead_backward(ahead: Ahead, grad: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    grads, (operands, keys) = _backward(grad, out, lse, *inputs), _of_the_runs(ahead, *inputs)
    later = _backward(grad[ahead.queries], out[ahead.queries], lse[:, ahead.queries], *operands)
    return [x.index_add(0, rows, more) for x, rows, more in zip(grads, (ahead.queries, keys, keys), later, strict=True)]


def _of_the_runs(ahead: Ahead, *inputs: Any) -> tuple[tuple[Any, ...], Tensor]:
    """The arguments for the attention that looks ahead, which no window limits. Then the rows of its keys."""
    q, k, v, _, _, rows, backend, scale, _, softcap = inputs[:10]
    keys = rows[ahead.keys]
    return (q[ahead.queries], k[keys], v[keys], ahead.host_bounds, ahead.bounds, keys, backend, scale, 0, softcap), keys


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ahead: Ahead | None, *inputs: Any) -> Tensor:
        out, lse = _forward(*inputs)
        if ahead is not None:
            _look_ahead(ahead, out, lse, *inputs)
        ctx.save_for_backward(out, lse, *inputs[:3])
        ctx.backward_of = _backward if ahead is None else functools.partial(_look_ahead_backward, ahead)
        ctx.rest = inputs[3:-1]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *in_backward(ctx.backward_of, grad, *ctx.saved_tensors, *ctx.rest), *[None] * 8


class _Opaque(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
        backend: str, scale: float, window: int, softcap: float, sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        return _forward_op(q, k, v, host_bounds, bounds, rows, backend, scale, window, softcap, sinks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:6])
        ctx.settings = inputs[6:-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        dq, dk, dv = in_backward(_backward_op, grad, *ctx.saved_tensors, *ctx.settings)
        return dq, dk, dv, *[None] * 8
