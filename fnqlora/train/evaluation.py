"""Scoring a dataset, in the loop and after it."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict

from fnqlora.core import step
from fnqlora.data import Dataset
from fnqlora.data.steps import Division
from fnqlora.models.model import Model
from fnqlora.train.objectives import Objective


def evaluate(
    model: Model, base: Any, lora: TensorDict | None, dataset: Dataset, objective: Objective, division: Division,
    at_once: int, advance: Callable[[int], None] = lambda count: None,
) -> dict[str, float]:  # fmt: skip
    """The loss and its `aux` values. `at_once` bounds the items in a pass: each gathers a shared prefix's keys."""
    sums: dict[str, Any] = {}
    for start in range(0, len(dataset), at_once):
        items = range(start, min(start + at_once, len(dataset)))
        own = step.totals(model, base, lora, objective.batches(dataset, items, division), objective.loss_fn)
        sums |= {name: sums.get(name, 0) + value.double() for name, value in own.items()}
        advance(len(items))
    return {name: float(value) for name, value in step.means(sums).items() if name not in step.COUNTS}
