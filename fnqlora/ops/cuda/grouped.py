"""All experts in a few grouped matmuls, with no wait for the device.

The frozen product is torch's `grouped_mm` where that is one kernel. Otherwise it is our Triton kernel, as the
low-rank products of any rank and int8's always are.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fnqlora.ops import formats
from fnqlora.ops.backend import Backend
from fnqlora.ops.cuda import gpu, int8
from fnqlora.ops.formats import Frozen, dense

_DECODED = 2**26  # weights at once, for our kernel
_DECODED_FOR_TORCH = 2**30  # It takes the whole stack or none, as only the device knows where a part's rows begin.
_OPTIONS = {"num_warps": 4, "num_stages": 3}

StackShape = tuple[int, int, int]  # experts, out, in


def suits(backend: Backend, x: Tensor, bounds: Tensor, stack: Frozen, out: Tensor) -> bool:
    """With fewer rows than experts, decoding them all would cost more than one wait. An int8 stack is read as it is."""
    if (x.shape[0] < len(bounds) and stack.format != formats.int8.NAME) or _kernel(
        backend, stack
    ) not in backend.kernels:
        return False
    return not _in_integers(backend, stack) or (int8.supports(x.shape[1]) and int8.supports(out.shape[1]))


def forward(
    backend: Backend, x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
    stack: Frozen, out: Tensor,
) -> None:  # fmt: skip
    _frozen_product(backend, x, bounds, stack, out, transpose=True)
    if a is not None and b is not None:
        kernel = _kernel(backend, stack)
        product(kernel, _down(kernel, lora_input, a, bounds), b.mT, bounds, out, accumulate=True)


def backward(
    backend: Backend, grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, stack: Frozen, dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    _frozen_product(backend, grad, bounds, stack, dx, transpose=False)
    if a is not None and b is not None:
        kernel = _kernel(backend, stack)
        u = _down(kernel, lora_input, a, bounds)
        du = torch.empty_like(u)
        product(kernel, grad, b, bounds, du)
        product(kernel, du, a, bounds, dx if d_dropped is None else d_dropped, accumulate=d_dropped is None)
        _outer(kernel, du, lora_input, bounds, da)
        _outer(kernel, grad, u, bounds, db)


def decoded_at_once(backend: Backend, shape: StackShape) -> int:
    experts, rows, columns = shape
    return experts if _suits_torch(backend, shape) else min(experts, max(1, _DECODED // (rows * columns)))


def product(kernel: str, x: Tensor, weights: Tensor, bounds: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """`out (+)= x @ weights[e]`."""
    experts, depth, width = weights.shape
    tile = 64, _tile(width, 128), _tile(depth, 128 // x.dtype.itemsize)
    grid = len(x) // tile[0] + experts, gpu.tiles(width, tile[1])  # Each expert may have one tile that is not full.
    lanes = max(128, gpu.next_power_of_two(experts))  # so that runs of any usual length share one compilation
    args = x, weights, out, bounds, experts, depth, width, *weights.stride(), accumulate, lanes, *tile
    gpu.launch(kernel, "grouped.product", grid, *args, **_OPTIONS)


def _down(kernel: str, x: Tensor, a: Tensor, bounds: Tensor) -> Tensor:
    u = x.new_empty(len(x), a.shape[1])
    product(kernel, x, a.mT, bounds, u)
    return u


def _kernel(backend: Backend, stack: Frozen) -> str:
    return "grouped-int8" if _in_integers(backend, stack) else "grouped-matmul"


def _in_integers(backend: Backend, stack: Frozen) -> bool:
    return backend.in_integers or stack.format == formats.int8.NAME


def _suits_torch(backend: Backend, shape: StackShape) -> bool:
    experts, rows, columns = shape
    fits = not (rows % 8 or columns % 8) and experts < 1024 and experts * rows * columns <= _DECODED_FOR_TORCH
    return fits and "torch-grouped-matmul" in backend.kernels


def _frozen_product(backend: Backend, x: Tensor, bounds: Tensor, stack: Frozen, out: Tensor, transpose: bool) -> None:
    """`x @ W[e].T` or `x @ W[e]`."""
    rows, columns = (out.shape[1], x.shape[1]) if transpose else (x.shape[1], out.shape[1])
    shape = len(bounds) - 1, rows, columns
    if _in_integers(backend, stack):
        encoded = backend.as_multiplied(stack, shape[0] * rows, columns, x.dtype)
        _integer_product(x, bounds, encoded, shape, out, transpose)
        return
    for first, weights in _dense_runs(backend, stack, shape, x):
        weights = weights.mT if transpose else weights
        if x.dtype == torch.bfloat16 and _suits_torch(backend, shape):
            result = torch.nn.functional.grouped_mm(x, weights, offs=bounds[1:])  # which takes no `out`
            out.set_(result)  # type: ignore[call-overload]
        else:
            product(_kernel(backend, stack), x, weights, bounds[first : first + len(weights) + 1], out)


def _integer_product(x: Tensor, bounds: Tensor, stack: Frozen, shape: StackShape, out: Tensor, transpose: bool) -> None:
    kernel, (codes, scales) = "grouped-int8", stack.parts
    owners = torch.bucketize(torch.arange(len(x), dtype=bounds.dtype, device=x.device), bounds[1:-1], right=True)
    tokens = int8.quantize(x, None if transpose else scales, owners, kernel)
    weights = codes.view(shape).mT if transpose else int8.column_major(codes, kernel).view(shape)
    sums = torch.empty_like(out, dtype=torch.int32)
    product(kernel, tokens.codes, weights, bounds, sums)
    int8.restore(sums, tokens.steps, scales if transpose else None, out, False, owners, kernel)


def _dense_runs(backend: Backend, stack: Frozen, shape: StackShape, like: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of experts, each with the number of its first. They take turns in one buffer."""
    if stack.format == dense.NAME:
        yield 0, stack.parts[0].to(like.dtype).view(shape)
        return
    experts, rows, columns = shape
    buffer = like.new_empty(decoded_at_once(backend, shape), rows, columns)
    for first in range(0, experts, len(buffer)):
        run = buffer[: experts - first]
        backend.decode_into(stack.format, stack.parts, run.view(-1), first * rows * columns)
        yield first, run


def _tile(size: int, largest: int) -> int:
    return min(largest, max(16, gpu.next_power_of_two(size)))


def _outer(kernel: str, left: Tensor, right: Tensor, bounds: Tensor, out: Tensor) -> None:
    experts, height, width = out.shape
    tile = _tile(height, 64), _tile(width, 64), 128 // left.dtype.itemsize
    grid = experts, gpu.tiles(height, tile[0]), gpu.tiles(width, tile[1])
    gpu.launch(kernel, "grouped.outer", grid, left, right, out, bounds, height, width, *tile, **_OPTIONS)
