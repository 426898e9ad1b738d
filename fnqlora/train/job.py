"""All that one run is given, as values. `fit` makes it from its arguments, and the command line from flags."""

import dataclasses
from typing import Any

from tensordict import TensorDict

from fnqlora.core.optim import GradientTransformation
from fnqlora.data import Dataset
from fnqlora.evaluate.rewards import Reward
from fnqlora.models.model import Model
from fnqlora.runs.run import Request, Run
from fnqlora.sharding.spec import Grid, Placement
from fnqlora.train.config import FitConfig, OptimConfig
from fnqlora.train.objectives import Objective


@dataclasses.dataclass(frozen=True)
class Job:
    run: Run
    request: Request
    model: Model
    base: Any  # a tree, a `Base`, or an `UnreadBase`
    start: TensorDict | None  # the adapter to start from, unless that is a new one
    dataset: Dataset
    held_out: Dataset | None
    objective: Objective
    optimizer: GradientTransformation | OptimConfig
    config: FitConfig
    resume: bool
    metrics: tuple[Reward, ...] = ()
    callbacks: tuple[Any, ...] = ()

    @property
    def steps(self) -> int:
        return self.config.total_steps(len(self.dataset))

    @property
    def grid(self) -> Grid:
        return getattr(self.base, "grid", Placement().resolve(1))
