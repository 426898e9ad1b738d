"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), over all the tokens of a step.

    experts * sum over them of (the share of tokens that chose it) * (the mean probability that it was given)

Only the second factor has a gradient, and it is a sum over tokens. So once the first is known for the whole step, each
micro-batch adds its own part. Unless the step is one micro-batch, finding that takes a forward pass of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import gradients
from fnqlora.core.batch import Batch
from fnqlora.core.losses import LossFn, Totals
from fnqlora.models import routers
from fnqlora.models.base import Base, ranks_of
from fnqlora.models.model import Model

METRIC = "load_balancing"


class _Step(NamedTuple):
    weight: Tensor  # by which its totals will be divided
    rows: Tensor
    chosen: Tensor


def with_load_balancing(
    loss_fn: LossFn, model: Model, base: TensorDict | Base, lora: TensorDict, batches: Sequence[Batch], key: Tensor
) -> LossFn:
    """For these batches. It is `loss_fn` itself unless the model has that loss."""
    if not model.load_balancing:
        return loss_fn
    log = routers.Log()
    watched = dataclasses.replace(model, router_log=log)

    def with_its_load(base: Any, lora: TensorDict, batch: Batch) -> tuple[Totals, routers.Load | None]:
        with torch.enable_grad():
            return gradients.checked(loss_fn(watched, base, lora, batch, key)), log.take()

    def counting(_model: Model, base: Any, lora: TensorDict, batch: Batch, _key: Tensor | None) -> Totals:
        """Totals are scalars, so each expert's count has a name."""
        (_, weight, _), load = with_its_load(base, lora, batch)
        counts = {} if load is None else {"rows": load.rows} | {f"{i:06}": x for i, x in enumerate(load.chosen)}
        return torch.zeros(()), weight, counts

    step = None
    if len(batches) > 1 or ranks_of(base).size > 1:
        sums = gradients.evaluate(counting, model, base, lora, batches)
        if "rows" not in sums:
            return loss_fn
        chosen = torch.stack([sums[name] for name in sorted(sums) if name.isdigit()])
        step = _Step(sums["weight"], sums["rows"], chosen)

    def balanced(_model: Model, base: Any, lora: TensorDict, batch: Batch, _key: Tensor | None) -> Totals:
        (total, weight, aux), load = with_its_load(base, lora, batch)
        if load is None:
            return total, weight, aux
        whole = step or _Step(torch.as_tensor(weight).detach(), load.rows, load.chosen)
        part = len(whole.chosen) * (whole.chosen / whole.rows * load.probabilities / whole.rows).sum() * whole.weight
        return total + model.load_balancing * part, weight, aux | {METRIC: part.detach()}

    return balanced
