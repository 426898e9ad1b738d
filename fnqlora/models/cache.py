"""What generation remembers on the device: keys and values by cell, and recurrent states by slot.

A sequence has a slot while it is being generated, and a cell for each token. Sequences may share cells.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from fnqlora.ops.attention import attention, cached_attention
from fnqlora.ops.backend import Backend
from fnqlora.ops.packing import Layout, Pages

Stored = dict[nn.Module, list[Tensor]]


@dataclasses.dataclass
class Cache:
    cells: Tensor  # of this pass's rows
    slots: Tensor  # of its sequences
    cell_count: int = 0  # how many there must be room for
    slot_count: int = 0
    pages: Pages | None = None  # when the pass adds one token to each sequence
    borrows: bool = False  # whether the pass's layout lists cells, as it takes a prefix from an earlier pass
    recurrent: Stored = dataclasses.field(default_factory=dict)
    _keys: Stored = dataclasses.field(default_factory=dict)  # and values

    def attend(
        self, module: nn.Module, backend: Backend, q: Tensor, k: Tensor, v: Tensor, layout: Layout, *settings: Any
    ) -> Tensor:
        """`attention`, with the new keys and values written into their cells."""
        keys, values = _write(self._keys, module, self.cells, self.cell_count, k, v)
        if self.pages is not None:
            return cached_attention(backend, q, keys, values, self.pages, *settings)
        return attention(backend, q, *((keys, values) if self.borrows else (k, v)), layout, *settings)

    def states(self, module: nn.Module) -> list[Tensor]:
        return [x[self.slots] for x in self.recurrent[module]]

    def keep_states(self, module: nn.Module, *states: Tensor) -> None:
        _write(self.recurrent, module, self.slots, self.slot_count, *states)


def _write(stored: Stored, module: nn.Module, index: Tensor, count: int, *new: Tensor) -> list[Tensor]:
    """The module's tensors move only to grow. Cell 0 and slot 0 are the idle rows', and begin as zeros."""
    tensors = stored.get(module)
    if tensors is None or tensors[0].shape[0] < count:
        grown = [x.new_empty(count, *x.shape[1:]) for x in new]
        for target, old in zip(grown, tensors or [x.new_zeros(1, *x.shape[1:]) for x in new], strict=True):
            target[: len(old)] = old
        tensors = stored[module] = grown
    return [target.index_copy_(0, index, x) for target, x in zip(tensors, new, strict=True)]
