"""Packed attention on CUDA: one call of torch's variable-length FlashAttention kernel.

These are the operators behind `torch.nn.attention.varlen.varlen_attn`, which `torch.func` refuses. With
more keys than queries the kernel aligns the causal mask at the last key, as `Layout` needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def supports(q: Tensor, v: Tensor, softcap: float) -> bool:
    dim = q.shape[2]
    if not q.is_cuda or q.dtype == torch.float32 or softcap or dim % 8 or dim != v.shape[2]:
        return False
    return (
        dim <= 256
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, host_bounds: Tensor, bounds: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *_lengths(host_bounds, bounds), 0.0, True, False, **_options(scale, window)
    )
    return out, lse


def backward(
    tensors: Sequence[Tensor], host_bounds: Tensor, bounds: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    grad, out, lse, q, k, v = tensors
    rng, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # read only with dropout
    lengths, options = _lengths(host_bounds, bounds), _options(scale, window)
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, *lengths, 0.0, True, rng, unused, **options
    )


def _lengths(host_bounds: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """The bounds of the examples that are not empty padding, and their longest queries and keys."""
    lengths = host_bounds.diff()
    count = int(lengths[0].count_nonzero()) + 1
    # A longest query of 1 would select a decoding kernel whose log-sum-exp has another layout.
    queries, keys = lengths.amax(1).clamp(min=2).tolist()
    return bounds[0, :count].contiguous(), bounds[1, :count].contiguous(), queries, keys


def _options(scale: float, window: int) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}
