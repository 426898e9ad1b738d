"""Quantising a model in one forward pass, each layer at the moment that its inputs are known.

The examples go through twice, side by side: once as in the original model, and once as in the quantised one. A hook
on each linear layer rounds its weight, and gives the second copy the outputs of the rounded weight.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.core import forward
from fnqlora.core.batch import Batch
from fnqlora.errors import UserError
from fnqlora.io.load.weights import Weights
from fnqlora.models import backbone, families, seam
from fnqlora.models.experts import ExpertLinear
from fnqlora.models.layers import Linear
from fnqlora.models.model import Model
from fnqlora.models.skeleton import build
from fnqlora.ops import decoding, formats
from fnqlora.ops.packing import Layout
from fnqlora.ops.routing import Routing
from fnqlora.quantizer import rounding
from fnqlora.quantizer.streaming import StreamedBase

Keep = Callable[[str, Tensor], None]  # takes a leaf, by its name
_MAX_NORM = 3  # times the median input's norm. A few tokens, such as the first, are hundreds of times that.


class RowIndices(NamedTuple):
    """Of a layer's inputs, those that one matrix meets in the quantised model."""

    indices: Tensor
    twins: Tensor  # the same tokens' rows in the original model. A row that has none is its own.


@torch.no_grad()
def calibrate(model: Model, weights: Weights, batch: Batch, keep: Keep) -> None:
    """`model` is dense and in float32. A layer that the batch never reaches is not kept."""
    skeleton = build(model.skeleton.config, model.skeleton.attention, model.dtype, model.device, fuse=False)
    model = dataclasses.replace(model, skeleton=skeleton)
    layout = forward.layout_of(model, batch)
    rounder = _Rounder(_real_rows(model, layout.host_bounds[0].diff().tolist()), keep)
    for name in skeleton.block_linears:
        skeleton.adaptable[name].register_forward_hook(functools.partial(rounder.after_layer, name))
    for site in skeleton.blocks:
        site.seam.register_forward_hook(rounder.after_block)
    values = seam.Values(model, StreamedBase(model, weights), {}, {})
    tokens, positions = (x.repeat(2).to(model.device) for x in (batch.tokens, batch.positions))
    images = *batch.images, *(each._replace(example=each.example + len(batch.groups)) for each in batch.images)
    backbone.hidden_states(values, tokens, positions, _doubled(layout, len(batch.tokens)), images)


def _doubled(layout: Layout, rows: int) -> Layout:
    bounds = torch.cat([layout.host_bounds, layout.host_bounds[:, 1:] + layout.host_bounds[:, -1:]], 1)
    return Layout(bounds, bounds.to(layout.bounds.device), torch.cat([layout.rows, layout.rows + rows]))


def _real_rows(model: Model, lengths: Sequence[int]) -> Tensor:
    """For each row of one copy, whether it is a token and not padding."""
    widths = lengths if model.skeleton.packed else [max(lengths)] * len(lengths)
    return torch.cat([torch.arange(width) < n for width, n in zip(widths, lengths, strict=True)]).to(model.device)


class _Rounder:
    def __init__(self, real: Tensor, keep: Keep) -> None:
        self.real, self.keep = real, keep
        self.rounded: dict[str, Tensor] = {}  # in this block, which may call a layer again
        self.last: tuple[Tensor, rounding.Hessian] | None = None  # Several layers share an input.

    def after_block(self, *_: Any) -> None:
        self.rounded, self.last = {}, None

    def after_layer(self, name: str, module: Linear, args: tuple[Any, ...], output: Tensor) -> Tensor:
        x, y = args[0].reshape(-1, module.in_features), output.view(-1, module.out_features)
        weights = module.weight.view(-1, module.out_features, module.in_features)
        rows = self._by_expert(args[1]) if isinstance(module, ExpertLinear) else [self._by_token(name, args[0])]
        if self.last and (self.last[0] is not args[0] or len(rows) > 1):
            self.last = None
        if name not in self.rounded:
            if not formats.is_finite(y):
                raise UserError(f"{name} gives values that are not finite. Check the model's files.")
            statistics = functools.partial(self._statistics, args[0], x, y, rows)
            self.rounded[name] = rounding.round_to_nf4(weights, statistics)
            self.keep(f"{name}.weight", self.rounded[name])
        errors = decoding.dequantize(self.rounded[name]).view(weights.shape).sub_(weights)
        for (indices, _), error in zip(rows, errors, strict=True):
            y.index_add_(0, indices, x[indices] @ error.T)
        return output

    def _statistics(
        self, given: Tensor, x: Tensor, y: Tensor, rows: list[RowIndices], i: int
    ) -> tuple[rounding.Hessian, Tensor]:
        indices, twins = rows[i]
        x = x[indices]
        norms = x.norm(dim=1, keepdim=True)
        gains = (_MAX_NORM * norms.median() / norms).nan_to_num(1.0).clamp(max=1)
        x *= gains
        inputs = self.last[1] if self.last else rounding.factor_hessian(x.T @ x)
        self.last = (given, inputs) if len(rows) == 1 else None
        return inputs, x.T @ y[twins].sub_(y[indices]).mul_(gains)

    def _by_token(self, name: str, x: Tensor) -> RowIndices:
        """A layer that sees only some tokens, or in another order, is rounded on all that it sees."""
        count, tokens = x.shape[:-1].numel(), len(self.real)
        leading = x.shape[0], x.shape[:2].numel()
        if 2 * tokens not in leading[: x.ndim - 1] or families.is_one_expert(name):
            return RowIndices(*[torch.arange(count, device=x.device)] * 2)
        twins = self.real.repeat_interleave(count // (2 * tokens)).nonzero()[:, 0]
        return RowIndices(twins + count // 2, twins)

    def _by_expert(self, routes: Routing) -> list[RowIndices]:
        """The two copies of a token may have gone to different experts."""
        tokens = len(self.real)
        keys = routes.experts * 2 * tokens + routes.tokens  # ascending
        indices = ((routes.tokens >= tokens) & self.real[routes.tokens % tokens]).nonzero()[:, 0]
        found = torch.searchsorted(keys, keys[indices] - tokens)
        twins = torch.where(keys[found] == keys[indices] - tokens, found, indices)
        bounds = torch.searchsorted(indices, routes.bounds.long()).tolist()
        return [RowIndices(indices[start:stop], twins[start:stop]) for start, stop in pairwise(bounds)]
