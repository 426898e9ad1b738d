"""The examples of step n, and their division into ranks and micro-batches.

The seed and the step's number alone choose the examples. Ranks and micro-batches only divide the work.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnqlora.data.dataset import Dataset
from fnqlora.errors import UserError
from fnqlora.models.vision.image import identity

if TYPE_CHECKING:
    from fnqlora.core.batch import Batch


class Division(NamedTuple):
    """How a step's items are divided."""

    micro_tokens: int  # the most in a micro-batch, but an item is never split, so one that is longer goes alone
    share_prefixes: bool = False
    padded: bool = False  # whether each example counts as long as its micro-batch's longest
    rank: int = 0
    world_size: int = 1


def batches(
    dataset: Dataset,
    batch_size: int,
    *,
    seed: int = 0,
    start: int = 0,
    epochs: int | None = 1,
    micro_tokens: int = 2048,
    share_prefixes: bool = False,
    rank: int = 0,
    world_size: int = 1,
) -> Iterator["list[Batch]"]:
    """For each step from `start`, this rank's micro-batches, ready for `train_step`.

    Each epoch is shuffled anew and its last step may be short. `epochs=None` goes on for ever.
    """
    if batch_size < 1 or micro_tokens < 1 or not 0 <= rank < world_size or not len(dataset):
        raise UserError("batches needs data, a positive batch_size and micro_tokens, and 0 <= rank < world_size.")
    end = None if epochs is None else epochs * steps_per_epoch(len(dataset), batch_size)
    steps = (step_items(len(dataset), batch_size, seed, n) for n in itertools.islice(itertools.count(), start, end))
    division = Division(micro_tokens, share_prefixes, rank=rank, world_size=world_size)
    return (divide(dataset, items, division) for items in steps)


def steps_per_epoch(size: int, batch_size: int) -> int:
    return -(-size // batch_size)


def step_items(size: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The items of a step, counted from 0."""
    epoch, index = divmod(step, steps_per_epoch(size, batch_size))
    return _order(size, seed, epoch)[index * batch_size : (index + 1) * batch_size]


def divide(dataset: Dataset, items: Sequence[int] | np.ndarray, division: Division) -> "list[Batch]":
    """This rank's share of `items`, in as few micro-batches as fit, of about equal size."""
    from fnqlora.core.batch import pack, shared_length

    micro_tokens, share_prefixes, padded, rank, world_size = division
    lengths = dict(zip(map(int, items), dataset.select(items).lengths.tolist(), strict=True))
    loads, examples = [0] * world_size, {}
    for item in sorted(lengths, key=lambda i: (-lengths[i], i)):  # the longest first, to the lightest rank
        lightest = loads.index(min(loads))
        loads[lightest] += lengths[item]
        if lightest == rank:
            examples[item] = dataset[item]
    images = {item: dataset.images(item) for item in examples}
    identities = {item: [identity(each.input_ids, images[item]) for each in examples[item]] for item in examples}
    order = sorted(examples, key=lambda i: identities[i][0].tobytes()) if share_prefixes else list(examples)

    first, later = [], []  # the rows of each item when it opens a micro-batch, and when it follows another
    for n, item in enumerate(order):
        ids = identities[item]
        within = sum(shared_length(b, a) for a, b in itertools.pairwise(ids)) if share_prefixes else 0
        across = shared_length(ids[0], identities[order[n - 1]][0]) if share_prefixes and n else 0
        first.append(len(ids) * max(map(len, ids)) if padded else lengths[item] - within)
        later.append(first[-1] - across)

    def fill(limit: int) -> list[list[int]]:
        runs: list[list[int]] = []
        rows = 0
        for n in range(len(order)):
            rows = (len(runs[-1]) + 1) * max(first[m] for m in (*runs[-1], n)) if padded and runs else rows + later[n]
            if not runs or rows > limit:
                runs.append([])
                rows = first[n]
            runs[-1].append(n)
        return runs

    count = len(fill(micro_tokens))
    smallest_limit = bisect.bisect_left(range(micro_tokens), True, lo=1, key=lambda limit: len(fill(limit)) <= count)

    result = []
    for run in fill(smallest_limit):
        members = [(order[n], j, example) for n in run for j, example in enumerate(examples[order[n]])]
        result.append(
            pack(
                [example.input_ids for _, _, example in members],
                [example.mask for _, _, example in members],
                ids=[item * len(examples[item]) + j for item, j, _ in members],
                groups=[item for item, _, _ in members],
                share_prefixes=share_prefixes,
                extras=dataset.select([item for item, _, _ in members]).extras,
                images=[images[item] for item, _, _ in members],
            )
        )
    return result


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed % 2**32, epoch]).permutation(size)  # NumPy keeps this stream stable
