"""The processes that work together. They come with a placement, never from the environment."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from fnqlora.errors import UserError

T = TypeVar("T")


class Ranks:
    """One process, on its own. `sharding/world.py` has the kind that talks to others."""

    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def all_reduce_max(self, value: int) -> int:
        """It waits for no GPU, and is also a barrier."""
        return value

    def max_by_name(self, **values: int) -> dict[str, int]:
        return values

    def barrier(self) -> None:
        """Wait for the other ranks, and raise `Aborted` if one of them has called `abort` instead."""
        self.all_reduce_max(0)

    def abort(self, code: int) -> int:
        """Meet the others at their next barrier. Several may do so at once, and all learn the largest code."""
        return code

    def lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the collectives of work that may be aborted, so that no rank enters one alone."""
        return contextlib.nullcontext()

    def all_gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        return value

    def all_reduce_sum(self, tensors: list[Tensor]) -> list[Tensor]:
        """Float32 tensors summed over the ranks, in one collective."""
        return tensors


ALONE = Ranks()


def on_every_rank(ranks: Ranks, f: Callable[[], T]) -> list[T]:
    """Each rank's `f()`, which makes no collective. If one finds bad input, all raise that."""
    try:
        result: T | UserError = f()
    except UserError as error:
        result = error
    with ranks.lockstep():
        results = ranks.all_gather(result)
    for each in results:
        if isinstance(each, UserError):
            raise each
    return results  # type: ignore[return-value]
