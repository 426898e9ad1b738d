"""Packed attention on any device, a tile of queries at a time, in memory linear in the length.

On the CPU a tile goes to torch's fused kernel. Soft caps use matmuls, which are also the portable path.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import fast
from fnqlora.ops.attention.problem import Problem

_SMALLEST_TILE, _LARGEST_TILE = 64, 512


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    fused, scale = _fused(q, v, problem), problem.scale
    q, k, v, result = map(_heads_first, (q, k, v, out))
    for i, j, mask in _tiles(problem, q):
        if fused:
            result[:, :, i], lse[None, :, i] = compat.cpu_attention(
                q[:, :, i], k[:, :, j], v[:, :, j], attn_mask=mask, scale=scale
            )
            continue
        scores = _scores(q[0, :, i], k[0, :, j], scale, problem.softcap).add_(mask)
        lse[:, i] = scores.logsumexp(2)
        weights = scores.sub_(lse[:, i, None]).exp_().to(v.dtype)
        result[0, :, i] = _per_head(weights, v[0, :, j])
    return out, lse


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> tuple[Tensor, Tensor, Tensor]:
    fused = _fused(q, v, problem)
    grads = q.new_empty(q.shape), *(t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v))
    grad, out, q, k, v, dq, dk, dv = map(_heads_first, (grad, out, q, k, v, *grads))
    for i, j, mask in _tiles(problem, q):
        tile = grad[:, :, i], q[:, :, i], k[:, :, j], v[:, :, j], out[:, :, i], lse[None, :, i]
        if fused:
            parts = compat.cpu_attention_backward(*tile, 0.0, False, attn_mask=mask, scale=problem.scale)
        else:
            parts = _tile_backward([t[0] for t in tile], mask, problem.scale, problem.softcap)
        dq[:, :, i] = parts[0]
        dk[:, :, j].add_(parts[1])
        dv[:, :, j].add_(parts[2])
    return grads[0], grads[1], grads[2]


def _fused(q: Tensor, v: Tensor, problem: Problem) -> bool:
    return q.is_cpu and not problem.softcap and q.shape[2] == v.shape[2] and fast.allowed("fused tiles", q.device)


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
            own = k1 - (q1 - start)  # the first query's own key
            first, last = max(k0, own - window + 1) if window else k0, own + stop - start
            mask = _mask(stop - start, last - first, window, like.dtype, like.device)
            yield slice(start, stop), slice(first, last), mask


def _mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The last query's own key is the last."""
    blocked, own = torch.full((queries, keys), -torch.inf, dtype=dtype, device=device), keys - queries
    return blocked.triu(own + 1).add_(blocked.tril(own - window)) if window else blocked.triu_(own + 1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """(heads, n, d) as (groups, heads / groups * n, d): the query heads that share a key head."""
    return x.reshape(groups, -1, x.shape[2])


def _per_head(x: Tensor, shared: Tensor) -> Tensor:
    return (_grouped(x, len(shared)) @ shared).view(*x.shape[:2], -1)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float) -> Tensor:
    wide = torch.float32 if q.dtype == torch.float16 else q.dtype  # q . k overflows float16 in some models
    scores = _per_head(q.to(wide), k.mT.to(wide)).float()
    return scores.mul_(scale / softcap).tanh_().mul_(softcap) if softcap else scores.mul_(scale)


def _tile_backward(tile: Sequence[Tensor], mask: Tensor, scale: float, softcap: float) -> Sequence[Tensor]:
    grad, q, k, v, out, lse = tile
    scores = _scores(q, k, scale, softcap)
    weights = (scores + mask).sub_(lse[..., None]).exp_()
    dv = _grouped(weights.to(v.dtype), len(v)).mT @ _grouped(grad, len(v))
    centre = (grad.float() * out).sum(2, keepdim=True)
    dscores = _per_head(grad, v.mT).float().sub_(centre).mul_(weights).mul_(scale)
    if softcap:
        dscores *= 1 - (scores / softcap).square()
    dscores = dscores.to(q.dtype)
    return _per_head(dscores, k), _grouped(dscores, len(k)).mT @ _grouped(q, len(k)), dv
