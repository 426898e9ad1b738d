"""The bytes that a frozen base takes in a placement."""

import dataclasses
import functools

from fnqlora.core import tree
from fnqlora.models.model import Model
from fnqlora.sharding.base import units_of
from fnqlora.sharding.spec import REST, Grid


@dataclasses.dataclass(frozen=True)
class BaseSizes:
    """On one rank."""

    model: Model
    grid: Grid
    on_gpu: bool

    @functools.cached_property
    def units(self) -> dict[str, int]:
        shapes = self.model.base_shapes
        return {u: tree.nbytes([shapes[n] for n in names]) for u, names in units_of(self.model, self.grid)[1].items()}

    @functools.cached_property
    def stored(self) -> int:
        """On the device."""
        model, in_units = self.model, sum(self.units.values())
        kept = tree.nbytes({n: x for n, x in model.base_shapes.items() if not (self.on_gpu and n in model.host_leaves)})
        share = 0 if self.on_gpu and self.grid.spec.cpu_offload else in_units // self.grid.shard
        return kept - in_units + share

    @functools.cached_property
    def gathered(self) -> int:
        """The most at one time."""
        if not (units := dict(self.units)):
            return 0
        rest, copies = units.pop(REST, 0), 2 if self.grid.shard > 1 else 1  # FSDP copies out of a buffer
        block = max(units.get(site.name, 0) for site in self.model.skeleton.blocks)
        passing = max(copies * max(units.values()), (1 + copies) * block)
        return rest + (passing if self.grid.spec.reshard_after_forward else sum(units.values()) + block)

    @property
    def offloaded(self) -> int:
        return sum(self.units.values()) // self.grid.shard if self.grid.spec.cpu_offload else 0

    @property
    def embedding_on_host(self) -> int:
        return tree.nbytes([self.model.base_shapes[name] for name in self.model.host_leaves])

    @property
    def loading(self) -> int:
        """Each weight is read whole."""
        return max(x.nbytes for x in self.model.skeleton.shapes.values())

    def traffic(self, passes: int, backward: bool) -> int:
        """What is gathered in a step."""
        blocks = {site.name for site in self.model.skeleton.blocks}
        freed = (unit for unit in self.units if unit != REST and self.grid.spec.reshard_after_forward)
        times = {unit: passes * (1 + (backward and unit in blocks)) for unit in freed}
        return sum(size * times.get(unit, 1) for unit, size in self.units.items())
