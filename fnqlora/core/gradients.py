"""Gradients of trees, and the sums of a loss over micro-batches and ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import flat, optim, tree
from fnqlora.core.batch import Batch, pack
from fnqlora.core.forward import to_device
from fnqlora.core.losses import LossFn, Totals
from fnqlora.errors import UserError
from fnqlora.models.base import Base, ranks_of
from fnqlora.models.model import Model
from fnqlora.ops import dtensors
from fnqlora.ops.ranks import Ranks

COUNTS = ("weight", "tokens", "target_tokens")  # the metrics that are sums, not means
_METRICS = ("loss", *COUNTS, "grad_norm", "skipped", "lr")

Scalars = dict[str, Tensor]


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
        grads = [g.contiguous() for g in _grad(value, leaves)]
        return tree.map(lambda x: x.detach() if isinstance(x, Tensor) else x, result), spec.unflatten(grads)

    return wrapped


def accumulate(
    loss_fn: LossFn, model: Model, base: TensorDict | Base, lora: TensorDict, batches: Sequence[Batch], key: Tensor
) -> tuple[flat.Flat, Scalars]:
    """This rank's totals and their gradient. That adds up in the buckets' `grad`, so there is never a second one."""
    with ranks_of(base).lockstep():
        joined = flat.joined(model, lora, detached=True)
    params, lora = {name: x.requires_grad_() for name, x in joined.tensors.items()}, joined.as_tree()

    def forward_and_backward(batch: Batch, real: bool) -> Scalars:
        with torch.enable_grad():
            totals = _totals(model, batch, loss_fn(model, base, lora, batch, key))
        if not real:
            _grad(totals["loss"], list(params.values()))
        elif totals["loss"].requires_grad:
            totals["loss"].backward(inputs=list(params.values()))
        return {name: value.detach() for name, value in totals.items()}

    totals = _sum_over_batches(model, base, batches, forward_and_backward)
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in params.items()}, totals


def reduce(model: Model, ranks: Ranks, grads: flat.Flat, totals: Scalars) -> tuple[flat.Flat, Scalars]:
    """The gradient and the metrics of the whole step: summed over the ranks, and divided by its weight."""
    totals, summed = _sum_over_ranks(model, ranks, totals, list(grads.values()))
    compat.foreach_mul_(summed, 1 / totals["weight"])
    grads = dict(zip(grads, summed, strict=True))
    return grads, means(totals) | {"grad_norm": optim.global_norm(grads)}


@torch.no_grad()
def evaluate(
    loss_fn: LossFn, model: Model, base: TensorDict | Base, lora: TensorDict | None, batches: Sequence[Batch]
) -> Scalars:
    """The totals of all ranks' batches, without dropout or a gradient."""
    with ranks_of(base).lockstep():
        full = None if lora is None else flat.joined(model, lora).as_tree()

    def forward(batch: Batch, real: bool) -> Scalars:
        return _totals(model, batch, loss_fn(model, base, full, batch, None))

    return _sum_over_ranks(model, ranks_of(base), _sum_over_batches(model, base, batches, forward), [])[0]


def means(totals: Scalars) -> Scalars:
    return {name: value if name in COUNTS else value / totals["weight"] for name, value in totals.items()}


def _grad(value: Tensor, leaves: list[Tensor]) -> Sequence[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    return torch.autograd.grad(value, leaves, materialize_grads=True)


def _sum_over_batches(
    model: Model, base: TensorDict | Base, batches: Sequence[Batch], f: Callable[[Batch, bool], Scalars]
) -> Scalars:
    """The sums, by name, of `f(batch, real)` over this rank's real batches."""
    sums: Scalars = {}
    with base.keep_gathered() if isinstance(base, Base) else contextlib.nullcontext():
        for batch, real in _with_fillers(ranks_of(base), batches):
            extras = {name: to_device(model, x).as_subclass(Tensor) for name, x in batch.extras.items()}
            try:
                totals = f(batch._replace(extras=extras), real)
            except KeyError as error:
                error.add_note(f"batch.extras has {list(extras)}. The data's setting `extras` names its columns.")
                raise
            if real:
                sums |= {name: sums[name] + x if name in sums else x for name, x in totals.items()}
    return sums


def _sum_over_ranks(model: Model, ranks: Ranks, totals: Scalars, tensors: list[Tensor]) -> tuple[Scalars, list[Tensor]]:
    """Both in one collective."""
    names = ["loss", *COUNTS]
    aux = [name for name in totals if name not in names]
    if ranks.all_reduce_max(len(aux)):  # A batch may give an aux value that another rank's batches do not.
        names += sorted(set().union(*ranks.all_gather(aux)))
    filled = [totals[name] if name in totals else torch.zeros((), device=model.device) for name in names]
    reduced = ranks.all_reduce_sum([*filled, *tensors])
    return dict(zip(names, reduced, strict=False)), reduced[len(names) :]


def _with_fillers(ranks: Ranks, batches: Sequence[Batch]) -> Iterator[tuple[Batch, bool]]:
    """The batches, then fillers whose results are dropped, so that every rank makes the same gathers."""
    rounds = ranks.all_reduce_max(len(batches))
    if not rounds:
        raise UserError("The list of micro-batches is empty. Pass at least one.")
    extras = list(batches[0].extras) if batches else []
    if ranks.all_reduce_max(not batches):  # A rank with no batch has to be told what a loss may read.
        extras = max(ranks.all_gather(extras))
    yield from ((batch, True) for batch in batches)
    for _ in range(rounds - len(batches)):
        yield pack([[0, 0], [0, 0]], groups=[0, 0], extras=dict.fromkeys(extras, (0, 0))), False


def checked(result: Any) -> Totals:
    """What a `loss_fn` returned, with a flat dict as its `aux`."""
    if not (isinstance(result, tuple) and len(result) == 3):
        raise UserError("A loss_fn must return (total, weight, aux), where aux is a dict that may be empty.")
    total, weight, aux = result
    return total, weight, {} if aux is None else tree.named(aux)


def _totals(model: Model, batch: Batch, result: Any) -> Scalars:
    total, weight, aux = checked(result)
    if taken := aux.keys() & (*_METRICS, *["loss_scale"] * (model.dtype == torch.float16)):
        raise UserError(f"aux has the key {min(taken)!r}, which is a metric of the step. Rename it.")
    tokens = (batch.bounds[1].diff() * (batch.groups >= 0)).sum()
    totals = {"loss": total, "weight": weight, "tokens": tokens, "target_tokens": batch.target_weights.sum(), **aux}
    for name, value in totals.items():
        if value is None or isinstance(value, str):
            raise UserError(f"The loss_fn's {name} is {value!r}. Return a number or a scalar tensor.")
        if (value := torch.as_tensor(value)).ndim:
            raise UserError(f"The loss_fn's {name} has the shape {tuple(value.shape)}. Sum it to a scalar.")
        totals[name] = to_device(model, value.float())
    return totals
