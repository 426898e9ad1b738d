"""What a block does between its matmuls, each in one pass over a row: RMS norm, the MLP's gate, RoPE and dropout.

Each function states its formula, which is the portable path and what `torch.func` and `torch.compile` see.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops import buffers, custom, hashing
from fnqlora.ops.backend import Backend

# Both activations are z * sigmoid(linear * z + cubic * z^3).
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


def rms_norm(backend: Backend, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (weight + offset)` along the last axis, for a frozen weight."""
    if _fused(backend, "norm", x, weight):
        return custom.apply(_Norm, backend, x.contiguous(), weight.contiguous(), float(eps), float(offset))
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)).to(x.dtype)


def gate(backend: Backend, x: Tensor, activation: str) -> Tensor:
    """`activation(first half) * second half` along the last axis."""
    if _fused(backend, "gate", x):
        return custom.apply(_Gate, backend, x.contiguous(), *ACTIVATIONS[activation])
    z, up = x.chunk(2, -1)
    functional = torch.nn.functional
    return (functional.silu(z) if activation == "silu" else functional.gelu(z, approximate="tanh")) * up


def rope(backend: Backend, x: Tensor, cos: Tensor, sin: Tensor, turned: int) -> Tensor:
    """Rotate the first `turned` heads of (tokens, heads, dim).

    The tables are transformers': (tokens, width) with equal halves. They may be narrower than a head.
    """
    if _fused(backend, "rope", x, cos, sin):
        return custom.apply(_Rope, backend, x.contiguous(), cos.contiguous(), sin.contiguous(), turned)
    half = cos.shape[1] // 2
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    first, second, rest = x[:, :turned].split([half, half, x.shape[2] - 2 * half], 2)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)
    return torch.cat([rotated, x[:, turned:]], 1)


def dropout(backend: Backend, x: Tensor, seeds: Tensor, rate: float) -> Tensor:
    """A copy of (tokens, features) for each row of `seeds`, which is (copies, tokens), each with its own mask."""
    if _fused(backend, "dropout", x):
        return _Dropout.apply(backend, x.contiguous(), seeds.contiguous(), rate)
    return hashing.dropout(x, seeds, rate)


def dropout_backward(backend: Backend, grad: Tensor, seeds: Tensor, rate: float) -> Tensor:
    """The gradient of `dropout`'s `x`."""
    if not _fused(backend, "dropout", grad):
        return hashing.dropout(grad, seeds, rate).sum(0)
    out = grad.new_empty(grad.shape[1:])
    args = grad.contiguous(), seeds.contiguous(), out, *_draw(out, seeds, rate)
    backend.launch_rowwise("dropout_backward", len(out), *args)
    return out


def _fused(backend: Backend, kernel: str, x: Tensor, *others: Tensor) -> bool:
    if custom.traced(x) or not backend.fuses(kernel, x.dtype):
        return False
    return all(custom.plain(other) and other.dtype == x.dtype and other.device == x.device for other in others)


def _draw(x: Tensor, seeds: Tensor, rate: float) -> tuple[int, int, int, float]:
    return x.shape[1], seeds.shape[0], hashing.threshold(rate), 1 / (1 - rate)


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        out = buffers.empty(x, *x.shape)
        ctx.save_for_backward(x, weight)
        ctx.backend, ctx.settings = backend, (x.shape[-1], eps, offset)
        backend.launch_rowwise("norm", _rows(x), x, weight, out, *ctx.settings)
        return out

    @staticmethod
    @custom.first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        out = buffers.empty(x, *x.shape)
        ctx.backend.launch_rowwise("norm_backward", _rows(x), grad.contiguous(), x, weight, out, *ctx.settings)
        return None, out, None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, linear: float, cubic: float) -> Tensor:
        out = buffers.empty(x, *x.shape[:-1], x.shape[-1] // 2)
        ctx.save_for_backward(x)
        ctx.backend, ctx.settings = backend, (out.shape[-1], linear, cubic)
        backend.launch_rowwise("gate", _rows(x), x, out, *ctx.settings)
        return out

    @staticmethod
    @custom.first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        out = buffers.empty(x, *x.shape)
        ctx.backend.launch_rowwise("gate_backward", _rows(x), grad.contiguous(), x, out, *ctx.settings)
        return None, out, None, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, cos: Tensor, sin: Tensor, turned: int) -> Tensor:
        out, (tokens, heads, dim) = buffers.empty(x, *x.shape), x.shape
        ctx.save_for_backward(cos, sin)
        ctx.backend, ctx.sizes = backend, (heads, turned, dim, cos.shape[1] // 2)
        backend.launch_rowwise("rope", tokens, x, cos, sin, out, *ctx.sizes, 1.0)
        return out

    @staticmethod
    @custom.first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        out = buffers.empty(grad, *grad.shape)
        ctx.backend.launch_rowwise("rope", grad.shape[0], grad.contiguous(), *ctx.saved_tensors, out, *ctx.sizes, -1.0)
        return None, out, None, None, None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, seeds: Tensor, rate: float) -> Tensor:
        out = buffers.empty(x, seeds.shape[0], *x.shape)
        ctx.save_for_backward(seeds)
        ctx.backend, ctx.rate = backend, rate
        backend.launch_rowwise("dropout", x.shape[0], x, seeds, out, *_draw(x, seeds, rate))
        return out

    @staticmethod
    @custom.first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, dropout_backward(ctx.backend, grad, ctx.saved_tensors[0], ctx.rate), None, None
