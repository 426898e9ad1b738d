"""The CPU's kernels in `c/`, built at first use with the machine's C compiler, for the very CPU."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora import compat, devices
from fnqlora.ops.cpu import compiler

DTYPES = torch.float32, torch.bfloat16
_SOURCES = Path(__file__).parent / "c"
_NUMBERS = frozenset([int, float, bool])

Argument = Tensor | array | int | float | None


class Listener(compat.DispatchMode):
    """Hears of each launch, while it is the innermost mode."""

    def launched(self, kernel: Any, args: Sequence[Argument]) -> None:
        raise NotImplementedError


class Library(NamedTuple):
    """One build of a source file."""

    source: str
    dtype: torch.dtype
    amx: bool = False

    def launch(self, name: str, *args: Argument) -> None:
        """Call a kernel with torch's number of threads. A tensor or a structure becomes its address."""
        kernel = _kernel(self, name)
        if kernel.argtypes is None:
            kernel.argtypes = [ctypes.c_double if isinstance(a, float) else ctypes.c_int64 for a in (0, *args)]
        kernel(torch.get_num_threads(), *_words(args))
        if (modes := compat.count_modes()) and isinstance(innermost := compat.mode_at(modes - 1), Listener):
            innermost.launched(kernel, args)

    def kernel(self, name: str) -> Any:
        return _kernel(self, name)


def _words(values: Iterable[Any]) -> list[Any]:
    return [
        x
        if (kind := type(x)) in _NUMBERS
        else 0
        if x is None
        else x.buffer_info()[0]
        if kind is array
        else x.data_ptr()
        for x in values
    ]


def structure(fields: Iterable[Any]) -> array:
    """A C structure whose fields are all integers or pointers. It does not keep the tensors alive."""
    return array("q", _words(fields))


@functools.cache
def only_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def nearest_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of those that the kernels are built for."""
    return dtype if dtype in DTYPES else torch.float32


def has_vectors(dtype: torch.dtype) -> bool:
    """Whether the kernels that need AVX2 or more are there."""
    return dtype in DTYPES and bool(instructions()) and isinstance(_build(Library("kernels", dtype)), ctypes.CDLL)


def has_amx(arithmetic: str) -> bool:
    """For "bf16" or "int8". We know how to ask for it only on Linux."""
    return sys.platform == "linux" and devices.cpu_has(f"amx_{arithmetic}")


def instructions() -> tuple[str, ...]:
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return ()
    return "-march=native", "-mno-avx512f" if only_avx2() else "-mprefer-vector-width=512"


@functools.cache
def _kernel(library: Library, name: str) -> Any:
    if isinstance(built := _build(library), str):
        raise RuntimeError(built)
    if library.amx and not built.may_use_amx():
        raise RuntimeError("the system does not let this process use AMX")
    return getattr(built, name)


@functools.cache
def _build(library: Library) -> ctypes.CDLL | str:
    macros = ["-DBFLOAT16"] * (library.dtype == torch.bfloat16) + ["-DAMX"] * library.amx
    return compiler.load(_SOURCES / f"{library.source}.c", [*instructions(), *macros])
