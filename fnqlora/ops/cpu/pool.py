"""The memory that recordings work in. It stays where it is, and is handed out again when its tensor has gone."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fnqlora.ops import buffers


class Pool:
    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._free: list[int] = []

    def empty_like(self, like: Tensor) -> Tensor:
        """With the same strides."""
        size = like.itemsize * (1 + sum((n - 1) * stride for n, stride in zip(like.shape, like.stride(), strict=True)))
        address = self._take(size)
        loan = self._blocks[address][:]  # The storage keeps this view alive.
        weakref.finalize(loan, self._free.append, address)
        return _over(loan, like.dtype, 0, like.shape, like.stride())

    def unclaimed(self, x: Tensor) -> Tensor:
        """The same memory, in a tensor that does not keep it from being handed out again."""
        block = self._blocks.get(x.untyped_storage().data_ptr())
        return x if block is None else _over(block, x.dtype, int(x.storage_offset()), x.shape, x.stride())

    def _take(self, size: int) -> int:
        """The smallest free block that is large enough, or a new one."""
        if fitting := [address for address in self._free if len(self._blocks[address]) >= size]:
            self._free.remove(best := min(fitting, key=lambda address: len(self._blocks[address])))
            return best
        block = buffers.aligned_bytes(size)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data


def _over(memory: np.ndarray, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    storage = torch.from_numpy(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)  # type: ignore[call-overload]
