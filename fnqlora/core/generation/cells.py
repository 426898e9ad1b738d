"""Which cells of the cache are in use. Sequences may share one, and cell 0 is the idle rows'."""

from collections.abc import Iterable


class Cells:
    def __init__(self) -> None:
        self._users = [1]  # by cell
        self._free: list[int] = []

    @property
    def extent(self) -> int:
        """How many the cache must have."""
        return len(self._users)

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free)

    def take(self, count: int) -> list[int]:
        cells = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for cell in cells:
            self._users[cell] = 1
        fresh = range(len(self._users), len(self._users) + count - len(cells))
        self._users += [1] * len(fresh)
        return [*cells, *fresh]

    def share(self, cells: Iterable[int]) -> None:
        for cell in cells:
            self._users[cell] += 1

    def release(self, cells: list[int]) -> None:
        for cell in reversed(cells):
            self._users[cell] -= 1
            if not self._users[cell]:
                self._free.append(cell)
