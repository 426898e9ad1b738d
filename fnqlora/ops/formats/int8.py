"""8 bits, after a rotation on both sides that spreads each outlier over a block of 64.

    weight = H @ (codes * scales[:, None]) @ H

H is block-diagonal, made of Hadamard matrices, and its own inverse. A size that 64 does not divide ends in blocks of
falling powers of two. The products are in `ops/portable/int8.py`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora import compat, devices
from fnqlora.ops.formats import packed

NAME = "int8"
PARTS: tuple[str, ...] = ("weight", "int8_scales")
BLOCK, LARGEST = 64, 127
SMALLEST_PEAK = 1e-30  # whose inverse is finite


class Blocks(NamedTuple):
    """The whole blocks of rows that hold some rows of a weight."""

    codes: Tensor
    scales: Tensor
    margins: tuple[int, int]  # how many other rows come before and after


def blocks(parts: Sequence[Tensor], first: int, rows: int) -> Blocks:
    codes, scales = parts
    if rows == codes.shape[0]:
        return Blocks(codes, scales, (0, 0))
    start, stop = first - first % BLOCK, min(len(codes), -(-(first + rows) // BLOCK) * BLOCK)
    return Blocks(codes[start:stop], scales[start:stop], (first - start, stop - first - rows))


def rotate(x: Tensor) -> Tensor:
    """`x @ H`."""
    rows, width = x.shape
    whole = width - width % BLOCK
    with compat.without_autocast():
        head = (x[:, :whole].reshape(-1, BLOCK) @ _hadamard(BLOCK, x.dtype, x.device)).view(rows, whole)
        if whole == width:
            return head
        return torch.cat([head, x[:, whole:] @ _hadamard(width - whole, x.dtype, x.device)], 1)


def decode_into(parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
    columns = parts[0].shape[1]
    first = start // columns
    for piece in out.view(-1, columns).split(rows_at_once(columns, out.device)):
        codes, scales, (before, _) = blocks(parts, first, len(piece))
        piece.copy_(_rotate_both(codes * scales[:, None])[before : before + len(piece)])
        first += len(piece)


class Int8Weight(packed.Packed):
    decode_into = decode_into


LEAF = wrap = Int8Weight
unwrap = packed.unwrap


def abstract(weight: Tensor) -> Tensor:
    return wrap(allocate(weight.shape, torch.device("meta")), weight.shape)


@torch.no_grad()
def encode(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The rotation is in float64, so that the order of its sums, which varies with the machine, changes no code."""
    parts, rows = allocate(weight.shape, weight.device), rows_at_once(weight.shape[1], weight.device)
    for piece, codes, scales in zip(*(x.split(rows) for x in (weight, *parts)), strict=True):
        round_into(codes, scales, piece.to(devices.with_float64(piece.device)).double())
    return wrap(parts, weight.shape)


def round_into(codes: Tensor, scales: Tensor, piece: Tensor) -> None:
    """Of some rows that begin a block. They are rotated in their own dtype."""
    rotated = _rotate_both(piece).float().to(codes.device)
    scales.copy_(rotated.abs().amax(1).clamp(min=SMALLEST_PEAK) * (1 / LARGEST))
    codes.copy_(rotated.div_(scales[:, None]).round_())


def is_finite(parts: Sequence[Tensor]) -> bool:
    return packed.all_finite(parts[1])


def fits_kernels(parts: Sequence[Tensor]) -> bool:
    return False


def allocate(shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    codes = torch.empty(tuple(shape), dtype=torch.int8, device=device)
    return codes, codes.new_empty(shape[0], dtype=torch.float32)


def rows_at_once(columns: int, device: torch.device) -> int:
    return BLOCK * max(1, packed.piece(device) // (BLOCK * columns))


def _rotate_both(x: Tensor) -> Tensor:
    """`H @ x @ H`."""
    rows, width = x.shape
    whole, x = rows - rows % BLOCK, rotate(x)
    with compat.without_autocast():
        head = (_hadamard(BLOCK, x.dtype, x.device) @ x[:whole].view(-1, BLOCK, width)).view(whole, width)
        return head if whole == rows else torch.cat([head, _hadamard(rows - whole, x.dtype, x.device) @ x[whole:]])


@functools.cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """H, for a size of up to one block."""
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device="cpu")
    powers = (power for power in reversed(range(size.bit_length())) if size >> power & 1)
    each = (functools.reduce(torch.kron, [pair] * power, pair[:1, :1]) * 2 ** (-power / 2) for power in powers)
    return torch.block_diag(*each).to(device, dtype)
