"""How long a run is, and how large its micro-batches get."""

import functools
from collections.abc import Callable

import numpy as np

from fnqlora.data import Dataset, steps
from fnqlora.run.config import TrainConfig

DEMO_STEPS = 30
_REHEARSED = 32  # a run of up to this many steps is divided in advance; a longer one meets the worst case

Workload = Callable[[int, int], tuple[int, int]]


def total_steps(config: TrainConfig, size: int) -> int:
    epoch = steps.steps_per_epoch(size, config.batch_size)
    if config.epochs is not None:
        return min(config.epochs * epoch, config.max_steps or config.epochs * epoch)
    return config.max_steps or (epoch if config.data.path else DEMO_STEPS)


def of_lengths(config: TrainConfig, lengths: np.ndarray) -> Workload:
    """The worst case: the longest items meet in one step."""
    longest = np.sort(lengths)[::-1][: config.batch_size]

    def workload(ranks: int, micro_tokens: int) -> tuple[int, int]:
        own = longest[: -(-len(longest) // ranks)]
        rows = max(int(own[0]), min(micro_tokens, int(own.sum())))
        return rows, min(len(own), -(-int(lengths.mean() * len(own)) // rows))

    return workload


def of_data(config: TrainConfig, data: Dataset, share_prefixes: bool, padded: bool) -> Workload:
    count = total_steps(config, len(data))
    if count > _REHEARSED:
        return of_lengths(config, data.lengths)

    @functools.cache
    def workload(ranks: int, micro_tokens: int) -> tuple[int, int]:
        items = (steps.step_items(len(data), config.batch_size, config.seed, n) for n in range(count))
        divided = [steps.divide(data, own, micro_tokens, share_prefixes, 0, ranks, padded) for own in items]
        return max(len(batch.tokens) for step in divided for batch in step), max(map(len, divided))

    return workload
