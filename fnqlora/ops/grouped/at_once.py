"""All experts in a few grouped matmuls, with no wait for the device. From Ampere on.

The frozen product is torch's `grouped_mm` where that is one kernel: in bfloat16, on Hopper and newer datacentre GPUs.
Elsewhere it would loop over the experts. Those products, the thin ones of any rank and int8's are our Triton kernels.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fnqlora.ops import fast
from fnqlora.ops.formats import FORMATS, Frozen, dense, int8
from fnqlora.ops.integer import passes

NAME = "grouped matmul"
_DECODED = 2**26  # weights at once, for our kernel
_DECODED_FOR_TORCH = 2**30  # It takes the whole stack or none, as only the device knows where a part's rows begin.


@functools.cache
def runs_on(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type == "meta"
    return fast.has_triton() and torch.cuda.get_device_capability(device) >= (8, 0)


def supports(stack: Frozen, experts: int, device: torch.device) -> bool:
    if stack.format != int8.NAME:
        return runs_on(device) and fast.allowed(NAME, device)
    rows, columns = stack.parts[0].shape
    whole_blocks = not (rows // experts % int8.BLOCK or columns % int8.BLOCK)
    return whole_blocks and runs_on(device) and fast.allowed(passes.GROUPED, device)


def forward(
    x: Tensor, thin_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    out: Tensor, u: Tensor,
) -> None:  # fmt: skip
    _frozen_product(x, bounds, stack, out, transpose=True)
    if a is not None and b is not None:
        _product(thin_input, a.mT, bounds, u)
        _product(u, b.mT, bounds, out, accumulate=True)


def backward(
    grad: Tensor, thin_input: Tensor, u: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    _frozen_product(grad, bounds, stack, dx, transpose=False)
    if a is not None and b is not None:
        du = torch.empty_like(u)
        _product(grad, b, bounds, du)
        _product(du, a, bounds, dx if d_dropped is None else d_dropped, accumulate=d_dropped is None)
        _outer(du, thin_input, bounds, da)
        _outer(grad, u, bounds, db)


def decoded_at_once(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> int:
    """How many experts of a quantised (experts, out, in) stack are dense at one time."""
    experts, rows, columns = shape
    return experts if _suits_torch(shape, device, dtype) else min(experts, max(1, _DECODED // (rows * columns)))


def _suits_torch(shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype) -> bool:
    experts, rows, columns = shape
    fits = not (rows % 8 or columns % 8) and experts < 1024 and experts * rows * columns <= _DECODED_FOR_TORCH
    return fits and dtype == torch.bfloat16 and _has_grouped_mm(device)


@functools.cache
def _has_grouped_mm(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _frozen_product(x: Tensor, bounds: Tensor, stack: Frozen, out: Tensor, transpose: bool) -> None:
    """`x @ W[e].T` or `x @ W[e]`."""
    rows, columns = (out.shape[1], x.shape[1]) if transpose else (x.shape[1], out.shape[1])
    shape = len(bounds) - 1, rows, columns
    if stack.format == int8.NAME:
        _integer_product(x, bounds, stack, shape, out, transpose)
        return
    for first, weights in _dense_runs(stack, shape, x):
        weights = weights.mT if transpose else weights
        if _suits_torch(shape, x.device, x.dtype):
            product = torch.nn.functional.grouped_mm(x, weights, offs=bounds[1:])  # which takes no `out`
            out.set_(product)  # type: ignore[call-overload]
        else:
            _product(x, weights, bounds[first : first + len(weights) + 1], out)


def _integer_product(
    x: Tensor, bounds: Tensor, stack: Frozen, shape: tuple[int, int, int], out: Tensor, transpose: bool
) -> None:
    codes, scales, _ = int8.blocks(stack.parts, 0, shape[0] * shape[1])
    owners = torch.bucketize(torch.arange(len(x), dtype=bounds.dtype, device=x.device), bounds[1:-1], right=True)
    tokens, sums = passes.quantize(x, None if transpose else scales, owners), torch.empty_like(out, dtype=torch.int32)
    weights = codes.view(shape).mT if transpose else passes.arrange(codes).view(shape)
    _product(tokens.codes, weights, bounds, sums)
    passes.restore(sums, tokens.steps, scales if transpose else None, out, False, owners)


def _dense_runs(stack: Frozen, shape: tuple[int, int, int], like: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of experts, each with the number of its first. They take turns in one buffer."""
    if stack.format == dense.NAME:
        yield 0, stack.parts[0].to(like.dtype).view(shape)
        return
    experts, rows, columns = shape
    buffer = like.new_empty(decoded_at_once(shape, like.device, like.dtype), rows, columns)
    for first in range(0, experts, len(buffer)):
        run = buffer[: experts - first]
        FORMATS[stack.format].decode_into(stack.parts, run.view(-1), first * rows * columns)
        yield first, run


def _tile(size: int, largest: int) -> int:
    return min(largest, max(16, 1 << (size - 1).bit_length()))


def _product(x: Tensor, weights: Tensor, bounds: Tensor, out: Tensor, accumulate: bool = False) -> None:
    experts, depth, width = weights.shape
    tile = 64, _tile(width, 128), _tile(depth, 128 // x.dtype.itemsize)
    grid = len(x) // tile[0] + experts, -(-width // tile[1])  # Each expert may have one tile that is not full.
    sizes = experts, depth, width, *weights.stride()
    fast.launch("grouped_product", grid, x, weights, out, bounds, *sizes, accumulate, _tile(experts, 2**16), *tile)


def _outer(left: Tensor, right: Tensor, bounds: Tensor, out: Tensor) -> None:
    experts, height, width = out.shape
    tile = _tile(height, 64), _tile(width, 64), 128 // left.dtype.itemsize
    grid = experts, -(-height // tile[0]), -(-width // tile[1])
    fast.launch("grouped_outer", grid, left, right, out, bounds, height, width, *tile)
