"""NF4: weights to and from torchao's `NF4Tensor`, double-quantised.

    weight[i] = LEVELS[code[i]] * scale[i // block]
    scale[j]  = scalers[j] / factors[j // group] + mean

Two codes share a byte, the first in the high half. All arithmetic is float32, whatever the source's
dtype: in float16 the factors come close to overflow.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchao.quantization import NF4Tensor

from fnqlora import compat
from fnqlora.ops import fast, native

NAME, LEAF = "nf4", NF4Tensor
PARTS: tuple[str, ...] = ("weight", "nf4_scalers", "nf4_factors", "nf4_mean")
BLOCK, GROUP = 64, 256
LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
)
# Every midpoint of two levels is a multiple of 1 / _GRID, so a table over that grid finds the nearest.
_GRID = 20_000
_PIECE = 2**18  # weights handled at once on the CPU: a piece stays in cache between passes
_SLAB = 2**21  # weights dequantised at once for a CPU matmul


class Payload(NamedTuple):
    """The plain tensors inside an `NF4Tensor`. Block and group sizes follow from their lengths."""

    codes: Tensor  # uint8, (blocks * block / 2,)
    scalers: Tensor  # int8, (blocks,)
    factors: Tensor  # (groups,)
    mean: Tensor  # ()

    @property
    def size(self) -> int:
        return 2 * self.codes.numel()

    @property
    def block(self) -> int:
        return self.size // self.scalers.numel()

    @property
    def group(self) -> int:
        return self.scalers.numel() // self.factors.numel()

    def scales(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Of a run of blocks, as a column."""
        scalers = self.scalers[start:stop]
        groups = torch.arange(start, start + len(scalers), device=scalers.device) // self.group
        return (scalers / self.factors.float()[groups] + self.mean)[:, None]


def unwrap(weight: NF4Tensor) -> Payload:
    return Payload(weight.quantized_data, weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean)


def wrap(parts: Sequence[Tensor], shape: Sequence[int]) -> NF4Tensor:
    codes, scalers, factors, mean = payload = Payload(*parts)
    meta = compat.NF4Metadata(torch.Size(shape), (shape[1], 1), 0, factors.dtype, codes.device, False)
    table = levels(codes.device).to(factors.dtype)
    return NF4Tensor(meta, payload.block, len(scalers), payload.group, scalers, factors, mean, codes, table)


def abstract(weight: Tensor) -> NF4Tensor:
    return _empty(weight.shape, "meta")


def _empty(shape: Sequence[int], device: torch.device | str) -> NF4Tensor:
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
def encode(weight: Tensor, dtype: torch.dtype | None = None) -> NF4Tensor:
    """Quantise a matrix of any shape.

    The scales are torchao's. Codes are chosen against each scale as it is stored rather than as it was
    measured, which can only lower the error.
    """
    result = _empty(weight.shape, weight.device)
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
        both = nearest.index_select(0, cells.view(-1)).view(torch.int16)  # little-endian
        packed.copy_((both << 4) | (both >> 8))
    return result


def decode_into(parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
    payload = Payload(*parts)
    block = payload.block
    first, skipped = divmod(start, block)
    if not skipped and not len(out) % block:
        decode(payload, out, first)
    else:
        whole_blocks = out.new_empty(-(-(skipped + len(out)) // block) * block)
        out.copy_(decode(payload, whole_blocks, first)[skipped : skipped + len(out)])


def decode(payload: Payload, out: Tensor, first: int = 0) -> Tensor:
    """Fill the flat `out` with whole blocks, from the block `first` on."""
    device, block = out.device, payload.block
    blocks = out.numel() // block
    if not out.is_cpu and fast.usable("nf4", device, out.dtype):
        fast.launch("decode", blocks, *payload, levels(device), out, first, blocks, block, payload.group)
    elif out.is_cpu and fast.usable("nf4", device, torch.float32) and fits_cpu_kernel(payload):
        wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        native.launch("decode", blocks, *payload, payload.group, _pairs(device), first, wide)
        out.copy_(wide)
    else:
        codes = payload.codes.view(-1, block // 2)[first : first + blocks]
        _look_up(codes, payload.scales(first, first + blocks), out.view(blocks, block))
    return out


def fits_cpu_kernel(parts: Sequence[Tensor]) -> bool:
    """Whether they are as we make them, in full blocks. torchao can make others."""
    codes, scalers, factors, mean = parts
    blocks = scalers.numel()
    sized = codes.numel() == blocks * BLOCK // 2 and (blocks // factors.numel()).bit_count() == 1
    return sized and codes.is_cpu and factors.dtype == mean.dtype == torch.float32


def cpu_kernel_arguments(parts: Sequence[Tensor]) -> tuple[Any, ...]:
    codes, scalers, factors, _ = parts
    return *parts, scalers.numel() // factors.numel(), levels(codes.device)


def slabs(parts: Sequence[Tensor], rows: range, columns: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """One on a GPU, and cache-sized ones on the CPU."""
    block, device = Payload(*parts).block, parts[0].device
    step = max(1, _SLAB // (columns * block)) * block if device.type == "cpu" else len(rows)  # in whole blocks
    for start in rows[::step]:
        out = torch.empty(min(step, rows.stop - start) * columns, dtype=dtype, device=device)
        decode_into(parts, out, start * columns)
        yield out.view(-1, columns)


def _look_up(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """The portable decoder. One table look-up a byte gives two floats."""
    rows = _piece(codes.device) // codes.shape[1]
    for piece, scale, values in zip(codes.split(rows), scales.split(rows), out.split(rows), strict=True):
        lanes = math.gcd(len(piece), 64)  # gather shares its rows among threads; index_select uses one
        found = _pairs(codes.device).expand(lanes, -1).gather(1, piece.view(lanes, -1).long())
        torch.mul(found.view(torch.float32).view(values.shape), scale, out=values)


def _piece(device: torch.device) -> int:
    return _PIECE if device.type == "cpu" else 64 * _PIECE


@functools.cache
def levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """The two levels of each byte, as one 64-bit integer."""
    return torch.cartesian_prod(levels(device), levels(device)).contiguous().view(torch.int64).view(1, 256)


@functools.cache
def _nearest(device: torch.device) -> Tensor:
    exact = torch.tensor(LEVELS, dtype=torch.float64)
    centres = (torch.arange(2 * _GRID + 1, dtype=torch.float64) + 0.5) / _GRID - 1
    return torch.bucketize(centres, (exact[1:] + exact[:-1]) / 2).to(device, torch.uint8)
