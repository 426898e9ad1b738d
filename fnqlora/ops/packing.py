"""How attention finds each example's tokens: among packed rows, and in generation's cache."""

import functools
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor


class Ahead(NamedTuple):
    """Runs of rows that also see the later keys of their own run, as an image's do in some families.

    Read backwards, that is causal attention once more: each run's rows but its last, over its keys but its first.
    """

    host_bounds: Tensor  # of the runs, as in `Layout`
    bounds: Tensor
    queries: Tensor  # rows, in that order
    keys: Tensor  # indices into `Layout.rows`
    only_sliding: bool  # whether layers without a window stay causal


class Layout(NamedTuple):
    """Which keys each query sees.

    Example `e` has the queries `bounds[0, e]:bounds[0, e + 1]` and the keys
    `rows[bounds[1, e]:bounds[1, e + 1]]`, of which its queries are the last. It has more keys than queries
    when its beginning was computed for another example, or is in a cache.
    """

    host_bounds: Tensor  # (2, examples + 1) int32 on the CPU, so that reading it waits for no device
    bounds: Tensor  # the same on the device
    rows: Tensor  # as many as the queries only if every example's keys are its own queries
    ahead: Ahead | None = None


class Pages(NamedTuple):
    """Sequence `i` has the cache's cells `table[slots[i], :lengths[i]]`, of which the last is its new token's."""

    table: Tensor  # int32
    slots: Tensor
    lengths: Tensor
    longest: int | None  # None while it is recorded


class Problem(NamedTuple):
    """What an attention kernel is told, beside its tensors. An example's queries are the last of its keys."""

    queries: tuple[int, ...]  # where each example's begin, and where the last one's end
    keys: tuple[int, ...]
    bounds: Tensor  # both of them, on the device, as (2, examples + 1) int32
    longest_queries: int
    longest_keys: int
    scale: float
    window: int  # 0 unless some example is longer
    softcap: float


def describe(host_bounds: Tensor, bounds: Tensor, scale: float, window: int, softcap: float) -> Problem:
    """Leaves out the empty examples with which a padded batch ends."""
    queries, keys, longest_queries, longest_keys = _lengths(*map(tuple, host_bounds.tolist()))
    return Problem(
        queries,
        keys,
        bounds if len(queries) == bounds.shape[1] else bounds[:, : len(queries)],
        longest_queries,
        longest_keys,
        scale,
        window if window < longest_keys else 0,
        softcap,
    )


@functools.lru_cache(maxsize=2)  # Every block of a pass asks.
def _lengths(queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], int, int]:
    count = queries.index(queries[-1]) + 1
    longest_queries, longest_keys = (max(b - a for a, b in pairwise(ends)) for ends in (queries, keys))
    return queries[:count], keys[:count], longest_queries, longest_keys


def sum_groups(grad: Tensor, like: Tensor) -> Tensor:
    """The gradient of keys or values, from one with a head for each of the queries'."""
    return grad if grad.shape == like.shape else grad.unflatten(1, (like.shape[1], -1)).sum(2)
