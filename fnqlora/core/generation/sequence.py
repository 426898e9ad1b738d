"""One request, as it goes through generation."""

import dataclasses
import functools

import numpy as np

from fnqlora.core import keys
from fnqlora.core.generation.sampling import Sampling


@dataclasses.dataclass(eq=False)
class Sequence:
    index: int  # with the key, it decides the draws
    prompt: np.ndarray
    max_new_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    new: list[int] = dataclasses.field(default_factory=list)
    slot: int = 1
    cells: list[int] = dataclasses.field(default_factory=list)  # of its tokens in the cache, and of some to come
    borrowed: int = 0  # how many of those were another sequence's first

    @property
    def tokens(self) -> np.ndarray:
        return np.array([*self.prompt, *self.new]) if self.new else self.prompt

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.new)

    @functools.cached_property
    def words(self) -> list[int]:
        """Its own key."""
        return [0, 0] if self.sampling.key is None else keys.fold_in(self.sampling.key, self.index).tolist()
