"""What a run puts through the model, and how large its micro-batches get."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnqlora.core.batch import Batch
from fnqlora.data import Dataset, steps
from fnqlora.models.model import Model
from fnqlora.planner import activations

_REHEARSED = 32  # a run of up to this many steps is divided in advance; a longer one meets the worst case
_SAMPLED = 4  # steps of a longer run, to see what sharing prefixes saves


class Replies(NamedTuple):
    """What an objective samples for each prompt, and then trains on."""

    samples: int
    max_new_tokens: int
    inserted: int = 0  # the most tokens of tools' results in each
    preamble: int = 0  # tokens that each prompt gains, in which its tools are listed

    @property
    def tokens(self) -> int:
        """The most that an example has beyond its row's."""
        return self.preamble + self.max_new_tokens + self.inserted


class Teacher(NamedTuple):
    """A second model, which every micro-batch goes through without a gradient."""

    model: Model
    adapter_bytes: int
    shares_the_base: bool


class Share(NamedTuple):
    """One rank's share of a step. The first three are of the largest micro-batch."""

    rows: int
    gathered_keys: int  # its tokens with shared prefixes counted in full, or 0 if it shares none
    padded_rows: int  # its examples times the longest
    passes: int
    computed: float  # rows in all, which falls as more examples share a prefix


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """In place of a dataset there may be just the lengths of its examples, as (items, examples of an item)."""

    data: Dataset | np.ndarray
    held_out: Dataset | np.ndarray | None
    batch_size: int
    seed: int
    total_steps: Callable[[int], int]  # of the number of items
    share_prefixes: bool
    padded: bool
    replies: Replies | None
    has_metrics: bool = False  # for which the held-out rows are answered
    teacher: Teacher | None = None

    @functools.cached_property
    def share(self) -> Callable[[int, int], Share]:
        """Of the number of ranks and the most tokens in a micro-batch."""
        return functools.cache(self._share)

    @functools.cached_property
    def trained_lengths(self) -> np.ndarray:
        """Those of the examples that the run reaches, by item."""
        lengths = lengths_of(self.data)
        count = self.total_steps(len(lengths))
        if not isinstance(self.data, Dataset) or count * self.batch_size >= len(lengths):
            return lengths
        return lengths[np.concatenate([self._items(step) for step in range(count)])]

    @functools.cached_property
    def saved_by_the_teacher(self) -> activations.Saved:
        assert self.teacher is not None
        return activations.trace(self.teacher.model)

    @functools.cached_property
    def image_sizes(self) -> np.ndarray:
        """The first four of a dataset's `image_facts`, for the items that have images."""
        parts = [
            part.image_facts[:, :4]
            for part in (self.data, self.held_out)
            if isinstance(part, Dataset) and part.has_images
        ]
        sizes = np.concatenate([np.zeros((0, 4), np.int64), *parts])
        return sizes[sizes[:, 0] > 0]

    def evaluated_rows(self, ranks: int, micro_tokens: int) -> int:
        """Of the largest micro-batch of held-out examples. Held-out prompts are only sampled."""
        if self.held_out is None or self.replies:
            return 0
        return self._worst_case(lengths_of(self.held_out), ranks, micro_tokens).rows

    def longest_prompts(self, ranks: int) -> list[np.ndarray]:
        """For a step, and for an evaluation, the lengths of the most prompts that a rank samples from."""
        found = [_largest(self.trained_lengths[:, 0], -(-self.batch_size // ranks))]
        if self.held_out is not None:
            found.append(_largest(lengths_of(self.held_out)[:, 0], -(-len(self.held_out) // ranks)))
        return found

    def _items(self, step: int) -> np.ndarray:
        return steps.step_items(len(self.data), self.batch_size, self.seed, step)

    def _share(self, ranks: int, micro_tokens: int) -> Share:
        worst = self._worst_case(self.trained_lengths, ranks, micro_tokens)
        if self.replies or not isinstance(self.data, Dataset):
            return worst
        count = self.total_steps(len(self.data))
        division = steps.Division(micro_tokens, self.share_prefixes, self.padded, 0, ranks)
        numbers = range(count if count <= _REHEARSED else _SAMPLED)
        unread = self.data.with_images(lambda image: dataclasses.replace(image, read=dict))
        divided = [steps.divide(unread, self._items(step), division) for step in numbers]
        batches = [batch for step in divided for batch in step]
        rows = max(len(batch.tokens) for batch in batches)
        gathered_keys = max(len(batch.rows) for batch in batches)
        padded_rows = max(map(_padded_rows, batches))
        if count > _REHEARSED:
            rows = worst.rows
            padded_rows = max(padded_rows, worst.padded_rows)
        computed = sum(len(batch.tokens) for batch in batches) / len(divided)
        return Share(rows, gathered_keys, padded_rows, max(map(len, divided)), computed)

    def _worst_case(self, lengths: np.ndarray, ranks: int, micro_tokens: int) -> Share:
        """The longest items meet in one step, and sharing saves no row."""
        samples, new_tokens = (self.replies.samples, self.replies.tokens) if self.replies else (1, 0)
        sizes = (lengths.max(1) * lengths.shape[1] if self.padded else lengths.sum(1)) + new_tokens
        longest = _largest(sizes, -(-min(self.batch_size, len(sizes)) // ranks))
        count = samples * len(longest)
        total = samples * int(longest.sum())
        rows = max(int(longest[0]), min(micro_tokens, total))
        gathered_keys = min(total, samples * rows) if self.replies and self.share_prefixes else 0
        mean = float(sizes.mean())
        beside_the_longest = min(count - 1, int((rows - longest[0]) / mean))
        padded_rows = (1 + beside_the_longest) * lengths.shape[1] * (int(lengths.max()) + new_tokens)
        passes = min(count, -(-int(mean * count) // rows))
        return Share(rows, gathered_keys, padded_rows, passes, mean * count)


def lengths_of(data: Dataset | np.ndarray) -> np.ndarray:
    """(items, examples of an item)."""
    if isinstance(data, Dataset):
        return np.asarray(data.store.index[data.positions, :, 1], np.int64)
    return data.reshape(len(data), -1)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(values)[::-1][:count]


def _padded_rows(batch: Batch) -> int:
    lengths = batch.bounds[0].diff()
    return len(lengths) * int(lengths.max())
