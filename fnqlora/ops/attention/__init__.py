"""Causal attention over examples laid end to end. Its cost is the sum of their squared lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import fast
from fnqlora.ops.attention import capped, cpu, efficient, flash, tiled
from fnqlora.ops.attention.problem import Problem, describe
from fnqlora.ops.custom import in_backward, loop_over_batch, traced

# The fastest first. Each has `supports`, `forward` and `backward`. What none of them takes is `tiled`.
BACKENDS = {"C attention": cpu, "flash attention": flash, "efficient attention": efficient, "Triton attention": capped}


class Layout(NamedTuple):
    """Which keys each query sees.

    Example `e` has the queries `bounds[0, e]:bounds[0, e + 1]` and the keys
    `rows[bounds[1, e]:bounds[1, e + 1]]`, of which its queries are the last. It has more keys than queries
    when its beginning was computed for another example, or is in a cache.
    """

    host_bounds: Tensor  # (2, examples + 1) int32 on the CPU, so that reading it waits for no device
    bounds: Tensor  # the same on the device
    rows: Tensor  # as many as the queries only if every example's keys are its own queries


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int = 0, softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Attention of (tokens, heads, dim) tensors; `k` and `v` may have fewer heads.

    A query sees `window` keys, its own included, and scores are capped at `softcap`. 0 turns either off.
    `sinks` is a frozen score for each head, which joins every softmax and has no value.
    """
    if traced(q):
        return _Opaque.apply(q, k, v, *layout, scale, window, softcap, sinks)[0]
    return _Direct.apply(q, k, v, *layout, scale, window, softcap, sinks)


def _backend(q: Tensor, v: Tensor, problem: Problem) -> Any:
    fitting = (b for name, b in BACKENDS.items() if b.supports(q, v, problem) and fast.allowed(name, q.device))
    return next(fitting, tiled)


def _operands(q: Tensor, k: Tensor, v: Tensor, rows: Tensor) -> list[Tensor]:
    """With each example's keys together. The kernels take strides, so slices of one projection are not copied."""
    if rows.shape[0] != q.shape[0]:
        k, v = k.index_select(0, rows), v.index_select(0, rows)
    return [x if x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % 8 == 0 else x.contiguous() for x in (q, k, v)]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    scale: float, window: int, softcap: float, sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the scores' log-sum-exp as (heads, tokens)."""
    problem = describe(host_bounds, bounds, scale, window, softcap)
    out, lse = _backend(q, v, problem).forward(*_operands(q, k, v, rows), problem)
    if sinks is None:
        return out, lse
    # Backward needs no change: it works the weights out from this log-sum-exp, and their mean from this output.
    total = torch.logaddexp(lse, sinks.float()[:, None])
    return out.mul_((lse - total).exp().T[:, :, None]), total


def _backward(
    grad: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem = describe(host_bounds, bounds, scale, window, softcap)
    results = grad.contiguous(), out.contiguous(), lse.contiguous()
    dq, dk, dv = _backend(q, v, problem).backward(*results, *_operands(q, k, v, rows), problem)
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


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out, lse = _forward(*inputs)
        ctx.save_for_backward(out, lse, *inputs[:3])
        ctx.rest = inputs[3:-1]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *in_backward(_backward, grad, *ctx.saved_tensors, *ctx.rest), *[None] * 7


class _Opaque(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
        scale: float, window: int, softcap: float, sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        return _forward_op(q, k, v, host_bounds, bounds, rows, scale, window, softcap, sinks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:6])
        ctx.settings = inputs[6:-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        dq, dk, dv = in_backward(_backward_op, grad, *ctx.saved_tensors, *ctx.settings)
        return dq, dk, dv, None, None, None, None, None, None, None
