"""CUDA graphs.

A capture notes each launch with its addresses and scalars, and at its end undoes all that the launches did. A replay
makes them again. Memory that was allocated during the capture is the graph's; any other has to be still there.
"""

import contextlib
import weakref

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulator import activity, memory, streams
from tests.simulator.gpu import require


class Pool:
    """Graphs that share one may be given the same memory."""

    def __init__(self):
        self.graphs, self.was_used = weakref.WeakSet(), False


class Address:
    """A tensor as a kernel's argument, which does not keep it alive."""

    def __init__(self, x):
        storage = memory.storage_of(x)
        self._storage, self._place = weakref.ref(storage), (storage.data_ptr(), storage.nbytes())
        self._dtype, self._layout = x.dtype, (x.storage_offset(), x.shape, x.stride())

    def tensor(self):
        storage = self._storage()
        is_there = storage is not None and (storage.data_ptr(), storage.nbytes()) == self._place
        require(is_there, "Stale address: a graph uses memory that has been freed or moved since its capture")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


@contextlib.contextmanager
def _unseen():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


class CUDAGraph:
    def __init__(self):
        self.invalid = False
        self._nodes, self._own, self._before, self._pool, self._stream = [], {}, {}, None, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream, self._pool = streams.current_stream(), pool or Pool()
        require(self._stream is not streams.DEFAULT, "CUDA graphs must be captured on a non-default stream")
        require(self._stream.capture is None, "CUDA error: the stream is being captured already")
        require(self._pool.graphs or not self._pool.was_used, "use_count > 0 INTERNAL ASSERT FAILED: the pool has gone")
        self._pool.graphs.add(self)
        self._stream.capture, self._pool.was_used = self, True

    def capture_end(self):
        require(streams.current_stream() is self._stream, "Capture must end on the same stream it began on")
        self._stream.capture = None
        with _unseen():
            for storage, saved in self._before.values():
                storage.copy_(saved)
        self._before = {}
        self._poison()
        require(not self.invalid, "CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        require(self._stream and not self._stream.capture and not self.invalid, "There was no successful capture")
        for other in self._pool.graphs:
            other._poison()
        with _unseen():
            nodes = tree_map_only(Address, Address.tensor, self._nodes)
            used = [x for x in tree_leaves(nodes) if isinstance(x, Tensor) and memory.on_device(x)]
            for function, arguments in nodes:
                function(*arguments)
            streams.enqueue("graph", used, used)
        activity.count_launch("graph")

    def pool(self):
        return self._pool

    def before_writing(self, tensors):
        with _unseen():
            for storage in map(memory.storage_of, tensors):
                if id(storage) not in self._own and id(storage) not in self._before:
                    self._before[id(storage)] = storage, storage.clone()

    def allocated(self, tensors):
        self._own |= {id(storage): storage for storage in map(memory.storage_of, tensors)}

    def add(self, function, *arguments):
        """A number in a host tensor is an argument like any other, and is fixed now. Pinned memory is read later."""
        with _unseen():
            noted = tree_map_only(Tensor, lambda x: Address(x) if memory.record_of(x) else x.clone(), arguments)
        self._nodes.append((function, noted))

    def _poison(self):
        for storage in self._own.values():
            memory.poison(storage)
