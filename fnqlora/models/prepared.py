"""Projections that are ready for the many small passes of a generation, and that a recording can hold on to."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops import linear
from fnqlora.ops.backend import Backend

Derived = list[Tensor | None]


class Prepared:
    """What they derive from an adapter stays at its address, and `refresh` writes a new adapter's values there."""

    def __init__(self) -> None:
        # The kernels for few rows sum in an order of their own. So the kind of pass chooses them, and not the number
        # of rows, or a sequence's tokens would depend on its neighbours.
        self.one_token_each = True
        self.products: dict[Hashable, Callable[..., Tensor]] = {}
        self._derived: dict[Hashable, tuple[Callable[[], Derived], Derived]] = {}

    def derived(self, key: Hashable, derive: Callable[[], Derived]) -> Derived:
        if key not in self._derived:
            self._derived[key] = derive, [None if x is None else own_copy(x) for x in derive()]
        return self._derived[key][1]

    def refresh(self) -> None:
        for derive, targets in self._derived.values():
            for target, source in zip(targets, derive(), strict=True):
                if target is not None and source is not None:
                    target.copy_(source)

    def projection(
        self, key: Hashable, backend: Backend, read: Callable[[], tuple[list[Any], list[linear.Layer]]],
        columns: int, dtype: torch.dtype,
    ) -> Callable[[Tensor], Tensor]:  # fmt: skip
        """For linear layers that share their input. `read` gives each one's tensors by name, and its `Layer`."""

        def derive() -> Derived:
            tensors, layers = read()
            biases, magnitudes = ([each.get(name) for each in tensors] for name in ("bias", "lora_magnitude"))
            scaled = any(magnitude is not None for magnitude in magnitudes)
            gain = torch.cat(linear.dora_gains(backend, layers, magnitudes, dtype)) if scaled else None
            return [gain, None if biases[0] is None else torch.cat(biases), *linear.join_adapters(layers)]

        gain, bias, *adapters = self.derived(key, derive)
        weights: Sequence[Any] = [layer[:2] for layer in read()[1]]
        product = linear.prepare(backend, weights, columns, dtype, *adapters)

        def finished(x: Tensor) -> Tensor:
            y = product(x)
            y = y if gain is None else torch.addcmul(y, y, gain)
            return y if bias is None else y + bias

        return product if gain is None and bias is None else finished


def own_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
