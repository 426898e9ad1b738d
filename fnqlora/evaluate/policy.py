"""What is judged."""

from typing import Any, NamedTuple

from tensordict import TensorDict

from fnqlora.core.generation.limits import Room
from fnqlora.models.model import Model


class Policy(NamedTuple):
    """A model with its weights, and how far its run has come."""

    model: Model
    base: Any
    lora: TensorDict | None
    start: TensorDict | None = None  # the adapter that the run began with, unless that was a new one
    seed: int = 0
    step: int = 0  # how many have been taken
    steps: int = 0
    reserve: Room | None = None  # the cache that generation may keep from step to step
