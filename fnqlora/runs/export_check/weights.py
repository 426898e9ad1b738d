"""A merged model's weights, each against the trained one. Logits cannot show a small update under 16 bits' noise."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fnqlora.io.export import merge
from fnqlora.io.export.merge import Target
from fnqlora.ops import decoding, formats
from fnqlora.runs.export_check.failure import mismatch

_AT_ONCE = 2**22
Change = Callable[[str, Tensor], Tensor]  # of a leaf, given the name of the weight that it holds


class WeightComparison:
    """Sees the base's leaves go by during a pass, so that none is quantised again."""

    def __init__(self, target: Target, adapter: dict[str, Tensor], written: Target) -> None:
        self._model, self._adapter, self._written = target.model, adapter, written
        self._sources = written.weights.sources(written.model.skeleton)
        self._sources |= written.weights.adapted_in_the_tower(target.model)
        self._overlap = self._size = self._variance = 0.0  # sums over the update's elements

    def visit(self, name: str, leaf: Tensor) -> Tensor:
        skeleton, owners = self._model.skeleton, self._written.model.skeleton.head.leaves
        if not leaf.is_floating_point() or (source := self._sources.get(owners.get(name, name))) is None:
            return leaf
        module, _, attribute = name.rpartition(".")
        before = skeleton.to_stock(name, dense(leaf))
        exact = merge.merged_tensor(self._model, self._adapter, name, before, requantize=False)
        stored = self._written.weights.load(source)
        if stored.shape != exact.shape or not _is_rounded(stored, exact):
            raise mismatch(f"{source.key} in the merged model differs from the trained one's beyond rounding.")
        if module in self._model.targets and attribute == "weight" and before.shape == exact.shape:
            self._measure(before, exact, stored)
        return leaf

    def _measure(self, before: Tensor, exact: Tensor, stored: Tensor) -> None:
        for old, new, rounded in zip(*map(_pieces, (before, exact, stored)), strict=True):
            update = new - old
            self._overlap += float(update.dot(rounded - old))
            self._size += float(update.dot(update))
            self._variance += float((update * _spacing(new, stored.dtype) / 2).square().sum())

    def kept(self) -> float | None:
        """The projection of what the weights gained on the update, as a share of that."""
        if not self._size:
            return None
        share, chance = self._overlap / self._size, math.sqrt(self._variance) / self._size
        if abs(share - 1) > 0.02 + 6 * chance:
            raise mismatch(f"The merged weights hold {share:.0%} of the adapter's update.")
        return share


def rounding_noise(written: Target) -> Change:
    """Moves each weight about as far as storing it did."""
    sources, generator = written.weights.sources(written.model.skeleton), torch.Generator().manual_seed(0)
    owners = written.model.skeleton.head.leaves

    def change(name: str, leaf: Tensor) -> Tensor:
        if leaf.is_floating_point():
            dtype = written.weights.stored[sources[owners.get(name, name)].key].abstract().dtype
            for piece in leaf.view(-1).split(_AT_ONCE):
                piece += _spacing(piece, dtype) * (torch.rand(len(piece), generator=generator) - 0.5)
        return leaf

    return change


def dense(leaf: Tensor) -> Tensor:
    return decoding.dequantize(leaf) if formats.is_quantized(leaf) else leaf


def _is_rounded(stored: Tensor, exact: Tensor) -> bool:
    for rounded, piece in zip(_pieces(stored), _pieces(exact), strict=True):
        in_float32 = 1e-5 * piece.abs().max()  # Sums may be taken in another order.
        if not ((rounded - piece).abs() <= _spacing(piece, stored.dtype) + in_float32).all():
            return False
    return True


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """At least the gap between the values of `dtype` around `x`, and at most twice that."""
    kind = torch.finfo(dtype)
    return x.abs().clamp(min=kind.smallest_normal) * kind.eps


def _pieces(x: Tensor) -> Iterator[Tensor]:
    return (piece.float() for piece in x.reshape(-1).split(_AT_ONCE) if len(piece))
