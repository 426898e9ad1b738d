"""A place for one thing that is costly to make, such as generation's recordings, from one call to the next."""

import weakref
from typing import Any


class Spare:
    """A copy of a model starts with an empty one."""

    def __init__(self) -> None:
        self._kept: list[tuple[Any, Any, weakref.ref[Any]]] = []  # Only atomic operations change it.

    def take(self, key: Any) -> Any:
        """What was put under an equal key, or else None. Afterwards it is empty."""
        try:
            kept_key, value, _ = self._kept.pop()
        except IndexError:
            return None
        return value if kept_key == key else None

    def put(self, key: Any, value: Any, owner: Any) -> None:
        """The value goes when `owner` does, so it must not refer to that."""
        self._kept[:] = [(key, value, weakref.ref(owner, lambda _: self.clear()))]

    def clear(self) -> None:
        self._kept.clear()

    def __reduce__(self) -> Any:
        return Spare, ()
