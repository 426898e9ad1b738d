"""Recordings as CUDA graphs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import recording
from fnqlora.ops.recording import Recorder, Recording, Unrecordable


class Graphs(Recorder):
    burst = 8
    exact = False  # cuBLAS may choose another algorithm

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # A pool cannot be used again after its last graph has gone.

    def record(self, f: Callable[[], Tensor]) -> Recording:
        with torch.cuda.device(self._device), _on_a_side_stream(self._device):
            f()  # Triton compiles, and cuBLAS gets its workspace for this stream.
            with recording.RefusingReads(), _RefusingWaits():
                f()
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            with _gc_paused(), _capturing(graph, self._pool):
                result = f()
        return Recording(graph.replay, result, 1)


class _RefusingWaits(compat.DispatchMode):
    """torch does not wholly recover from a capture that the driver refuses. So a rehearsal looks for the causes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording.refuse_waits(op, args, kwargs or {})
        result = op(*args, **kwargs or {})
        tensors = [x for x in compat.pytree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        copies = op.overloadpacket.__name__ in ("copy_", "_to_copy", "index_put_")
        if len({x.is_cpu for x in tensors if x.ndim or copies}) > 1:
            raise Unrecordable(f"it calls {op.overloadpacket.__name__} with tensors of both the host and the GPU")
        return result


@functools.cache  # as cuBLAS keeps a workspace for each
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_a_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Collecting an older graph would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """A capture is always ended, or its stream would stay unusable. Other threads may go on using the GPU."""
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    except RuntimeError:
        compat.stop_allocating_to(torch.cuda.current_device(), pool)
        raise
