"""The NF4 codec: weights to and from torchao's `NF4Tensor`, double-quantised.

    weight[i] = LEVELS[code[i]] * scale[i // block]
    scale[j]  = scalers[j] / factors[j // group] + mean

Two codes share a byte, the first in the high half. All arithmetic is float32, whatever the source's
dtype: in float16 the factors come close to overflow.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchao.quantization import NF4Tensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import SubclassTensorArgs

from fnqlora.ops import nf4_native

BLOCK, GROUP = 64, 256
LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
)
# Every midpoint of two levels is a multiple of 1 / _GRID, so a table over that grid finds the nearest.
_GRID = 20_000
_PIECE = 2**18  # weights handled at once on the CPU: a piece stays in cache between passes
_SLAB = 2**21  # weights dequantised at once for a CPU matmul
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Payload(NamedTuple):
    """The plain tensors inside an `NF4Tensor`. Block and group sizes follow from their lengths."""

    codes: Tensor  # uint8, (blocks * block / 2,)
    scalers: Tensor  # int8, (blocks,)
    factors: Tensor  # (groups,)
    mean: Tensor  # ()

    @property
    def block(self) -> int:
        return 2 * len(self.codes) // len(self.scalers)

    @property
    def group(self) -> int:
        return len(self.scalers) // len(self.factors)

    def scales(self) -> Tensor:
        return (self.scalers.view(-1, self.group) / self.factors.float()[:, None] + self.mean).view(-1, 1)


def unwrap(weight: NF4Tensor) -> Payload:
    return Payload(weight.quantized_data, weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean)


def wrap(payload: Payload, shape: Sequence[int]) -> NF4Tensor:
    codes, scalers, factors, mean = payload
    meta = SubclassTensorArgs(torch.Size(shape), (shape[1], 1), 0, factors.dtype, codes.device, False)
    table = _levels(codes.device).to(factors.dtype)
    return NF4Tensor(meta, payload.block, len(scalers), payload.group, scalers, factors, mean, codes, table)


def map_parts(f: Callable[[Tensor], Tensor], leaf: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`f` of a dense tensor, or of each plain tensor inside an NF4 one."""
    if not isinstance(leaf, NF4Tensor):
        return f(leaf)
    return wrap(Payload(*map(f, unwrap(leaf))), shape or leaf.shape)


def empty(shape: Sequence[int], device: torch.device | str) -> NF4Tensor:
    """An uninitialised weight, with the largest block and group sizes that divide `shape`.

    An odd number of weights cannot fill whole bytes. It is padded, and torchao cannot read it.
    """
    size = math.prod(shape)
    block = BLOCK if size % 2 else math.gcd(size, BLOCK)
    blocks = -(-size // block)
    payload = Payload(
        torch.empty(blocks * block // 2, dtype=torch.uint8, device=device),
        torch.empty(blocks, dtype=torch.int8, device=device),
        torch.empty(blocks // math.gcd(blocks, GROUP), dtype=torch.float32, device=device),
        torch.empty((), dtype=torch.float32, device=device),
    )
    return wrap(payload, shape)


@torch.no_grad()
def quantize(weight: Tensor) -> NF4Tensor:
    """Quantise a matrix of any shape.

    The scales are torchao's. Codes are chosen against each scale as it is stored rather than as it was
    measured, which can only lower the error.
    """
    result = empty(weight.shape, weight.device)
    out = unwrap(result)
    flat = weight.reshape(-1)
    if padding := 2 * len(out.codes) - len(flat):
        flat = torch.nn.functional.pad(flat, (0, padding))
    blocks = flat.view(-1, out.block)
    rows = _piece(weight.device) // out.block

    peaks = torch.cat([piece.float().abs().amax(1) for piece in blocks.split(rows)])
    out.mean.copy_(peaks.double().mean())  # in float64 the order of the sum does not show
    centred = (peaks - out.mean).view(-1, out.group)
    out.factors.copy_(128 / centred.abs().amax(1).clamp(min=1e-30))
    out.scalers.copy_((centred * out.factors[:, None]).round().clamp(-128, 127).view(-1))

    to_grid = (_GRID / out.scales()).nan_to_num(0.0, 0.0, 0.0)
    nearest = _nearest(weight.device)
    pieces = zip(blocks.split(rows), to_grid.split(rows), out.codes.split(rows * out.block // 2), strict=True)
    for piece, factor, packed in pieces:
        cells = (piece * factor).nan_to_num_().add_(_GRID).clamp_(0, 2 * _GRID).int()
        pairs = nearest.index_select(0, cells.view(-1)).view(torch.int16)  # little-endian
        packed.copy_((pairs << 4) | (pairs >> 8))
    return result


def dequantize(weight: NF4Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dense values of `weight`."""
    return decode(unwrap(weight), dtype)[: weight.numel()].view(weight.shape)


def decode(payload: Payload, dtype: torch.dtype) -> Tensor:
    """All of a payload's values, flat."""
    if payload.codes.is_cuda and _HAS_TRITON:
        from fnqlora.ops import nf4_triton

        with torch.cuda.device(payload.codes.device):
            return nf4_triton.decode(payload, _levels(payload.codes.device), dtype)
    return _look_up(payload.codes, payload.scales()).to(dtype)


def slabs(payload: Payload, rows: int, columns: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Dense runs of rows that cover the weight: one on a GPU, and cache-sized ones on the CPU."""
    if payload.codes.is_cuda or rows * columns <= _SLAB:
        yield slice(0, rows), decode(payload, dtype)[: rows * columns].view(rows, columns)
        return
    block, scales = payload.block, payload.scales()
    codes = payload.codes.view(len(scales), -1)
    step = max(1, _SLAB // (columns * block)) * block  # so that every slab starts on a block
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        part = slice(start * columns // block, -(-stop * columns // block))
        values = _look_up(codes[part], scales[part]).to(dtype)
        yield slice(start, stop), values[: (stop - start) * columns].view(-1, columns)


def _look_up(codes: Tensor, scales: Tensor) -> Tensor:
    """One table look-up a byte gives two floats, moved as one 64-bit integer."""
    table = _pairs(codes.device)
    if (values := nf4_native.decode(codes, scales, table)) is not None:
        return values
    codes = codes.view(len(scales), -1)
    out = torch.empty(codes.shape, dtype=torch.int64, device=codes.device)
    rows = _piece(codes.device) // codes.shape[1]
    for piece, scale, pairs in zip(codes.split(rows), scales.split(rows), out.split(rows), strict=True):
        lanes = math.gcd(len(piece), 64)  # gather shares its rows among threads; index_select uses one
        torch.gather(table.expand(lanes, -1), 1, piece.view(lanes, -1).long(), out=pairs.view(lanes, -1))
        pairs.view(torch.float32).mul_(scale)
    return out.view(torch.float32).view(-1)


def _piece(device: torch.device) -> int:
    return _PIECE if device.type == "cpu" else 64 * _PIECE


@functools.cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    return torch.cartesian_prod(_levels(device), _levels(device)).contiguous().view(torch.int64).view(1, 256)


@functools.cache
def _nearest(device: torch.device) -> Tensor:
    levels = torch.tensor(LEVELS, dtype=torch.float64)
    centres = (torch.arange(2 * _GRID + 1, dtype=torch.float64) + 0.5) / _GRID - 1
    return torch.bucketize(centres, (levels[1:] + levels[:-1]) / 2).to(device, torch.uint8)
