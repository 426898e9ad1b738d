"""Taking each token to its experts and back, with no wait for the device and no sum by atomics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """A token has a row for each of its choices, and the rows are sorted by expert."""

    experts: Tensor  # each row's
    tokens: Tensor  # each row's
    choices: Tensor  # each row's place in the flattened (tokens, k)
    rows: Tensor  # the inverse: the row of each of those places
    bounds: Tensor  # (experts + 1,) int32: where each expert's rows begin, and where the last one's end


def route(chosen: Tensor, count: int) -> Routing:
    """From each token's experts, (tokens, k), out of `count`."""
    experts, choices = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(count + 1, device=chosen.device), out_int32=True)
    rows = torch.zeros_like(choices).scatter(0, choices, torch.arange(len(choices), device=chosen.device))
    return Routing(experts, choices // chosen.shape[1], choices, rows, bounds)


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """From (tokens, width) to (rows, width)."""
    return _Gather.apply(x, routing.tokens, routing.rows)


def combine(y: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    """From (rows, width), each token's sum by its (tokens, k) weights."""
    by_token = _Gather.apply(y, routing.rows, routing.choices).unflatten(0, weights.shape)
    return torch.bmm(weights.to(y.dtype)[:, None], by_token)[:, 0]


class _Gather(torch.autograd.Function):
    """`x[index]`, which takes each row equally often. `inverse` lists where each row of `x` went."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        return x.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.copies = output.shape[0] // inputs[0].shape[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dx = grad.index_select(0, ctx.saved_tensors[0])
        return dx if ctx.copies == 1 else dx.unflatten(0, (-1, ctx.copies)).sum(1), None, None
