"""One request, as it goes through generation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnqlora.core import keys
from fnqlora.core.generation.sampling import Sampling
from fnqlora.models.vision import image

Allowed = Callable[[list[int]], np.ndarray]  # from the new tokens so far, a bool for each token that might be next
Ends = Callable[[list[int]], bool]  # from the new tokens so far, whether they are all


class Logprob(NamedTuple):
    """Of a new token, and of the likeliest in its place. They are the model's own, before any setting acts."""

    value: float
    likeliest: list[tuple[int, float]]


@dataclasses.dataclass(eq=False)
class Sequence:
    index: int  # with the key, it decides the draws
    prompt: np.ndarray
    max_new_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    allowed: Allowed | None = None
    ends: Ends | None = None
    alternatives: int | None = None  # With a number, each new token gets a `Logprob` that lists so many.
    images: tuple[image.Image, ...] = ()  # of the prompt
    pauses: bool = False  # whether it keeps its cache when it ends, until another follows it or it is cancelled
    follows: "Sequence | None" = None  # one that paused, with all of whose tokens the prompt begins
    inserted: int = 0  # the most tokens that those which follow it will be given, beside the new ones
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    new: list[int] = dataclasses.field(default_factory=list)
    slot: int = 1
    cells: list[int] = dataclasses.field(default_factory=list)  # of its tokens in the cache, and of some to come
    borrowed: int = 0  # how many of those were another sequence's first
    shift: int = 0  # what its images add to the positions of its new tokens

    @functools.cached_property
    def identity(self) -> np.ndarray:
        """Of the prompt. Sequences may share what those have in common."""
        return image.identity(self.prompt, self.images)

    @property
    def tokens(self) -> np.ndarray:
        return np.array([*self.prompt, *self.new]) if self.new else self.prompt

    @property
    def last_new(self) -> int:
        return self.new[-1] if self.new else 0

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.new)

    @property
    def longest(self) -> int:
        """The most tokens that it can come to, with all that follow it."""
        return len(self.prompt) + self.max_new_tokens + self.inserted

    @property
    def needs_logits(self) -> bool:
        """On the host, at every step."""
        return self.allowed is not None or self.alternatives is not None

    @functools.cached_property
    def words(self) -> list[int]:
        """Its own key."""
        return [0, 0] if self.sampling.key is None else keys.fold_in(self.sampling.key, self.index).tolist()
