"""How long a run is, and how large its micro-batches get."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnqlora.data import Dataset, steps
from fnqlora.run.config import TrainConfig

DEMO_STEPS = 30
_REHEARSED = 32  # a run of up to this many steps is divided in advance; a longer one meets the worst case
_SAMPLED = 4  # steps of a longer run, to see what sharing prefixes saves


class Work(NamedTuple):
    """One rank's share of a step."""

    rows: int  # of the largest micro-batch
    passes: int
    computed: float  # rows in all, which falls as more examples share a prefix


Workload = Callable[[int, int], Work]  # of the number of ranks and --micro-tokens


def total_steps(config: TrainConfig, size: int) -> int:
    epoch = steps.steps_per_epoch(size, config.batch_size)
    if config.epochs is not None:
        return min(config.epochs * epoch, config.max_steps or config.epochs * epoch)
    return config.max_steps or (epoch if config.data.path else DEMO_STEPS)


def of_lengths(config: TrainConfig, lengths: np.ndarray) -> Workload:
    """The worst case: the longest items meet in one step, and share nothing."""
    longest, mean = np.sort(lengths)[::-1][: config.batch_size], float(lengths.mean())

    def workload(ranks: int, micro_tokens: int) -> Work:
        own = longest[: -(-len(longest) // ranks)]
        rows = max(int(own[0]), min(micro_tokens, int(own.sum())))
        return Work(rows, min(len(own), -(-int(mean * len(own)) // rows)), mean * len(own))

    return workload


def of_data(config: TrainConfig, data: Dataset, share_prefixes: bool, padded: bool) -> Workload:
    count, worst = total_steps(config, len(data)), of_lengths(config, data.lengths)
    numbers = range(count if count <= _REHEARSED else _SAMPLED)

    @functools.cache
    def workload(ranks: int, micro_tokens: int) -> Work:
        items = (steps.step_items(len(data), config.batch_size, config.seed, n) for n in numbers)
        divided = (steps.divide(data, own, micro_tokens, share_prefixes, 0, ranks, padded) for own in items)
        sizes = [[len(batch.tokens) for batch in step] for step in divided]
        rows = max(map(max, sizes)) if count <= _REHEARSED else worst(ranks, micro_tokens).rows
        return Work(rows, max(map(len, sizes)), sum(map(sum, sizes)) / len(sizes))

    return workload
