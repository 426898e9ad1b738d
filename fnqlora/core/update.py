"""From a step's gradients to its new adapter and optimizer state, unless something is not finite."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import flat, optim, tree
from fnqlora.ops import dtensors


class StateLost(RuntimeError):
    """A donated state was being overwritten when an error came."""


def update(
    optimizer: optim.GradientTransformation, lora: Any, opt_state: Any, layout: flat.Layout, grads: flat.Joined,
    finite: Tensor, donated_norm: Tensor | None,
) -> tuple[Any, Any, Tensor]:  # fmt: skip
    """The new adapter and optimizer state, and whether they are new. Our own optimizers work on joined leaves.

    With `donated_norm`, the gradient's, the old ones' memory may be used for the new.
    """
    own, spec = tree.flatten(lora)
    sharded = any(isinstance(x, dtensors.DTensor) for x in own)
    if sharded or not (optim.ignores_shapes(optimizer) and isinstance(lora, TensorDict)):
        as_tree = spec.unflatten(map(dtensors.place_like, layout.split(grads), own))
        return _apply(optimizer, lora, opt_state, as_tree, finite)
    if donated_norm is not None and (given_norm := optim.in_parts(optimizer)):
        return _in_place(given_norm(donated_norm), lora, opt_state, layout, grads, finite)

    def join(x: Any) -> Any:
        return layout.join(tree.leaves_like(spec, x)) if isinstance(x, TensorDict) else x

    def split(x: Any) -> Any:
        return spec.unflatten(layout.split(x)) if isinstance(x, dict) else x

    joined = tree.map_above(TensorDict, join, opt_state)
    return tree.map_above(dict, split, _apply(optimizer, layout.join(own), joined, grads, finite))


def _apply(
    optimizer: optim.GradientTransformation, params: Any, opt_state: Any, grads: Any, finite: Tensor
) -> tuple[Any, Any, Tensor]:
    updates, candidate = optimizer.update(grads, opt_state, params)
    good = finite & optim.global_norm(updates).isfinite()
    (new, old), spec = tree.flatten_together((optim.apply_updates(params, updates), candidate), (params, opt_state))
    del updates, candidate  # so that each candidate is freed as it is replaced
    flat.select_(good, new, old)
    return *spec.unflatten(new), good  # type: ignore[return-value]


@torch.no_grad()
def _in_place(
    optimizer: optim.GradientTransformation, lora: Any, opt_state: Any, layout: flat.Layout, grads: flat.Joined,
    finite: Tensor,
) -> tuple[Any, Any, Tensor]:  # fmt: skip
    """The same numbers, a part at a time. A rehearsal comes first, so that either all parts are written or none."""
    spec = tree.flatten(lora)[1]
    nodes, outline = tree.flatten_above(TensorDict, (lora, opt_state))  # trees like the adapter, and counters
    trees = {i: tree.leaves_like(spec, node) for i, node in enumerate(nodes) if isinstance(node, TensorDict)}

    def arguments(names: list[str]) -> tuple[Any, Any, flat.Joined]:
        params, state = outline.unflatten(
            layout.join(trees[i], names) if i in trees else x for i, x in enumerate(nodes)
        )
        return params, state, {name: grads[name] for name in names}

    def rehearse(params: Any, state: Any, own: flat.Joined) -> Tensor:
        return optim.global_norm(optimizer.update(own, state, params)[0])

    good = finite & torch.stack([rehearse(*arguments(names)) for names in layout.parts()]).norm().isfinite()
    try:
        for names in layout.parts():
            new = tree.flatten_above(dict, _apply(optimizer, *arguments(names), good)[:2])[0]
            for i, old in trees.items():
                values = layout.by_place(new[i])
                compat.foreach_copy_([old[place] for place in values], list(values.values()))
    except Exception as error:
        raise StateLost("The step failed while it overwrote its state. Go on from a checkpoint.") from error
    for i, old in trees.items():
        new[i] = spec.unflatten(map(_take_over, old))
    return *outline.unflatten(new), good  # type: ignore[return-value]


def _take_over(donated: Tensor) -> Tensor:
    """A new tensor with its memory. It is left empty, so that whatever still uses it fails, and is not misled."""
    heir = donated.detach()
    donated.data = donated.new_empty(0)
    return heir
