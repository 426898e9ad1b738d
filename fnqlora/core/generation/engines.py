"""Two ways to take sequences through the model: many at once over our cache, or one over transformers' own."""

import collections
import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.core.batch import shared_length
from fnqlora.core.generation.limits import PROMPT_TOKENS, SLOTS, cell_budget, cells_to_allocate
from fnqlora.models import families
from fnqlora.models.bound import Bound
from fnqlora.models.cache import Cache
from fnqlora.ops.packing import Layout, Pages


@dataclasses.dataclass(eq=False)
class Sequence:
    index: int
    prompt: np.ndarray
    max_new_tokens: int
    new: list[int] = dataclasses.field(default_factory=list)
    slot: int = 0
    cells: list[int] = dataclasses.field(default_factory=list)  # of its tokens in the cache
    borrowed: int = 0  # how many of those were another sequence's first

    @property
    def tokens(self) -> np.ndarray:
        return np.array([*self.prompt, *self.new]) if self.new else self.prompt

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)


Waiting = collections.deque[Sequence]


class Batched:
    """Each method that runs the model makes one pass, and gives the last hidden state of each sequence."""

    def __init__(self, bound: Bound) -> None:
        self.live: list[Sequence] = []
        self._bound, self._device = bound, bound.model.device
        self._budget = cell_budget(bound.model, devices.total_memory(self._device))
        self._cache = Cache(torch.empty(0), torch.empty(0))
        self._table = torch.zeros(SLOTS, 0, dtype=torch.int32, device=self._device)
        self._users: list[int] = []  # by cell
        self._free: list[int] = []
        self._switch = families.rope_switch(bound.model.config)

    def admit(self, waiting: Waiting) -> list[Sequence]:
        """Give slots to the first of those that there is room for. A sequence on its own always fits."""
        model = self._bound.model
        admitted: list[Sequence] = []
        for sequence in [s for s in self.live if s.length == self._switch]:
            self.release(sequence)  # Long RoPE changes its frequencies here, so all its keys are computed again.
            waiting.appendleft(sequence)
        computed = in_full = 0
        while waiting and len(self.live) < SLOTS:
            sequence = waiting[0]
            lenders = [] if not model.can_share_prefixes else admitted if model.skeleton.recurrent else self.live
            prefixes = (other.cells[: shared_length(sequence.prompt, other.prompt)] for other in lenders)
            prefix: list[int] = max(prefixes, key=len, default=[])
            sequence.borrowed = len(prefix)
            fresh = sequence.length - sequence.borrowed
            computed, in_full = computed + fresh, in_full + sequence.length
            if (self.live and self._promised() + fresh + sequence.max_new_tokens > self._budget) or (
                admitted and max(computed, in_full // 8) > PROMPT_TOKENS
            ):
                break
            sequence.slot = min(set(range(SLOTS)) - {other.slot for other in self.live})
            for cell in prefix:
                self._users[cell] += 1
            sequence.cells = prefix + self._take(fresh)
            self.live.append(waiting.popleft())
            admitted.append(sequence)
        return admitted

    def release(self, sequence: Sequence) -> None:
        self.live.remove(sequence)
        for cell in reversed(sequence.cells):
            self._users[cell] -= 1
            if not self._users[cell]:
                self._free.append(cell)

    def start(self, sequences: list[Sequence]) -> Tensor:
        fresh = [cell for s in sequences for cell in s.cells[s.borrowed :]]
        every = [cell for s in sequences for cell in s.cells]
        row_of = {cell: row for row, cell in enumerate(fresh)}
        borrows = not row_of.keys() >= set(every)
        sizes = [[s.length - s.borrowed for s in sequences], [s.length for s in sequences]]
        bounds = torch.tensor([[0, *itertools.accumulate(each)] for each in sizes], dtype=torch.int32)
        rows = self._tensor(every if borrows else [row_of[cell] for cell in every])
        tokens = self._tensor(np.concatenate([s.tokens[s.borrowed :] for s in sequences]))
        positions = self._tensor(np.concatenate([np.arange(s.borrowed, s.length) for s in sequences]))

        self._prepare(self._tensor(fresh), self._tensor([s.slot for s in sequences]))
        for sequence in sequences:
            self._table[sequence.slot, : sequence.length] = self._tensor(sequence.cells)
        self._cache.pages, self._cache.borrows = None, borrows
        layout = Layout(bounds, bounds.to(self._device), rows)
        return self._bound.packed(tokens, positions, layout, self._cache)[layout.bounds[0, 1:] - 1]

    def step(self) -> Tensor:
        for sequence, cell in zip(self.live, self._take(len(self.live)), strict=True):
            sequence.cells.append(cell)
        columns = [(s.new[-1], s.length - 1, s.length, s.cells[-1], s.slot) for s in self.live]
        tokens, positions, lengths, cells, slots = self._tensor(list(zip(*columns, strict=True)))
        self._prepare(cells, slots)
        self._table[slots, positions] = cells.int()
        self._cache.pages = Pages(self._table, slots, lengths, max(s.length for s in self.live))
        return self._bound.packed(tokens, positions, None, self._cache)

    def _prepare(self, cells: Tensor, slots: Tensor) -> None:
        cache, longest = self._cache, max(s.length for s in self.live)
        cache.cells, cache.slots = cells, slots
        cache.slot_count = max(cache.slot_count, len(self.live))
        if len(self._users) > cache.cell_count:
            cache.cell_count = cells_to_allocate(len(self._users), self._budget)
        if longest > self._table.shape[1]:
            self._table = torch.nn.functional.pad(self._table, (0, longest))

    def _promised(self) -> int:
        """The cells that are in use, or may yet be."""
        return len(self._users) - len(self._free) + sum(s.max_new_tokens - len(s.new) for s in self.live)

    def _take(self, count: int) -> list[int]:
        cells = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for cell in cells:
            self._users[cell] = 1
        fresh = range(len(self._users), len(self._users) + count - len(cells))
        self._users += [1] * len(fresh)
        return [*cells, *fresh]

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


class Single:
    """For a model that cannot be packed."""

    def __init__(self, bound: Bound) -> None:
        self.live: list[Sequence] = []
        self._bound = bound
        self._state: dict[str, Any] = {}

    def admit(self, waiting: Waiting) -> list[Sequence]:
        if self.live or not waiting:
            return []
        self.live, self._state = [waiting.popleft()], {}
        return list(self.live)

    def release(self, sequence: Sequence) -> None:
        self.live = []

    def start(self, sequences: list[Sequence]) -> Tensor:
        return self._run(sequences[0].prompt.tolist())

    def step(self) -> Tensor:
        return self._run(self.live[0].new[-1:])

    def _run(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens], device=self._bound.model.device)
        output = self._bound.stock(input_ids=ids, use_cache=True, **self._state)
        self._state = {k: v for k, v in output.items() if k in ("cache", "past_key_values", "cache_params")}
        return output[0][:, -1]
