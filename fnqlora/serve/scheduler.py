"""The one thread that uses the models. Requests join their model's running batch, and the models take turns."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import queue
import time
import traceback
from collections.abc import Callable
from typing import Any

from fnqlora.console import Console
from fnqlora.core.generation.running import Standing
from fnqlora.core.generation.sequence import Sequence
from fnqlora.serve.refusal import Refusal
from fnqlora.serve.served import Served, Task

_TURN, _IDLE = 0.25, 0.1  # seconds: that a model goes on while another waits, and between looks at the time to stop
_PAUSE, _LONGEST_PAUSE = 0.01, 0.1  # between a stream's events, for each other reply. Events take time from generation.


class Ticket:
    """A request's tasks on their way. It is made on the event loop, which the scheduler wakes when there is news."""

    def __init__(self, served: Served, tasks: list[Task], streams: bool) -> None:
        self.served, self.tasks = served, tasks
        self.finished = [False] * len(tasks)
        self.counts = [0] * len(tasks)  # of the tokens that may be read
        self.error: Refusal | None = None
        self.streams, self._told = streams, [-math.inf] * len(tasks)
        self._news, self._loop = asyncio.Event(), asyncio.get_running_loop()

    async def news(self) -> None:
        await self._news.wait()
        self._news.clear()
        if self.error:
            raise self.error

    def progress(self, number: int, count: int, finished: bool, pause: float) -> None:
        """A stream is told of new tokens at most every `pause` seconds."""
        if finished or (self.streams and time.monotonic() - self._told[number] >= pause):
            self._told[number] = time.monotonic()
            self._on_the_loop(self._note, number, count, finished)

    def fail(self, error: Refusal) -> None:
        self.error = error
        self._on_the_loop(self._news.set)

    def _note(self, number: int, count: int, finished: bool) -> None:
        self.counts[number], self.finished[number] = count, finished
        self._news.set()

    def _on_the_loop(self, f: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # It has been closed.
            self._loop.call_soon_threadsafe(f, *arguments)


@dataclasses.dataclass
class _Lane:
    served: Served
    standing: Standing
    owners: dict[int, tuple[Ticket, int]] = dataclasses.field(default_factory=dict)  # by `id` of the new tokens

    def emit(self, _: int, new: list[int], finished: bool) -> None:
        ticket, number = self.owners.pop(id(new)) if finished else self.owners[id(new)]
        ticket.progress(number, len(new), finished, min(_PAUSE * (len(self.owners) - 1), _LONGEST_PAUSE))


class Scheduler:
    def __init__(self, models: list[Served], base: Any, console: Console) -> None:
        self._base, self._console = base, console
        self._lanes = {served: self._new_lane(served) for served in models}
        for served, lane in self._lanes.items():
            lane.standing.warm_up(served.context)
        self._orders: queue.SimpleQueue[tuple[Ticket, bool]] = queue.SimpleQueue()

    def submit(self, ticket: Ticket) -> None:
        self._orders.put((ticket, True))

    def cancel(self, ticket: Ticket) -> None:
        self._orders.put((ticket, False))

    def run(self, should_stop: Callable[[], bool]) -> None:
        for served in itertools.cycle(list(self._lanes)):
            if should_stop():
                return
            self._take_orders(wait=not any(lane.owners for lane in self._lanes.values()))
            if (lane := self._lanes[served]).owners:
                self._take_a_turn(lane, should_stop)

    def _take_a_turn(self, lane: _Lane, should_stop: Callable[[], bool]) -> None:
        """Handing a model its weights takes several steps' time, so it keeps them for as long as no other waits."""

        def advance() -> None:
            end = time.monotonic() + _TURN
            while not should_stop():
                others_wait = any(other.owners for other in self._lanes.values() if other is not lane)
                if others_wait and (time.monotonic() > end or not lane.owners):
                    return
                lane.standing.batch.advance(lane.emit)
                self._take_orders(wait=not lane.owners and not others_wait)

        try:
            lane.standing.run(advance)
        except Exception:  # The server goes on, with an empty batch.
            self._console.warn(f"Generation failed for {lane.served.name}:\n{traceback.format_exc()}")
            for ticket, _ in lane.owners.values():
                ticket.fail(Refusal(500, "Generation failed. The server's log has the cause."))
            self._lanes[lane.served] = self._new_lane(lane.served)

    def _take_orders(self, wait: bool) -> None:
        with contextlib.suppress(queue.Empty):
            self._obey(*self._orders.get(wait, _IDLE))
            while True:
                self._obey(*self._orders.get_nowait())

    def _obey(self, ticket: Ticket, joins: bool) -> None:
        lane = self._lanes[ticket.served]
        sequences: list[Sequence] = [task.sequence for task in ticket.tasks]
        for number, sequence in enumerate(sequences):
            if joins:
                lane.owners[id(sequence.new)] = ticket, number
                lane.standing.batch.add(sequence)
            elif lane.owners.pop(id(sequence.new), None):
                lane.standing.batch.cancel(sequence)

    def _new_lane(self, served: Served) -> _Lane:
        trained = served.trained
        return _Lane(served, Standing(trained.model, self._base, trained.lora, served.replies.stop, served.share))
