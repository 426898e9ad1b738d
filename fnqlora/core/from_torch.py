"""A `torch.optim` class as a pair of pure functions. Each update makes an instance, over copies."""

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.core import tree
from fnqlora.core.schedules import Schedule
from fnqlora.errors import UserError, first_line
from fnqlora.ops import dtensors

Kind = Callable[..., torch.optim.Optimizer]


# The names of these fields are stored in checkpoints.
class TorchState(NamedTuple):
    steps: Tensor
    rate: Tensor  # the one last used
    leaves: dict[str, Any]  # by the name of a parameter, what the optimizer keeps for it
    group: dict[str, Any]  # what it keeps for all of them


class Wrapped:
    """Sharded trees are gathered, so that an optimizer that depends on shapes gives one process's result."""

    def __init__(self, kind: Kind, settings: Mapping[str, Any]) -> None:
        if not callable(kind):
            raise UserError(
                f"from_torch was given a {type(kind).__name__}. Pass the class, and its settings as keywords."
            )
        self._kind, self._settings = kind, dict(settings)
        self._schedule: Schedule | None = self._settings.pop("lr") if callable(settings.get("lr")) else None

    def init(self, params: Any) -> TorchState:
        """torch makes its state in the first step, so one is rehearsed to learn the shapes."""
        leaves = tree.named(params)
        full = [torch.ones(x.shape, dtype=x.dtype, device=x.device) for x in leaves.values()]
        try:
            optimizer = self._instance(full, [torch.ones_like(x) for x in full], torch.tensor(0))
            optimizer.step()
        except (ValueError, TypeError, RuntimeError, AssertionError) as error:
            odd = next((name for name, x in leaves.items() if x.ndim != 2), None)
            cure = (
                f"If it takes only matrices, choose `targets` without leaves such as {odd}."
                if odd
                else "Check its settings."
            )
            name = getattr(self._kind, "__name__", "The optimizer")
            raise UserError(f"{name} cannot take a step on this adapter ({first_line(error)}). {cure}") from error
        kept, group = self._state_of(optimizer, leaves)
        zero = torch.zeros((), dtype=torch.int64, device=full[0].device)
        return TorchState(zero, zero.float(), tree.map(_zeroed, kept), group)

    def update(self, grads: Any, state: TorchState, params: Any = None) -> tuple[Any, TorchState]:
        if params is None:
            raise UserError("A torch optimizer needs the parameters. Call update(grads, state, params).")
        (placed_grads, placed), spec = tree.flatten_together(grads, params)
        before, leaves = dtensors.gather(placed), tree.named(params)
        after = [x.detach().clone() for x in before]
        optimizer = self._instance(after, [x.detach().clone() for x in dtensors.gather(placed_grads)], state.steps)
        if state.steps > 0:
            kept, outline = tree.flatten(state.leaves)
            by_name: Any = outline.unflatten(map(copy.deepcopy, dtensors.gather(kept)))
            optimizer.state.update({x: by_name[name] for name, x in zip(leaves, after, strict=True)})
            optimizer.param_groups[0].update(state.group)
        rate = torch.zeros_like(state.rate) + optimizer.param_groups[0].get("lr", 0)
        optimizer.step()
        updates = (
            dtensors.place_like(new.detach() - old, like) for new, old, like in zip(after, before, placed, strict=True)
        )
        return spec.unflatten(updates), TorchState(state.steps + 1, rate, *self._state_of(optimizer, leaves))

    def _instance(self, params: list[Tensor], grads: list[Tensor], steps: Tensor) -> torch.optim.Optimizer:
        for x, grad in zip(params, grads, strict=True):
            x.requires_grad_().grad = grad
        rate = {} if self._schedule is None else {"lr": float(self._schedule(steps))}
        return self._kind(params, **self._settings | rate)

    def _state_of(self, optimizer: torch.optim.Optimizer, leaves: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        """A tensor of its parameter's shape is placed like that. Some optimizers count in the group's settings."""
        if len(optimizer.param_groups) != 1:
            raise UserError("That optimizer makes several groups of parameters, and from_torch takes one.")
        (group,) = optimizer.param_groups

        def placed(x: Any, like: Tensor) -> Any:
            is_alike = isinstance(x, Tensor) and x.shape == like.shape
            return dtensors.place_like(x.detach(), like) if is_alike else x

        each = zip(leaves.items(), group["params"], strict=True)
        kept = {name: {key: placed(x, like) for key, x in optimizer.state[own].items()} for (name, like), own in each}
        counted = {name: x for name, x in group.items() if isinstance(x, numbers.Real) and name != "lr"}
        return kept, counted


def _zeroed(x: Any) -> Any:
    return torch.zeros_like(x) if isinstance(x, Tensor) else x
