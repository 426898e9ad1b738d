"""Causal attention over examples laid end to end. Its cost is the sum of their squared lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import attention_flash, attention_tiled
from fnqlora.ops.custom import in_backward, loop_over_batch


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
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int = 0, softcap: float = 0.0
) -> Tensor:
    """Attention of (tokens, heads, dim) tensors; `k` and `v` may have fewer heads.

    A query sees `window` keys, its own included, and scores are capped at `softcap`. 0 turns either off.
    """
    return _Attention.apply(q, k, v, *layout, scale, window, softcap)[0]


@torch.library.custom_op("fnqlora::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the scores' log-sum-exp as (heads, tokens)."""
    if len(rows) != len(q):
        k, v = k.index_select(0, rows), v.index_select(0, rows)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if attention_flash.supports(q, v, softcap):
        return attention_flash.forward(q, k, v, host_bounds, bounds, scale, window)
    return attention_tiled.forward(q, k, v, host_bounds, scale, window, softcap)


@torch.library.custom_op("fnqlora::attention_backward", mutates_args=())
def _backward(
    grad: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
    scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    keys, values = (k, v) if len(rows) == len(q) else (k.index_select(0, rows), v.index_select(0, rows))
    tensors = [t.contiguous() for t in (grad, out, lse, q, keys, values)]
    if attention_flash.supports(q, v, softcap):
        dq, dk, dv = attention_flash.backward(tensors, host_bounds, bounds, scale, window)
    else:
        dq, dk, dv = attention_tiled.backward(tensors, host_bounds, scale, window, softcap)
    if len(rows) != len(q):  # a shared key sums its gradient over the examples, in float32
        dk = k.new_zeros(k.shape, dtype=torch.float32).index_add_(0, rows, dk.float())
        dv = v.new_zeros(v.shape, dtype=torch.float32).index_add_(0, rows, dv.float())
    return dq, dk.to(k.dtype), dv.to(v.dtype)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


_backward.register_fake(lambda *args: tuple(t.new_empty(t.shape) for t in args[3:6]))
_forward.register_vmap(loop_over_batch(_forward))
_backward.register_vmap(loop_over_batch(_backward))


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, rows: Tensor,
        scale: float, window: int, softcap: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        return _forward(q, k, v, host_bounds, bounds, rows, scale, window, softcap)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:6])
        ctx.settings = inputs[6:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        dq, dk, dv = in_backward(_backward, grad, *ctx.saved_tensors, *ctx.settings)
        return dq, dk, dv, None, None, None, None, None, None
