"""Two ways to take sequences through the model: many at once over our cache, or one over transformers' own."""

import collections
import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora.core.batch import shared_length
from fnqlora.models import families
from fnqlora.models.bound import Bound
from fnqlora.models.cache import Cache
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site
from fnqlora.ops.attention import Layout, cached

SEATS = 64  # sequences at once
_PROMPT_TOKENS = 2048  # computed in one pass. With shared prefixes counted in full, eight times as many.
_CPU_CACHE_BYTES, _SHARE_OF_A_GPU = 2**31, 0.25


@dataclasses.dataclass(eq=False)
class Sequence:
    index: int
    prompt: np.ndarray
    most: int  # new tokens
    new: list[int] = dataclasses.field(default_factory=list)
    seat: int = 0
    slots: list[int] = dataclasses.field(default_factory=list)  # of its tokens in the cache
    borrowed: int = 0  # how many of those were another sequence's first

    @property
    def tokens(self) -> np.ndarray:
        return np.array([*self.prompt, *self.new]) if self.new else self.prompt

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new)


Waiting = collections.deque[Sequence]


class Packed:
    """Each method that runs the model makes one pass, and gives the last hidden state of each sequence."""

    def __init__(self, bound: Bound) -> None:
        self.live: list[Sequence] = []
        self._bound, self._device, self._budget = bound, bound.model.device, _most_slots(bound.model)
        self._cache = Cache(torch.empty(0), torch.empty(0))
        self._table = torch.zeros(SEATS, 0, dtype=torch.int32, device=self._device)
        self._users: list[int] = []  # by slot
        self._free: list[int] = []
        self._switch = families.rope_switch(bound.model.config)

    def admit(self, waiting: Waiting) -> list[Sequence]:
        """Seat the first of those that there is room for. A sequence on its own always fits."""
        model = self._bound.model
        admitted: list[Sequence] = []
        for sequence in [s for s in self.live if s.length == self._switch]:
            self.release(sequence)  # Long RoPE changes its frequencies here, so all its keys are computed again.
            waiting.appendleft(sequence)
        computed = in_full = 0
        while waiting and len(self.live) < SEATS:
            sequence = waiting[0]
            lenders = [] if not model.can_share_prefixes else admitted if model.skeleton.recurrent else self.live
            prefixes = (other.slots[: shared_length(sequence.prompt, other.prompt)] for other in lenders)
            prefix: list[int] = max(prefixes, key=len, default=[])
            sequence.borrowed = len(prefix)
            own = sequence.length - sequence.borrowed
            computed, in_full = computed + own, in_full + sequence.length
            if (self.live and self._promised() + own + sequence.most > self._budget) or (
                admitted and max(computed, in_full // 8) > _PROMPT_TOKENS
            ):
                break
            sequence.seat = min(set(range(SEATS)) - {other.seat for other in self.live})
            for slot in prefix:
                self._users[slot] += 1
            sequence.slots = prefix + self._take(own)
            self.live.append(waiting.popleft())
            admitted.append(sequence)
        return admitted

    def release(self, sequence: Sequence) -> None:
        self.live.remove(sequence)
        for slot in reversed(sequence.slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._free.append(slot)

    def start(self, sequences: list[Sequence]) -> Tensor:
        own = [slot for s in sequences for slot in s.slots[s.borrowed :]]
        every = [slot for s in sequences for slot in s.slots]
        row_of = {slot: row for row, slot in enumerate(own)}
        borrows = not row_of.keys() >= set(every)
        sizes = [[s.length - s.borrowed for s in sequences], [s.length for s in sequences]]
        bounds = torch.tensor([[0, *itertools.accumulate(each)] for each in sizes], dtype=torch.int32)
        rows = self._tensor(every if borrows else [row_of[slot] for slot in every])
        tokens = self._tensor(np.concatenate([s.tokens[s.borrowed :] for s in sequences]))
        positions = self._tensor(np.concatenate([np.arange(s.borrowed, s.length) for s in sequences]))

        self._prepare(self._tensor(own), self._tensor([s.seat for s in sequences]))
        for sequence in sequences:
            self._table[sequence.seat, : sequence.length] = self._tensor(sequence.slots)
        self._cache.pages, self._cache.borrows = None, borrows
        layout = Layout(bounds, bounds.to(self._device), rows)
        return self._bound.packed(tokens, positions, layout, self._cache)[layout.bounds[0, 1:] - 1]

    def step(self) -> Tensor:
        for sequence, slot in zip(self.live, self._take(len(self.live)), strict=True):
            sequence.slots.append(slot)
        columns = [(s.new[-1], s.length - 1, s.length, s.slots[-1], s.seat) for s in self.live]
        tokens, positions, lengths, slots, seats = self._tensor(list(zip(*columns, strict=True)))
        self._prepare(slots, seats)
        self._table[seats, positions] = slots.int()
        self._cache.pages = cached.Pages(self._table, seats, lengths, max(s.length for s in self.live))
        return self._bound.packed(tokens, positions, None, self._cache)

    def _prepare(self, slots: Tensor, seats: Tensor) -> None:
        """Room doubles when it runs out."""
        cache, longest = self._cache, max(s.length for s in self.live)
        cache.slots, cache.seats = slots, seats
        cache.seat_count = max(cache.seat_count, len(self.live))
        if len(self._users) > cache.slot_count:
            cache.slot_count = max(len(self._users), min(2 * len(self._users), self._budget))
        if longest > self._table.shape[1]:
            self._table = torch.nn.functional.pad(self._table, (0, longest))

    def _promised(self) -> int:
        """The slots that are in use, or may yet be."""
        return len(self._users) - len(self._free) + sum(s.most - len(s.new) for s in self.live)

    def _take(self, count: int) -> list[int]:
        slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for slot in slots:
            self._users[slot] = 1
        fresh = range(len(self._users), len(self._users) + count - len(slots))
        self._users += [1] * len(fresh)
        return [*slots, *fresh]

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


class Alone:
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


def _most_slots(model: Model) -> int:
    """It depends on the kind of device and not on what is free, so that a run repeats."""
    on_cpu = model.device.type == "cpu"
    budget = (
        _CPU_CACHE_BYTES if on_cpu else _SHARE_OF_A_GPU * torch.cuda.get_device_properties(model.device).total_memory
    )

    def key_width(block: Site) -> int:
        widths = (module.out_features for name, module in block.adaptable.items() if families.makes_keys(name))
        return next(widths, 1 if block.recurrent else model.skeleton.head_shape[1])

    return int(budget // (2 * sum(map(key_width, model.skeleton.blocks)) * model.dtype.itemsize))
