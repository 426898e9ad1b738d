"""The training step: one pure function for every loss, device count and division of the work."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import keys, optim, tree
from fnqlora.core.batch import Batch, pack
from fnqlora.core.losses import LossFn, cross_entropy
from fnqlora.core.model import Model, checked_lora
from fnqlora.core.placed import Base, as_base
from fnqlora.errors import UserError
from fnqlora.ops import dtensors

_METRICS = ("loss", "weight", "tokens", "target_tokens", "grad_norm", "skipped")


class TrainState(NamedTuple):
    lora: TensorDict
    opt_state: Any
    step: Tensor  # how many steps have been taken
    key: Tensor  # constant: each step folds its number in


def init_state(lora: TensorDict, optimizer: optim.GradientTransformation, key: Tensor) -> TrainState:
    return TrainState(lora, optimizer.init(lora), torch.tensor(0), keys.check(key))


def value_and_grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """`f`'s scalar value, and its gradient with respect to the first argument, a tree.

    With `has_aux`, `f` returns `(value, aux)` and the result is `((value, aux), grads)`. Unlike
    `torch.func.grad`, it works with rematerialisation, compilation and sharding. The gradients are this
    rank's own, and are full tensors even where the argument is sharded.
    """

    @functools.wraps(f)
    def wrapped(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, spec = tree.flatten(params)
        leaves = [x.detach().requires_grad_() for x in dtensors.gather(leaves)]
        with torch.enable_grad():
            result = f(spec.unflatten(leaves), *args, **kwargs)
        value = result[0] if has_aux and isinstance(result, tuple) else result
        if not isinstance(value, Tensor) or value.ndim or has_aux != isinstance(result, tuple):
            raise UserError("value_and_grad needs a scalar tensor, or with has_aux=True a (scalar, aux) pair.")
        if value.requires_grad:
            grads = [g.contiguous() for g in torch.autograd.grad(value, leaves, materialize_grads=True)]
        else:
            grads = [torch.zeros_like(x) for x in leaves]
        return tree.map(lambda x: x.detach() if isinstance(x, Tensor) else x, result), spec.unflatten(grads)

    return wrapped


def train_step(
    model: Model,
    optimizer: optim.GradientTransformation,
    base: TensorDict | Base,
    state: TrainState,
    batches: Sequence[Batch],
    *,
    loss_fn: LossFn = cross_entropy,
) -> tuple[TrainState, dict[str, Tensor]]:
    """One optimizer step over this rank's micro-batches. The new state and the metrics are global.

    `loss_fn(model, base, lora, batch, key)` returns `(total, weight, aux)`. The loss is the sum of the
    totals over the sum of the weights. `aux` is a dict of further totals, which are divided likewise and
    join the metrics `loss`, `weight`, `tokens`, `target_tokens`, `grad_norm` and `skipped`.

    If the loss, the gradient or the update is not finite, or there is no weight, the step is skipped: the
    adapter and the optimizer's state stay as they were.
    """
    ranks, key = as_base(base), keys.fold_in(state.key, state.step)
    lora = tree.nest(checked_lora(model, state.lora))

    def objective(lora: TensorDict, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        sums = _sums(model, batch, loss_fn(model, base, lora, batch, key))
        return sums["loss"], sums

    def contribution(batch: Batch) -> Any:
        (_, sums), grads = value_and_grad(objective, has_aux=True)(lora, batch)
        return sums, grads

    sums, grads = _add_up(ranks, batches, contribution)
    metrics = _means(sums)
    grads = optim.scale(grads, 1 / sums["weight"])
    metrics["grad_norm"] = optim.global_norm(grads)

    grads = tree.map(dtensors.place_like, grads, state.lora)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.lora)
    good = (metrics["loss"] + metrics["grad_norm"] + optim.global_norm(updates)).isfinite()
    metrics["skipped"] = ~good
    (new, old), spec = tree.flatten_together(
        (optim.apply_updates(state.lora, updates), opt_state), (state.lora, state.opt_state)
    )
    del grads, updates, opt_state  # so that each candidate below is freed as it is replaced
    for i, kept in enumerate(old):
        new[i] = _choose(good, new[i], kept)
    return TrainState(*spec.unflatten(new), state.step + 1, state.key), metrics  # type: ignore[call-arg]


@torch.no_grad()
def evaluate(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batches: Sequence[Batch], loss_fn: LossFn
) -> dict[str, Tensor]:
    """The metrics of a step, over all ranks' batches, without dropout or an update."""
    full = None if lora is None else tree.nest(checked_lora(model, lora))
    sums = _add_up(as_base(base), batches, lambda b: _sums(model, b, loss_fn(model, base, full, b, None)))
    return _means(sums)


def _add_up(ranks: Base, batches: Sequence[Batch], f: Callable[[Batch], Any]) -> Any:
    """The sum of the trees `f(batch)` over all ranks' batches, with one reduction."""
    totals: list[Tensor] = []
    with ranks.holding():
        for batch, real in _rounds(ranks, batches):
            values, spec = tree.flatten(f(batch))
            values = values if real else [torch.zeros_like(x) for x in values]
            totals = list(torch._foreach_add(totals, values)) if totals else values
            del values
    return spec.unflatten(ranks.sum(totals))


def _rounds(ranks: Base, batches: Sequence[Batch]) -> Iterator[tuple[Batch, bool]]:
    """The batches, then fillers whose results are dropped, so that every rank makes the same gathers."""
    if isinstance(batches, Batch):
        raise UserError("Expected a list of micro-batches. Pass [batch].")
    batches = list(batches)
    rounds = ranks.most(len(batches))
    if not rounds:
        raise UserError("The list of micro-batches is empty. Pass at least one.")
    yield from ((batch, True) for batch in batches)
    for _ in range(rounds - len(batches)):
        yield pack([[0, 0], [0, 0]], groups=[0, 0]), False


def _sums(model: Model, batch: Batch, result: Any) -> dict[str, Tensor]:
    if not (isinstance(result, tuple) and len(result) == 3):
        raise UserError("A loss_fn must return (total, weight, aux), where aux is a dict that may be empty.")
    total, weight, aux = result
    aux = {} if aux is None else tree.named(aux)
    if taken := aux.keys() & _METRICS:
        raise UserError(f"aux has the key {min(taken)!r}, which is a metric of the step. Rename it.")
    tokens = (batch.bounds[1].diff() * (batch.groups >= 0)).sum()
    sums = {"loss": total, "weight": weight, "tokens": tokens, "target_tokens": batch.target_weights.sum(), **aux}
    for name, value in sums.items():
        if (value := torch.as_tensor(value)).ndim:
            raise UserError(f"The loss_fn's {name} has the shape {tuple(value.shape)}. Sum it to a scalar.")
        sums[name] = value.float().to(model.device, non_blocking=True)
    return sums


def _means(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    counts = ("weight", "tokens", "target_tokens")
    return {name: value if name in counts else value / sums["weight"] for name, value in sums.items()}


def _choose(condition: Tensor, new: Any, old: Any) -> Any:
    """Choose on the device. Only a state that is kept on the host has to wait for the condition."""
    if condition.is_cpu or not isinstance(new, Tensor) or new.device != condition.device:
        return new if condition else old
    return dtensors.from_local(torch.where(condition, dtensors.local(new), dtensors.local(old)), new)
