"""The running batch, which sequences join and leave, and the engine that it keeps for the next one."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict

from fnqlora import compat
from fnqlora.core import keys, operands
from fnqlora.core.checks import checked_base
from fnqlora.core.generation import limits
from fnqlora.core.generation.engines import Batched, Engine, Single, Waiting
from fnqlora.core.generation.sampling import Sampling
from fnqlora.core.generation.sequence import Sequence
from fnqlora.errors import warn
from fnqlora.models import seam
from fnqlora.models.base import Base
from fnqlora.models.bound import Bound
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Skeleton, build
from fnqlora.ops import formats

T = TypeVar("T")
Emit = Callable[[int, list[int], bool], None]  # takes an index, its new tokens so far, and whether those are all


class RunningBatch:
    """A sequence's tokens depend on its prompt, index and sampling, and not on which others come and go."""

    def __init__(self, engine: Engine, base: Base, stops: set[int]) -> None:
        self.engine, self.waiting = engine, Waiting()
        self._base, self._stops, self._model = base, stops, engine.bound.model
        self._shortened: set[Sequence] = set()  # those that the model has too few positions for
        engine.rows.stop_at(stops)

    def add(self, sequence: Sequence) -> None:
        """It joins when there is room. Its prompt has been checked."""
        positions = self._model.skeleton.position_limit or math.inf
        if sequence.length + sequence.remaining > positions + 1:
            self._shortened.add(sequence)
            sequence.max_new_tokens = int(positions + 1 - len(sequence.prompt))
        if sequence.follows:  # whose room is taken already
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._shortened.discard(sequence)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.engine.live or sequence in self.engine.paused:
            self.engine.release(sequence)

    def advance(self, emit: Emit) -> bool:
        """Start those that there is room for, or else take all a step or a few further. False if none can go on.

        `emit` is called for each new token, and must not use the model. With a sharded base every rank makes the call.
        """
        admitted = self.engine.admit(self.waiting)
        busy = bool(self.engine.live)
        if not (self._base.ranks.all_reduce_max(busy) if self._base.sharded else busy):
            return False
        if not busy:  # Another rank is, and needs this one's shards.
            admitted = self.engine.admit(Waiting([Sequence(-1, np.zeros(1, np.int64), 1)]))
        self.engine.rows.mark_seen(admitted)
        sequences = admitted or list(self.engine.live)
        for tokens in [self.engine.start(admitted)] if admitted else self.engine.step():
            for sequence, token in zip(sequences, tokens, strict=False):
                if sequence in self.engine.live:
                    finished = self._append(sequence, token)
                    if busy:
                        emit(sequence.index, sequence.new, finished)
        return True

    def finish(self) -> None:
        """Advance until no sequence is left."""
        while self.advance(lambda *_: None):
            pass

    def _append(self, sequence: Sequence, token: int) -> bool:
        """Whether that was its last."""
        sequence.new.append(token)
        ended = token in self._stops or (sequence.ends is not None and sequence.ends(sequence.new))
        if not ended and sequence.remaining > 0:
            return False
        if not ended and sequence in self._shortened:
            limit = self._model.skeleton.position_limit
            warn(f"A text was cut short, as {self._model.name} has only {limit:,} positions.")
        self._shortened.discard(sequence)
        (self.engine.pause if sequence.pauses else self.engine.release)(sequence)
        return True


def run(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, stop: Collection[int] | None,
    f: Callable[[RunningBatch], T], reserve: limits.Room | None = None,
) -> T:  # fmt: skip
    """Call `f`, during which other threads cannot use the model.

    The engine and its recordings then stay with the model for the next call on this base, if they take little memory
    or if that was `reserve`d. They go when the base does, or at `release`.
    """
    stops = {int(token) for token in (model.stop_tokens if stop is None else stop)}
    spare, checked = model.skeleton.spare, checked_base(model, base)
    model = _for_generation(model)
    keeps = model.skeleton.packed and not (compat.in_autocast() or compat.in_transform())
    parts = [part for leaf in checked.leaves.values() for part in formats.parts(leaf)] if keeps else []
    key: Any = model, lora is None, [(part.data_ptr(), compat.version(part)) for part in parts]

    with torch.inference_mode(False), torch.no_grad():  # The buffers may be written in another mode later.
        engine, _ = (keeps and spare.take(key)) or (_new_engine(model), ())
        if reserve and isinstance(engine, Batched):
            engine.make_room(reserve)
        values = seam.Values(model, checked, operands.prepare(model, lora).operands, {})
        result = engine.bound.run(values, lambda: f(RunningBatch(engine, checked, stops)))
    is_reusable = keeps and engine.bound.all_at_hand and not (engine.live or engine.paused)
    if is_reusable and isinstance(engine, Batched) and (reserve or limits.is_small(model, engine.room)):
        spare.put(key, (engine, parts), base)  # The parts stay, so that no others can take their addresses.
    return result


class Standing:
    """A running batch that outlasts a call, so that several adapters can take turns over one base."""

    def __init__(
        self, model: Model, base: TensorDict | Base, lora: TensorDict | None, stop: Collection[int], share: float
    ) -> None:
        """`share` is its part of the memory that a cache may take."""
        checked, model = checked_base(model, base), _for_generation(model)
        with torch.no_grad():
            self._values = seam.Values(model, checked, operands.prepare(model, lora).operands, {})
            self.batch = RunningBatch(_new_engine(model, share), checked, set(stop))

    def warm_up(self, length: int) -> None:
        """Take room for sequences of this length, and record the commonest steps, so that no client waits for that."""
        if not isinstance(engine := self.batch.engine, Batched):
            return
        engine.make_room(limits.to_serve(engine.bound.model, engine.budget, length))
        for sampling, count in itertools.product((Sampling(), Sampling(keys.key(0))), limits.FEW):
            for index in range(count):
                self.batch.add(Sequence(index, np.array([index]), 2, sampling))
            self.run(self.batch.finish)

    def run(self, f: Callable[[], T]) -> T:
        """Only within `f` can the batch advance."""
        with torch.no_grad():
            return self.batch.engine.bound.run(self._values, f)


def release(model: Model) -> None:
    model.skeleton.spare.clear()


@contextlib.contextmanager
def released(model: Model) -> Iterator[None]:
    """Around work that plans its memory, and gives it all back."""
    release(model)
    try:
        yield
    finally:
        release(model)


def _new_engine(model: Model, share: float = 1.0) -> Engine:
    return Batched(Bound(model), share) if model.skeleton.packed else Single(Bound(model))


def _for_generation(model: Model) -> Model:
    if model.skeleton.selects_keys:
        return dataclasses.replace(model, skeleton=_unpacked(model.skeleton, model.dtype, model.device))
    return model


@functools.lru_cache(maxsize=1)
def _unpacked(skeleton: Skeleton, dtype: torch.dtype, device: torch.device) -> Skeleton:
    return build(skeleton.config, "sdpa", dtype, device)
