"""Where things live, as data, and its pure resolver. Nothing here starts a process or imports torch."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Literal

from fnqlora.errors import UserError, require_at_most

REST = "rest"  # the unit of all that is outside the blocks and in no unit of its own


@dataclasses.dataclass(frozen=True)
class Placement:
    """How the base and the adapters are spread over the ranks. It changes results only by rounding."""

    shard: int | None = None
    """How many ranks share one copy of the base. 1 is plain data parallel. The default is all of them, but the
    command line takes 1 if the base fits on each device."""
    replicate: int | None = None
    """How many copies of the base there are. shard x replicate is the number of ranks."""
    adapters: Literal["replicate", "shard"] = "replicate"
    """Whether every rank keeps all of the adapters and the optimizer's state, or a part. Gradients are always whole."""
    cpu_offload: bool = False
    """Keep the base in host memory, and bring in a block at a time."""
    reshard_after_forward: bool = True
    """Free each block after its forward pass and gather it again for backward, as ZeRO-3 does. Without
    it, blocks stay gathered until the step ends, as in ZeRO-2: less traffic, more memory."""
    units: tuple[str, ...] = ()
    """Name patterns of modules outside the blocks, such as lm_head or '*embed*', that are gathered only
    while they are used. The others stay gathered throughout a step."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "units", (self.units,) if isinstance(self.units, str) else tuple(self.units))
        for name, count in ("shard", self.shard), ("replicate", self.replicate):
            if count is not None and count < 1:
                raise UserError(f"`{name}` is {count}. Pass a number of ranks, from 1 up.")
        require_at_most(2**20, shard=self.shard, replicate=self.replicate)
        if self.adapters not in ("replicate", "shard"):
            raise UserError(f"`adapters` is {self.adapters!r}. Pass replicate or shard.")

    def resolve(self, world_size: int) -> "Grid":
        """The spec for this many ranks, with nothing left open."""
        shard = self.shard or max(1, world_size // (self.replicate or 1))
        replicate = self.replicate or max(1, world_size // shard)
        if shard * replicate == world_size:
            return Grid(self, shard, replicate)
        if world_size == 1:
            raise UserError(
                f"This placement needs {shard * replicate} ranks, but there is one process. Start it with: "
                f"torchrun --nproc-per-node {shard * replicate} train.py ..."
            )
        sizes = [n for n in range(1, world_size + 1) if world_size % n == 0]
        fitting = "; ".join(f"`shard={n}, replicate={world_size // n}`" for n in sizes)
        raise UserError(f"shard {shard} x replicate {replicate} does not fit {world_size} ranks. These do: {fitting}.")


@dataclasses.dataclass(frozen=True)
class Grid:
    """A placement on a known number of ranks. Consecutive ranks share a copy of the base."""

    spec: Placement
    shard: int
    replicate: int

    @property
    def world_size(self) -> int:
        return self.shard * self.replicate

    @property
    def gathers(self) -> bool:
        """Whether weights have to be fetched before they are used."""
        return self.shard > 1 or self.spec.cpu_offload

    @property
    def shards_adapters(self) -> bool:
        return self.spec.adapters == "shard" and self.world_size > 1

    @property
    def idle(self) -> dict[str, str]:
        """A message for each field of the spec that has nothing to act on."""
        usual = Placement()
        idle = ["adapters"] * (self.world_size == 1) + ["reshard_after_forward", "units"] * (not self.gathers)
        cause = "on one device" if self.world_size == 1 else "while each rank keeps the whole base"
        changed = (name for name in idle if getattr(self.spec, name) != getattr(usual, name))
        return {name: f"`{name}` has no effect {cause}. Leave it out." for name in changed}

    def units(self, blocks: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
        """The gather unit of each module. `outer` maps a module to the owner of its weight: mostly itself."""
        separate: set[str] = set()
        for pattern in self.spec.units:
            matches = {o for name, o in outer.items() if _matches(name, pattern)}
            if not matches and not any(_matches(name, pattern) for name in blocks):
                raise UserError(
                    f"`units` {pattern!r} matches no module outside the blocks. Each block is a "
                    f"unit already, and adapters never are. Choose from: {', '.join(outer)}."
                )
            separate |= matches
        return {name: name for name in blocks} | {n: o if o in separate else REST for n, o in outer.items()}

    def __str__(self) -> str:
        if self.shard == 1:
            parts = ["one device" if self.replicate == 1 else f"data parallel over {self.replicate} ranks"]
        else:
            copies = f"{self.replicate} copies of the base, each" if self.replicate > 1 else "base"
            parts = [f"{copies} sharded over {self.shard} ranks"]
        if self.spec.cpu_offload:
            parts.append("base in host memory")
        if self.gathers:
            parts.append("blocks freed after use" if self.spec.reshard_after_forward else "blocks kept for the step")
            parts += [f"further units: {' '.join(self.spec.units)}"] if self.spec.units else []
        if self.world_size > 1:
            parts.append("adapters sharded" if self.shards_adapters else "adapters replicated")
        return ", ".join(parts)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")
