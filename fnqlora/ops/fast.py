"""Which fast paths this process may take, and the launch of our own kernels.

Every fast path has a portable twin in torch's operations, and `verify` turns off those that disagree with it.
The meta device takes CUDA's paths and computes nothing, so that plans and counts of launches are a GPU's.
"""

import contextlib
import contextvars
import functools
import importlib.util
from collections.abc import Iterable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from fnqlora.ops import native

DECODERS = ("nf4", "bitsandbytes", "fp8", "mxfp4")  # each under its format's name
KERNELS = (*DECODERS, "matmul", "norm", "gate", "rope", "dropout", "few rows", "cached attention")  # in C or Triton
ATTENTION = ("C attention", "flash attention", "efficient attention", "Triton attention", "fused tiles")
SPECIAL = ("grouped matmul", "fla")  # for experts, and for linear attention
INTEGER = ("int8", "integer matmul", "grouped int8")  # for an int8 base: our kernels, torch's matmul, and experts
PATHS = (*KERNELS, *ATTENTION, *SPECIAL, *INTEGER)

_off: set[tuple[str, str]] = set()  # a device's type, and a path that was found not to work on this machine
_instead: contextvars.ContextVar[set[tuple[str, str]]] = contextvars.ContextVar("off")


def allowed(path: str, device: torch.device) -> bool:
    return (device.type, path) not in _instead.get(_off)


def usable(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel of ours can run here."""
    if not allowed(kernel, device):
        return False
    if device.type == "cpu":
        return dtype == torch.float32 and native.available()
    return device.type == "meta" or has_triton()


def require(path: str, device: torch.device) -> None:
    """Raise the reason why the path's kernels cannot be built for the device, if one is known before they run."""
    if path not in (*KERNELS, "int8"):
        return
    if device.type == "cpu":
        native.library(path)
    elif not has_triton():
        raise RuntimeError("Triton is not installed")


def turn_off(paths: Iterable[str], device: torch.device) -> None:
    _off.update((device.type, path) for path in paths)


@contextlib.contextmanager
def only(*paths: str, device: torch.device) -> Iterator[None]:
    """Allow these paths and no others for a while, in this thread, which therefore runs its own backward passes."""
    elsewhere = {entry for entry in _instead.get(_off) if entry[0] != device.type}
    token = _instead.set(elsewhere | {(device.type, path) for path in PATHS if path not in paths})
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _instead.reset(token)


def launch(name: str, grid: int | tuple[int, ...], first: Tensor, *args: Tensor | int | float | None) -> None:
    """Run a kernel on contiguous tensors. One whose grid is a number of rows has the same signature in C and Triton."""
    if first.is_cpu and isinstance(grid, int):
        native.launch(name, grid, first, *args)
    elif first.is_cuda and grid:
        with torch.cuda.device(first.device):
            launch_triton(name, grid, first, *args)


def launch_triton(name: str, grid: int | tuple[int, ...], *args: Tensor | int | float | None) -> None:
    kernels = _triton_kernels()
    kernel, grid, options = kernels.configure(name, grid, args)
    kernel[grid](*args, **options)


@functools.cache
def _triton_kernels() -> ModuleType:
    return importlib.import_module("fnqlora.ops.kernels_triton")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
