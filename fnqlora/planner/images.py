"""The memory that images take: in the tower, and in a step's batches."""

import dataclasses
import functools
from typing import Any

import numpy as np

from fnqlora.models import families
from fnqlora.models.model import Model

_COPIES_OF_PIXELS = 3  # while the processor makes them


@dataclasses.dataclass(frozen=True, eq=False)
class Images:
    model: Model
    sizes: np.ndarray  # as `Workload.image_sizes`

    def encoding(self) -> dict[str, int]:
        """Before the first step, without a gradient."""
        return {"tower": self._weights, "activations": self._block + _COPIES_OF_PIXELS * 4 * self._largest}

    def in_a_pass(self, rows: int, items: int, on_the_host: bool, training: bool) -> dict[str, int]:
        """Over so many rows. The batches of two steps, of `items` each, lie on the host."""
        model, width = self.model, self.model.skeleton.head_shape[1] * self.model.dtype.itemsize
        layers = 1 + len(getattr(model.skeleton.config.vision_config, "deepstack_visual_indexes", ()))
        tokens, values = (2 * on_the_host * int(np.sort(self.sizes[:, i])[::-1][:items].sum()) for i in (1, 2))
        if not model.tower_targets:
            return {"images": (tokens + 2 * rows) * layers * width}
        patches = rows * float((self.sizes[:, 2] / self.sizes[:, 1]).max()) / self._values_of_a_patch
        kept = patches * (len(model.skeleton.tower.blocks) + 2) * self._width * model.dtype.itemsize
        return {"tower": self._weights, "images": 4 * values + int(kept + 2 * self._block if training else self._block)}

    @functools.cached_property
    def _weights(self) -> int:
        return sum(x.nbytes for x in self.model.skeleton.tower.shapes.values())

    @property
    def _largest(self) -> int:
        return int(self.sizes[:, 3].max())

    @property
    def _values_of_a_patch(self) -> int:
        return families.values_of_a_patch(self.model.skeleton.config)

    @property
    def _width(self) -> int:
        return min(each.in_features for each in self._linears)

    @functools.cached_property
    def _linears(self) -> list[Any]:
        """Of the tower's first block."""
        tower = self.model.skeleton.tower
        first = next(block for block in tower.blocks if not families.is_for_sound(block))
        return [linear for name, linear in tower.adaptable.items() if name.startswith(f"{first}.")]

    @property
    def _block(self) -> int:
        """What enters and leaves one block's linear layers, for the largest image."""
        each = sum(linear.in_features + linear.out_features for linear in self._linears) * self.model.dtype.itemsize
        return each * self._largest // self._values_of_a_patch
