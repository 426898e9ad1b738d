"""Packed attention before Ampere, in float32, or with wide heads: torch's memory-efficient CUDA kernel.

It takes one sequence of a batch of one with the examples' bounds, and as many key heads as query heads.
"""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops.attention.problem import Problem, sum_groups

_CAUSAL_FROM_LAST_KEY = 2
_LSE_ALIGNMENT = 32  # its log-sum-exp is (examples, heads, the longest example rounded up to this)


def supports(q: Tensor, v: Tensor, problem: Problem) -> bool:
    # Its backward pass places a window as if an example had as many queries as keys.
    misplaced_window = problem.window and problem.queries != problem.keys
    return _runs_on(q.device) and not (problem.softcap or misplaced_window or q.shape[2] % 8 or v.shape[2] % 8)


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse, *_ = compat.efficient_attention(
        *_batch_of_one(q, k, v), None, *_lengths(problem), 0.0, _CAUSAL_FROM_LAST_KEY, True, **_options(problem)
    )
    examples, indices = _places(problem.queries, q.device)
    return out[0], lse.transpose(0, 1)[:, examples, indices].contiguous()


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
) -> tuple[Tensor, Tensor, Tensor]:
    aligned = -(-problem.longest_queries // _LSE_ALIGNMENT) * _LSE_ALIGNMENT
    padded = lse.new_full((len(problem.queries) - 1, len(lse), aligned), torch.inf)  # as the kernel pads it
    examples, indices = _places(problem.queries, q.device)
    padded.transpose(0, 1)[:, examples, indices] = lse
    rng = torch.zeros((), dtype=torch.int64)  # read only with dropout
    dq, dk, dv, _ = compat.efficient_attention_backward(
        grad[None], *_batch_of_one(q, k, v), None, out[None], *_lengths(problem), padded,
        0.0, rng, rng, _CAUSAL_FROM_LAST_KEY, False, **_options(problem),
    )  # fmt: skip
    return dq[0], sum_groups(dk[0], k), sum_groups(dv[0], v)


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda"  # On the meta device, torch's backward has the wrong arguments.


def _batch_of_one(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    return [q[None], *(x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[None] for x in (k, v))]


def _lengths(problem: Problem) -> tuple[Tensor, Tensor, int, int]:
    return problem.bounds[0], problem.bounds[1], problem.longest_queries, problem.longest_keys


def _options(problem: Problem) -> dict[str, Any]:
    return {"scale": problem.scale, "window_size": problem.window or None}


@functools.lru_cache(maxsize=2)  # every block of a pass asks for the same
def _places(queries: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Each query's example, and its index there."""
    lengths = torch.tensor([b - a for a, b in pairwise(queries)])
    examples = torch.repeat_interleave(lengths)
    indices = torch.arange(queries[-1]) - torch.tensor(queries)[examples]
    return torch.stack([examples, indices]).to(device, non_blocking=True).unbind()
