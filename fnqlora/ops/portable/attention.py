"""Packed attention a tile of queries at a time, in memory linear in the length, and attention over a cache."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fnqlora.ops.packing import Pages, Problem
from fnqlora.ops.recording import Unrecordable

if TYPE_CHECKING:
    from fnqlora.ops.backend import Backend

_SMALLEST_TILE, _LARGEST_TILE = 64, 512

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v
OnTile = Callable[..., Sequence[Tensor]]  # takes (1, heads, tokens, dim) tensors, an additive mask and the problem


def forward(backend: "Backend", q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the scores' log-sum-exp as (heads, tokens)."""
    return by_tiles(_tile_forward, q, k, v, problem)


def backward(
    backend: "Backend", grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> Gradients:
    return by_tiles_backward(_tile_backward, grad, out, lse, q, k, v, problem)


def cached(
    backend: "Backend", q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int,
    softcap: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    if pages.longest is None:
        raise Unrecordable("its attention has no kernel, and the portable one has to know the longest sequence")
    seen = min(window or pages.longest, pages.longest)
    places = pages.lengths[:, None] - 1 - torch.arange(seen, device=q.device)  # the newest first
    cells = pages.table[pages.slots[:, None], places.clamp(min=0)]
    grouped = q.float().unflatten(1, (keys.shape[1], -1))
    scores = scale * torch.einsum("skgd,slkd->skgl", grouped, keys[cells].float()).float()
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill(places[:, None, None] < 0, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    total = total if sinks is None else torch.logaddexp(total, sinks.float().view(*grouped.shape[1:3], 1))
    return torch.einsum("skgl,slkd->skgd", (scores - total).exp(), values[cells].float()).flatten(1, 2).to(q.dtype)


def by_tiles(on_tile: OnTile, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    q, k, v, result = map(_heads_first, (q, k, v, out))
    for i, j, mask in _tiles(problem, q):
        result[:, :, i], lse[None, :, i] = on_tile(q[:, :, i], k[:, :, j], v[:, :, j], mask, problem)
    return out, lse


def by_tiles_backward(
    on_tile: OnTile, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> Gradients:
    grads = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
    grad, out, q, k, v, dq, dk, dv = map(_heads_first, (grad, out, q, k, v, *grads))
    for i, j, mask in _tiles(problem, q):
        tile = grad[:, :, i], q[:, :, i], k[:, :, j], v[:, :, j], out[:, :, i], lse[None, :, i]
        parts = on_tile(tile, mask, problem)
        dq[:, :, i] = parts[0]
        dk[:, :, j].add_(parts[1])
        dv[:, :, j].add_(parts[2])
    return grads


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _tiles(problem: Problem, like: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys that any of them sees, and the additive mask between the two."""
    window = problem.window
    for (q0, q1), (k0, k1) in zip(pairwise(problem.queries), pairwise(problem.keys), strict=True):
        # Small tiles skip more of the masked half, and large ones run nearer the matmul rate.
        size = min(max(_SMALLEST_TILE, (k1 - k0) // 8), _LARGEST_TILE) if like.is_cpu else _LARGEST_TILE
        for start in range(q0, q1, size):
            stop = min(start + size, q1)
            diagonal = k1 - (q1 - start)  # the first query's own key
            first, last = max(k0, diagonal - window + 1) if window else k0, diagonal + stop - start
            mask = _mask(stop - start, last - first, window, like.dtype, like.device)
            yield slice(start, stop), slice(first, last), mask


def _mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The last query's own key is the last."""
    blocked, diagonal = torch.full((queries, keys), -torch.inf, dtype=dtype, device=device), keys - queries
    return blocked.triu(diagonal + 1).add_(blocked.tril(diagonal - window)) if window else blocked.triu_(diagonal + 1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """(heads, n, d) as (groups, heads / groups * n, d): the query heads that share a key head."""
    return x.reshape(groups, -1, x.shape[2])


def _per_head(x: Tensor, shared: Tensor) -> Tensor:
    return (_grouped(x, len(shared)) @ shared).view(*x.shape[:2], -1)


def _scores(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    wide = torch.float32 if q.dtype == torch.float16 else q.dtype  # q . k overflows float16 in some models
    scores, cap = _per_head(q.to(wide), k.mT.to(wide)).float(), problem.softcap
    return scores.mul_(problem.scale / cap).tanh_().mul_(cap) if cap else scores.mul_(problem.scale)


def _tile_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, problem: Problem) -> Sequence[Tensor]:
    scores = _scores(q[0], k[0], problem).add_(mask)
    lse = scores.logsumexp(2)
    return _per_head(scores.sub_(lse[:, :, None]).exp_().to(v.dtype), v[0]), lse


def _tile_backward(tile: Sequence[Tensor], mask: Tensor, problem: Problem) -> Sequence[Tensor]:
    grad, q, k, v, out, lse = (x[0] for x in tile)
    scores = _scores(q, k, problem)
    weights = (scores + mask).sub_(lse[..., None]).exp_()
    dv = _grouped(weights.to(v.dtype), len(v)).mT @ _grouped(grad, len(v))
    centre = (grad.float() * out).sum(2, keepdim=True)
    dscores = _per_head(grad, v.mT).float().sub_(centre).mul_(weights).mul_(problem.scale)
    if problem.softcap:
        dscores *= 1 - (scores / problem.softcap).square()
    dscores = dscores.to(q.dtype)
    return _per_head(dscores, k), _grouped(dscores, len(k)).mT @ _grouped(q, len(k)), dv
