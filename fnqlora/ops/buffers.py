"""Memory for operations' large results, which on a CPU is taken so that it can be used again.

torch asks for aligned memory. glibc needs some bytes to spare for that, so it cannot put a tensor in the hole that
one of the same size has left. With recomputed blocks, the heap would grow by most of each block's activations.
"""

import math

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**19  # elements
_ALIGNMENT = 64  # bytes


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(*shape)`, where nothing traces it."""
    if (count := math.prod(shape)) < _LARGE or not like.is_cpu:
        return like.new_empty(*shape)
    storage = torch.from_numpy(aligned_bytes(count * like.itemsize)).untyped_storage()
    return like.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload]


def aligned_bytes(size: int) -> np.ndarray:
    unaligned = np.empty(size + _ALIGNMENT, np.uint8)
    start = -unaligned.ctypes.data % _ALIGNMENT
    return unaligned[start : start + size]
