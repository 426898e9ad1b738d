"""What generation remembers on the device: keys and values by slot, and recurrent states by seat.

A sequence has a seat while it is being generated, and a slot for each token. Sequences may share slots.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from fnqlora.ops.attention import Layout, attention, cached


@dataclasses.dataclass
class Cache:
    slots: Tensor  # of this pass's rows
    seats: Tensor  # of its sequences
    slot_count: int = 0  # how many there must be room for
    seat_count: int = 0
    pages: cached.Pages | None = None  # when the pass adds one token to each sequence
    borrows: bool = False  # whether the pass's layout lists slots, as it takes a prefix from an earlier pass
    _tensors: dict[nn.Module, list[Tensor]] = dataclasses.field(default_factory=dict)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, layout: Layout, *settings: Any) -> Tensor:
        """`attention`, with the new keys and values written into their slots."""
        keys, values = self._write(module, self.slots, self.slot_count, k, v)
        if self.pages is not None:
            return cached.attention(q, keys, values, self.pages, *settings)
        return attention(q, *((keys, values) if self.borrows else (k, v)), layout, *settings)

    def states(self, module: nn.Module) -> list[Tensor]:
        return [x[self.seats] for x in self._tensors[module]]

    def keep_states(self, module: nn.Module, *states: Tensor) -> None:
        self._write(module, self.seats, self.seat_count, *states)

    def _write(self, module: nn.Module, index: Tensor, count: int, *new: Tensor) -> list[Tensor]:
        stored = self._tensors.get(module)
        if stored is None or stored[0].shape[0] < count:
            grown = [x.new_empty(count, *x.shape[1:]) for x in new]
            for target, old in zip(grown, stored or (), strict=False):
                target[: len(old)] = old
            stored = self._tensors[module] = grown
        return [target.index_copy_(0, index, x) for target, x in zip(stored, new, strict=True)]
