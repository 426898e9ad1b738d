"""Taking each token to its experts and back, with no wait for the device and no sum by atomics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import buffers, custom


class Routing(NamedTuple):
    """A token has a row for each of its choices, and the rows are sorted by expert."""

    experts: Tensor  # each row's
    tokens: Tensor  # each row's
    choices: Tensor  # each row's place in the flattened (tokens, k)
    rows: Tensor  # the inverse: the row of each of those places
    bounds: Tensor  # (experts + 1,) int32: where each expert's rows begin, and where the last one's end

    def dispatch(self, x: Tensor) -> Tensor:
        """From (tokens, width) to (rows, width)."""
        return _Sums.apply(x, self.tokens[:, None], self.rows.view(x.shape[0], -1))

    def shares(self, weights: Tensor) -> Tensor:
        """From each token's (tokens, k) weights, each row's, as a column."""
        return _Sums.apply(weights.reshape(-1, 1), self.choices[:, None], self.rows[:, None])

    def combine(self, y: Tensor, tokens: int) -> Tensor:
        """From (rows, width), each token's sum."""
        return _Sums.apply(y, self.rows.view(tokens, -1), self.tokens[:, None])


class Unsorted(NamedTuple):
    """The same for `grouped.prepare`, which takes the rows token by token, and a token's input once for all of them."""

    experts: Tensor  # each row's

    def dispatch(self, x: Tensor) -> Tensor:
        return x

    def shares(self, weights: Tensor) -> Tensor:
        return weights.reshape(-1, 1)

    def combine(self, y: Tensor, tokens: int) -> Tensor:
        return y.unflatten(0, (tokens, -1)).sum(1)


def route(chosen: Tensor, count: int) -> Routing:
    """From each token's experts, (tokens, k), out of `count`."""
    experts, choices = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(count + 1, device=chosen.device), out_int32=True)
    rows = torch.zeros_like(choices).scatter(0, choices, torch.arange(len(choices), device=chosen.device))
    return Routing(experts, choices // chosen.shape[1], choices, rows, bounds)


def _sums(x: Tensor, index: Tensor) -> Tensor:
    if x.is_cpu and not custom.traced(x) and not torch.is_grad_enabled():  # with no copy of what is summed
        if index.shape[1] > 1:
            return torch.nn.functional.embedding_bag(index, x.detach().contiguous(), mode="sum")
        return torch.index_select(x, 0, index[:, 0], out=buffers.empty(x, len(index), x.shape[1]))
    picked = x.index_select(0, index.flatten())
    return picked if index.shape[1] == 1 else picked.unflatten(0, index.shape).sum(1)


class _Sums(torch.autograd.Function):
    """`x[index].sum(1)`. `inverse` lists where each row of `x` went, so the gradient is the same with that."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        return _sums(x, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        if custom.traced(inputs[0]):
            ctx.save_for_backward(inputs[2])
        else:  # If it were saved, a recomputed block would have to go on until here.
            ctx.inverse = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _sums(grad, *ctx.saved_tensors or [ctx.inverse]), None, None
