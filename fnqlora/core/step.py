"""The training step: one pure function for every loss, device count and division of the work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import keys, loss_scaling, optim
from fnqlora.core.balancing import with_load_balancing
from fnqlora.core.batch import Batch
from fnqlora.core.checks import checked_batches
from fnqlora.core.gradients import accumulate, reduce
from fnqlora.core.losses import LossFn, cross_entropy
from fnqlora.core.update import update
from fnqlora.models.base import Base, ranks_of
from fnqlora.models.model import Model


class TrainState(NamedTuple):
    lora: TensorDict
    opt_state: Any
    step: Tensor  # how many steps have been taken
    key: Tensor  # constant: each step folds its number in


def init_state(lora: TensorDict, optimizer: optim.GradientTransformation, key: Tensor) -> TrainState:
    return TrainState(lora, optimizer.init(lora), torch.tensor(0), keys.check(key))


def train_step(
    model: Model,
    optimizer: optim.GradientTransformation,
    base: TensorDict | Base,
    state: TrainState,
    batches: Sequence[Batch],
    *,
    loss_fn: LossFn = cross_entropy,
    donate: bool = False,
) -> tuple[TrainState, dict[str, Tensor]]:
    """One optimizer step over this rank's micro-batches. The new state and the metrics are global.

    `loss_fn(model, base, lora, batch, key)` returns `(total, weight, aux)`. The loss is the sum of the
    totals over the sum of the weights. `aux` is a dict of further totals, which are added by name, are divided
    likewise, and join the metrics `loss`, `weight`, `tokens`, `target_tokens`, `grad_norm` and `skipped`. With
    `scale_by_learning_rate` or `adamw` there is `lr` too. If the adapter trains a router, the config's load-balancing
    loss is added, and is the metric `load_balancing` before it is weighted.

    If the loss, the gradient or the update is not finite, or there is no weight, the step is skipped: the
    adapter and the optimizer's state stay as they were. In float16, a gradient that overflows is first worked
    out again at a lower scale, which the metric `loss_scale` gives. Only that waits for the device.

    With `donate`, as in JAX, the step may write the new state over `state`, whose leaves are then empty. The numbers
    are the same, in far less memory. It has no effect with an optimizer of your own, or on a sharded adapter.
    """
    ranks, batches = ranks_of(base), checked_batches(batches)
    key = keys.fold_in(state.key, state.step)

    def gradient(model: Model) -> loss_scaling.Gradient:
        balanced = with_load_balancing(loss_fn, model, base, state.lora, batches, key)
        grads, totals = accumulate(balanced, model, base, state.lora, batches, key)
        return reduce(model, ranks, grads, totals)

    grads, metrics = loss_scaling.retrying(gradient, model)
    with ranks.lockstep():
        lora, opt_state, outcome = update(model, optimizer, state.lora, state.opt_state, grads, metrics, donate)
    return TrainState(lora, opt_state, state.step + 1, state.key), metrics | outcome
