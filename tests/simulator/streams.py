"""Streams and events.

Every operation is done at once. Beside that, vector clocks track what a real device is *known* to have finished,
and using memory that unfinished work may still change is an error.
"""

import threading
from typing import NamedTuple

from torch import Tensor

from tests.simulator import activity, memory
from tests.simulator.gpu import require


class Clock(dict):
    """For each stream, the number of its last operation that is known to have finished."""

    def merge(self, other):
        for stream, number in list(other.items()):
            self[stream] = max(number, self.get(stream, 0))

    def includes(self, work):
        return self.get(work.stream, 0) >= work.number


class Work(NamedTuple):
    stream: "Stream"
    number: int


class Copy(NamedTuple):
    """A non-blocking copy from or to some bytes of a pinned storage."""

    work: Work
    span: range
    to_host: bool


class Stream:
    device, device_index, device_type = memory.DEVICE, 0, "cuda"

    def __init__(self, device=None, priority=0):
        self.clock = Clock({self: 0})  # what will have finished when its next operation starts
        self.capture = None  # the graph that its work goes into
        self.has_cublas_workspace = False

    def enqueue(self):
        self.clock[self] += 1
        return Work(self, self.clock[self])

    def wait_stream(self, other):
        self.clock.merge(other.clock)

    def wait_event(self, event):
        self.clock.merge(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _block("synchronize", self.clock, explicit=True)

    def __enter__(self):
        _thread.entered.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error):
        set_stream(_thread.entered.pop())


class Event:
    def __init__(self, *args, **options):
        self.clock = Clock()

    def record(self, stream=None):
        self.clock = Clock((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _block("synchronize", self.clock, explicit=True)

    def query(self):
        _host.merge(self.clock)
        return True


DEFAULT = Stream()
_host = Clock()
_queued = Clock()  # all work so far


class _Thread(threading.local):
    def __init__(self):
        self.stream = DEFAULT
        self.entered = []


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


def set_stream(stream):
    _thread.stream = stream


def synchronize(device=None):
    _block("synchronize", _queued, explicit=True)


def wait(cause):
    """An operation blocks the host until the current stream has caught up."""
    _block(cause, current_stream().clock)


def _block(cause, clock, explicit=False):
    refuse_in_a_capture(f"a wait, for {cause}")
    activity.count_wait(cause, explicit)
    _host.merge(clock)


def capture():
    """The graph that the current stream's work goes into, if any. After a fault it takes no more."""
    graph = current_stream().capture
    require(not (graph and graph.invalid), "CUDA error: operation failed due to a previous error during capture")
    return graph


def refuse_in_a_capture(what):
    if graph := capture():
        graph.invalid = True
        require(False, f"CUDA error: operation not permitted when stream is capturing: {what}")


def enqueue(name, used, written):
    """Queue an operation on device tensors."""
    stream = current_stream()
    for x in used:
        _require_written(name, memory.record_of(x).last_write, stream.clock)
    work = stream.enqueue()
    _queued[stream] = work.number
    for x in written:
        memory.record_of(x).last_write = work
    return work


def transfer(source, destination, non_blocking):
    """Queue a copy between the host and the device."""
    to_host = memory.on_device(source)
    host, device = (destination, source) if to_host else (source, destination)
    name = "copy_to_host" if to_host else "copy_to_device"
    activity.count_launch(name)
    if not (pinned := memory.is_pinned(host)):
        refuse_in_a_capture("a copy from or to pageable memory")
    elif graph := capture():
        graph.before_writing([destination])
        graph.add(Tensor.copy_, destination, source)
    for copy in _conflicts(host, writes=to_host) if pinned else ():
        _require_written(name, copy.work, current_stream().clock)
    work = enqueue(name, [device], [] if to_host else [device])
    if non_blocking and pinned:
        memory.record_of(host).copies.append(Copy(work, _span(host), to_host))
    elif to_host or not non_blocking:  # The driver stages pageable memory that goes to the device, and returns.
        wait(name)


def check_host_access(name, x, writes):
    if memory.is_pinned(x):
        require(not _conflicts(x, writes), f"Race: {name} uses pinned memory during a non-blocking copy of it")


def _require_written(name, work, clock):
    finished = work is None or clock.includes(work) or _host.includes(work)
    require(finished, f"Race: {name} uses memory that another stream may still be writing")


def _conflicts(x, writes):
    """The unfinished copies that overlap a pinned tensor, but for those that only read, as the caller does."""
    record, span = memory.record_of(x), _span(x)
    record.copies = [copy for copy in record.copies if not _host.includes(copy.work)]
    overlapping = (copy for copy in record.copies if copy.span.start < span.stop and span.start < copy.span.stop)
    return [copy for copy in overlapping if writes or copy.to_host]


def _span(x):
    start = x.storage_offset() * x.itemsize
    return range(start, start + memory.extent(x) * x.itemsize)
