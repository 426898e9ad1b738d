"""From a step's gradient to its new adapter and optimizer state, unless something is not finite."""

import functools
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fnqlora.core import flat, optim, tree, views
from fnqlora.models.model import Model


class _Proposal(NamedTuple):
    """The leaves of some parameters and of their optimizer state, after an update and before."""

    new: list[Any]
    old: list[Any]
    spec: optree.PyTreeSpec
    norm: Tensor  # of the update


def update(
    model: Model, optimizer: optim.GradientTransformation, lora: Any, opt_state: Any, grads: flat.Flat,
    metrics: dict[str, Tensor], donate: bool,
) -> tuple[Any, Any, dict[str, Tensor]]:  # fmt: skip
    """The new adapter and optimizer state, and the metrics `skipped` and `lr`."""
    state = views.of(model, optimizer, lora, opt_state, donate)

    def propose(part: views.Part) -> _Proposal:
        params, old_state = state.read(part)
        updates, new_state = optim.update(optimizer, state.like(grads, part), old_state, params, metrics["grad_norm"])
        (new, old), spec = tree.flatten_together((optim.apply_updates(params, updates), new_state), (params, old_state))
        return _Proposal(new, old, spec, optim.global_norm(updates))

    # Several parts are each worked out twice, so that one is in memory at a time, and yet all are written or none.
    proposal = functools.cache(propose) if len(state.parts) == 1 else propose
    norms = [metrics["loss"], metrics["grad_norm"], *(proposal(part).norm for part in state.parts)]
    finite = torch.stack(norms).isfinite().all()
    with state.writing():
        for part in state.parts:
            state.write(_select(finite, proposal(part)))

    lora, opt_state = state.result()
    rate = optim.last_rate(opt_state)
    return lora, opt_state, ({} if rate is None else {"lr": rate}) | {"skipped": ~finite}


def _select(condition: Tensor, proposal: _Proposal) -> Any:
    flat.select_(condition, proposal.new, proposal.old)
    return proposal.spec.unflatten(proposal.new)
