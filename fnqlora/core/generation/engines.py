"""Two ways to take sequences through the model: many at once over our cache, or one over transformers' own.

`start` makes one pass over prompts, and gives each one's first token. `step` gives, for one or more steps, a token for
each live sequence. Those that follow a sequence's last mean nothing.
"""

import collections
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.core.batch import shared_length
from fnqlora.core.generation import limits, on_host
from fnqlora.core.generation.cells import Cells
from fnqlora.core.generation.limits import SLOTS, cell_budget
from fnqlora.core.generation.prompt_pass import is_too_much, prompt_pass, upload
from fnqlora.core.generation.recordings import Recordings, Step
from fnqlora.core.generation.rows import Needs, Rows
from fnqlora.core.generation.sequence import Sequence
from fnqlora.models import families
from fnqlora.models.bound import Bound
from fnqlora.models.cache import Cache
from fnqlora.models.vision import sight
from fnqlora.ops.packing import Pages

Waiting = collections.deque[Sequence]
_AHEAD = 256  # cells that a sequence takes at once for its tokens to come
_CHECKED = 2  # sequences on which a recording is checked


class Batched:
    def __init__(self, bound: Bound, share: float = 1.0) -> None:
        """`share` is its part of the memory that a cache may take."""
        self.live: list[Sequence] = []
        self.paused: list[Sequence] = []  # They have cells, and no slot.
        self.bound, self.rows, self.recordings = bound, Rows(bound.model), Recordings(bound)
        self._device, self._cells = bound.model.device, Cells()
        self.budget = int(share * cell_budget(bound.model, devices.total_memory(self._device)))
        self._cache = Cache(torch.empty(0), torch.empty(0))
        self._table = torch.zeros(1 + SLOTS, 0, dtype=torch.int32, device=self._device)  # each slot's cells
        self._switch = families.rope_switch(bound.model.config)

    @property
    def room(self) -> limits.Room:
        return limits.Room(self._cache.cell_count, self._cache.slot_count, self._table.shape[1])

    def make_room(self, room: limits.Room) -> None:
        """At least so much. What grows is moved, so the steps have to be recorded again."""
        room = limits.Room(*map(max, room, self.room))
        if room != self.room:
            self.recordings.drop()
            self._cache.cell_count, self._cache.slot_count = room.cells, room.slots
            self._table = torch.nn.functional.pad(self._table, (0, room.length - self._table.shape[1]))

    def admit(self, waiting: Waiting) -> list[Sequence]:
        """Give slots to the first of those that there is room for. A sequence on its own always fits."""
        admitted: list[Sequence] = []
        for sequence in [s for s in self.live if s.length == self._switch]:
            self.release(sequence)  # Long RoPE changes its frequencies here, so all its keys are computed again.
            waiting.appendleft(sequence)
        computed = in_full = 0
        while waiting and len(self.live) < SLOTS:
            sequence = waiting[0]
            earlier = sequence.follows if sequence.follows in self.paused else None
            # A sequence's last token has not been through the model.
            prefix = earlier.cells[: earlier.length - 1] if earlier else self._shared_prefix(sequence, admitted)
            sequence.borrowed = len(prefix)
            fresh = sequence.length - sequence.borrowed
            computed, in_full = computed + fresh, in_full + sequence.length
            if not (earlier or self._has_room(sequence)) or (admitted and is_too_much(computed, in_full)):
                break
            sequence.slot = min(set(range(1, 1 + SLOTS)) - {other.slot for other in self.live})
            self._cells.share(prefix)
            sequence.cells = prefix + self._cells.take(fresh + min(sequence.remaining - 1, _AHEAD))
            self.live.append(waiting.popleft())
            admitted.append(sequence)
            if earlier:
                self.release(earlier)
        return admitted

    def pause(self, sequence: Sequence) -> None:
        """A recurrent state cannot be borrowed, so what follows such a model's sequence is computed whole."""
        model = self.bound.model
        if model.can_share_prefixes and not model.skeleton.recurrent:
            self.live.remove(sequence)
            self.paused.append(sequence)
        else:
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        (self.live if sequence in self.live else self.paused).remove(sequence)
        self._cells.release(sequence.cells)
        if not (self.live or self.paused):
            self._cells = Cells()  # so that the next prompts' cells lie in order again

    def start(self, sequences: list[Sequence]) -> list[int]:
        self._enter_cells(sequences)
        for sequence in sequences:
            sequence.shift = sight.shift(self.bound.model, sequence.images)
        last_rows = np.cumsum([s.length - s.borrowed for s in sequences]) - 1
        hidden = prompt_pass(self.bound, self._cache, sequences)[self._tensor(last_rows)]
        return _next_tokens(self, hidden, sequences)

    def step(self) -> list[list[int]]:
        live, recordings = self.live, self.recordings
        self._take_cells_ahead(recordings.burst)
        key = size, needs = limits.bucket(len(live)), Needs.of(live)
        if key not in recordings.made and not recordings.obstacle:
            self.rows.load([])
            recordings.record(key, self._step(size, needs, None), self._dry_run)

        self.rows.load(live)
        if recordings.obstacle:
            logits = self._step(len(live), needs, max(s.length for s in live))()
            return [on_host.revised(self.rows, logits, live, self.rows.read(1)[0])]
        if any(s.needs_logits for s in live):
            recordings.made[key].replay()
            return [on_host.revised(self.rows, recordings.made[key].result, live, self.rows.read(1)[0])]
        until_the_switch = (self._switch - s.length for s in live if self._switch and s.length < self._switch)
        turns = min(recordings.burst, max(s.remaining for s in live), *until_the_switch)
        for _ in range(turns):
            recordings.made[key].replay()
        return self.rows.read(turns)

    def _step(self, count: int, needs: Needs, longest: int | None) -> Step:
        def logits(tokens: Tensor, positions: Tensor, slots: Tensor, shifts: Tensor) -> Tensor:
            cache = self._cache
            cache.cells, cache.slots = self._table[slots, positions].long(), slots
            cache.pages = Pages(self._table, slots, positions + 1, longest)
            if families.has_position_axes(self.bound.model.skeleton.config):
                positions = positions + shifts
            return self.bound.logits(self.bound.packed(tokens, positions, None, cache))

        return functools.partial(self.rows.step, count, needs, logits)

    def _dry_run(self, step: Step) -> list[Tensor]:
        """Some sequences' logits and recurrent states after a step that is then undone. The next rewrites its keys."""
        sequences, states = self.live[:_CHECKED], [x for each in self._cache.recurrent.values() for x in each]
        slots = self._tensor([0, *(s.slot for s in sequences)])
        before = [x[slots] for x in states]
        self.rows.load(sequences)
        try:
            return [step()[: len(sequences)].clone(), *(x[slots[1:]] for x in states)]
        finally:
            self.rows.mark_seen(sequences)
            for x, old in zip(states, before, strict=True):
                x.index_copy_(0, slots, old)

    def _take_cells_ahead(self, turns: int) -> None:
        short = [s for s in self.live if len(s.cells) < s.length - 1 + min(turns, s.remaining)]
        for sequence in short:
            sequence.cells += self._cells.take(
                sequence.length - 1 + min(sequence.remaining, _AHEAD) - len(sequence.cells)
            )
        if short:
            self._enter_cells(short)

    def _enter_cells(self, sequences: list[Sequence]) -> None:
        needed = limits.Room(
            self._cells.extent, 1 + max(s.slot for s in self.live), max(len(s.cells) for s in sequences)
        )
        self.make_room(limits.grown(self.bound.model, self.room, needed, self.budget))
        for sequence in sequences:
            self._table[sequence.slot, : len(sequence.cells)] = self._tensor(sequence.cells)

    def _shared_prefix(self, sequence: Sequence, admitted: list[Sequence]) -> list[int]:
        """The cells that it can borrow."""
        model = self.bound.model
        if not model.can_share_prefixes:
            return []
        lenders = admitted if model.skeleton.recurrent else self.live + self.paused
        prefixes = (other.cells[: shared_length(sequence.identity, other.identity)] for other in lenders)
        return max(prefixes, key=len, default=[])

    def _has_room(self, sequence: Sequence) -> bool:
        """For it and all that will follow it, beside what the others use or may yet. So no cache is ever given up."""
        others = self.live + self.paused
        if not self.live and not (self.paused and sequence.pauses):
            return True
        promised = self._cells.in_use + sum(s.longest - len(s.cells) for s in others)
        return len(others) < SLOTS and promised + sequence.longest - sequence.borrowed <= self.budget

    def _tensor(self, values: Any) -> Tensor:
        return upload(values, self._device)


class Single:
    """For a model that cannot be packed."""

    def __init__(self, bound: Bound) -> None:
        self.live: list[Sequence] = []
        self.paused: list[Sequence] = []  # None ever is.
        self.bound, self.rows = bound, Rows(bound.model)
        self._state: dict[str, Any] = {}

    def admit(self, waiting: Waiting) -> list[Sequence]:
        if self.live or not waiting:
            return []
        self.live = [waiting.popleft()]
        return list(self.live)

    def release(self, sequence: Sequence) -> None:
        self.live, self._state = [], {}

    pause = release

    def start(self, sequences: list[Sequence]) -> list[int]:
        return _next_tokens(self, self._run(sequences[0].prompt.tolist()), sequences)

    def step(self) -> list[list[int]]:
        return [_next_tokens(self, self._run(self.live[0].new[-1:]), self.live)]

    def _run(self, tokens: list[int]) -> Tensor:
        output = self.bound.stock(torch.tensor(tokens, device=self.bound.model.device), **self._state)
        self._state = {k: v for k, v in output.items() if k in ("cache", "past_key_values", "cache_params")}
        return output[0][:, -1]


Engine = Batched | Single


def _next_tokens(engine: Engine, hidden: Tensor, sequences: list[Sequence]) -> list[int]:
    engine.rows.load(sequences)
    logits = engine.bound.logits(hidden)
    return on_host.revised(engine.rows, logits, sequences, engine.rows.choose(logits, Needs.of(sequences)).tolist())
