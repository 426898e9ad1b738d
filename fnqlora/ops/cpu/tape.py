"""Recordings as lists of calls of C, which `c/replay.c` makes one after another.

Our kernels are noted as they are launched, and torch's operations become the instructions of `instructions.py`. One
that has none is replayed by torch, between two such lists.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import recording
from fnqlora.ops.cpu import instructions, library
from fnqlora.ops.cpu.instructions import REPLAY
from fnqlora.ops.cpu.pool import Pool
from fnqlora.ops.recording import Recorder, Recording, Unrecordable

_INTEGERS, _REALS = 20, 4  # the most arguments of a kernel, as in a `Call`
_ONLY_METADATA = "_unsafe_view", "set_", "squeeze_", "unsqueeze_", "t_", "transpose_", "is_same_size"
_ARITHMETIC_IN_PLACE = "add_", "sub_", "mul_", "div_", "addmm_"
_ALLOCATIONS = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"


class Tapes(Recorder):
    burst = 1
    exact = True

    def __init__(self) -> None:
        self._pool = Pool()

    def record(self, f: Callable[[], Tensor]) -> Recording:
        f()  # What it prepares at its first call is no part of a replay.
        return self._record(f)

    def run(self, f: Callable[[], Tensor]) -> Tensor:
        """Each instruction's result is compared with torch's and then used, as a last bit can change the experts."""
        return self._record(f).result

    def _record(self, f: Callable[[], Tensor]) -> Recording:
        with recording.RefusingReads(), _Tape(self._pool) as tape:
            result = f()
        return Recording(tape.replay, self._pool.unclaimed(result), len(tape.parts))


class _Calls:
    """Consecutive calls of C."""

    def __init__(self) -> None:
        self._words, self._count = array("q"), 0

    def append(self, kernel: Any, args: Sequence[library.Argument]) -> None:
        integers = library.structure(x for x in args if not isinstance(x, float))
        reals = array("d", [x for x in args if isinstance(x, float)])
        assert len(integers) <= _INTEGERS and len(reals) <= _REALS, kernel.__name__
        self._words.append(ctypes.cast(kernel, ctypes.c_void_p).value or 0)
        self._words.frombytes(integers.tobytes().ljust(8 * _INTEGERS, b"\0") + reals.tobytes().ljust(8 * _REALS, b"\0"))
        self._count += 1

    def __call__(self) -> None:
        REPLAY.launch("replay", self._words, self._count)


class _Tape(library.Listener):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.parts: list[Callable[[], None]] = []
        self._pool = pool
        self._kept_alive: list[Any] = []  # whatever C has the address of

    def replay(self) -> None:
        for part in self.parts:
            part()

    def launched(self, kernel: Any, args: Sequence[library.Argument]) -> None:
        if not (self.parts and isinstance(self.parts[-1], _Calls)):
            self.parts.append(_Calls())
        self.parts[-1].append(kernel, args)  # type: ignore[attr-defined]
        with compat.without_modes():
            self._kept_alive.append(self._unclaimed([x for x in args if isinstance(x, Tensor | array)]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if (op.is_view and name != "lift_fresh") or name in _ONLY_METADATA:
            return op(*args, **kwargs)
        if name in _ALLOCATIONS:
            return self._in_the_pool(op(*args, **kwargs))
        recording.refuse_waits(op, args, kwargs)
        if name in _ARITHMETIC_IN_PLACE or (name == "mm" and "out" in kwargs):
            result = kwargs.get("out", args[0])
            expected = op.overloadpacket(args[0].clone(), *args[1:], **{k: x for k, x in kwargs.items() if k != "out"})
        else:  # Other writes are left to torch, as they are exact, and may be to a whole cache.
            expected = op(*args, **kwargs)
            result = expected if compat.writes(op) else compat.pytree_map_only(Tensor, self._in_the_pool, expected)

        if (program := instructions.translate(op, args, kwargs, result, expected)) is None:
            self.parts.append(functools.partial(_by_torch, op, *self._unclaimed((args, kwargs, result))))
            _copy(result, expected)
            return result
        for instruction in program:
            self.launched(REPLAY.kernel("execute"), [instruction.words])
            self._kept_alive.append(self._unclaimed(instruction.tensors))
            if result is not expected:
                REPLAY.launch("execute", instruction.words)
        if result is not expected and not _agree(name, result, expected):
            raise Unrecordable(f"the instruction for {name} does not give torch's result")
        return result

    def _in_the_pool(self, like: Tensor) -> Tensor:
        return self._pool.empty_like(like) if like.numel() else like

    def _unclaimed(self, values: Any) -> Any:
        return compat.pytree_map_only(Tensor, self._pool.unclaimed, values)


def _by_torch(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    found = op(*args, **kwargs)
    if not compat.writes(op):
        _copy(result, found)


def _copy(targets: Any, sources: Any) -> None:
    for target, source in zip(compat.pytree_leaves(targets), compat.pytree_leaves(sources), strict=True):
        if isinstance(target, Tensor) and target is not source:
            target.copy_(source)


def _agree(name: str, found: Any, expected: Any) -> bool:
    if name == "topk":  # Equal values may come in any order, and so may all if they are not sorted.
        found, expected = (values.flatten().sort().values for values, _ in (found, expected))
    if torch.equal(found, expected):
        return True
    if not found.is_floating_point():
        return False
    tolerance = 100 * torch.finfo(found.dtype).eps if found.dtype == torch.float32 else torch.finfo(found.dtype).eps
    found, expected = (x.double().nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * (expected.norm() + 1))
