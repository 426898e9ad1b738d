"""Recording a function's work on a device once, so that it can be replayed without Python.

A replay reads and writes the addresses that the function did. So whatever varies lies in tensors that are changed in
place, and the function must not bring a tensor's values to Python.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnqlora import compat

_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray
_INDEXING = "index", "index_put", "index_put_"


class Unrecordable(RuntimeError):
    """A replay would not do what the function does."""


class Recording(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # where a replay leaves the function's, until the next replay of any of the recorder's
    calls: int  # that a replay makes from Python


class Recorder(abc.ABC):
    """Its recordings share the memory that they work in, and are replayed one at a time."""

    burst: int  # how many replays are worth starting before the host looks at their results
    exact: bool  # whether a replay is sure to give the bits of `run`

    @abc.abstractmethod
    def record(self, f: Callable[[], Tensor]) -> Recording:
        """`f` is called to warm up and to be recorded, and either call may have its effects."""

    def run(self, f: Callable[[], Tensor]) -> Tensor:
        """What a replay has to give."""
        return f()


class RefusingReads(TorchFunctionMode):
    """For the ways between Python and a tensor that are not operations of torch's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        to_a_device = function in _FROM_DATA and torch.device(kwargs.get("device") or "cpu").type != "cpu"
        if function in _READERS or (to_a_device and not isinstance(args[0], Tensor)):
            raise Unrecordable(f"it calls {function.__name__}, which goes through the host")
        return function(*args, **kwargs)


def refuse_waits(op: Any, args: Any, kwargs: Any) -> None:
    """For an aten operation whose result, or whose result's size, the host needs."""
    name = op.overloadpacket.__name__
    if name in _INDEXING:
        waits = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        waits = compat.depends_on_values(op) and kwargs.get("output_size") is None
    if waits:
        raise Unrecordable(f"it calls {name}, which needs a tensor's values on the host")
