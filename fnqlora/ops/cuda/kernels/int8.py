# mypy: allow-untyped-defs
"""Twins of `cpu/c/int8.c`'s passes. Blocks are held as 2 x 2 x ... cubes, with an axis for each butterfly."""

import triton
import triton.language as tl

from fnqlora.ops.cuda.kernels.decode import blocks_of


@triton.jit
def _neighbours(cubes, AXIS: tl.constexpr):
    """The other value along an axis. A reduction stays within a warp's registers, where a gather would not."""
    bits = cubes.to(tl.int32, bitcast=True)
    return (bits ^ tl.xor_sum(bits, AXIS, keep_dims=True)).to(tl.float32, bitcast=True)


@triton.jit
def _rotate(cubes, column):
    for stage in tl.static_range(6):
        cubes = tl.where((column >> stage) & 1 == 0, cubes, -cubes) + _neighbours(cubes, 6 - stage)
    return cubes * 0.125


@triton.jit
def _cubes(x, BLOCKS: tl.constexpr):
    return tl.reshape(x, [BLOCKS, 2, 2, 2, 2, 2, 2])


@triton.jit
def _scaled(x, scales, owners, token, column, width):
    if scales is not None:
        if owners is not None:
            scales += tl.load(owners + token).to(tl.int64) * width
        x *= tl.load(scales + column, mask=column < width, other=0.0)
    return x


@triton.jit
def _magnitude(x):
    """As an integer, for which a NaN is larger than any number."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _whole(x):
    return ((x + 12582912.0) - 12582912.0).to(tl.int8)  # Floats near 1.5 * 2^23 are whole.


@triton.jit
def quantize(X, stride, width, scales, owners, codes, steps, BLOCKS: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS * 64)
    x = tl.load(X + token * stride + column, mask=column < width, other=0.0).to(tl.float32)
    x = tl.reshape(_rotate(_cubes(x, BLOCKS), _cubes(column, BLOCKS)), [BLOCKS * 64])
    x = _scaled(x, scales, owners, token, column, width)
    pairs = tl.sum(tl.reshape(x, [BLOCKS * 32, 2]), 1)
    bits = tl.maximum(tl.max(_magnitude(x), 0), tl.max(_magnitude(pairs), 0))
    peak = tl.maximum(bits, _magnitude(tl.full([], 1e-30, tl.float32))).to(tl.float32, bitcast=True)
    tl.store(codes + token * width + column, _whole(x * (tl.div_rn(1.0, peak) * 127)), mask=column < width)
    tl.store(steps + token, peak / 127)


@triton.jit
def restore(Sums, steps, width, scales, owners, Out, stride, ACCUMULATE: tl.constexpr, BLOCKS: tl.constexpr):
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS * 64)
    column = tl.program_id(1) * BLOCKS * 64 + place
    sums = tl.load(Sums + token * width + column, mask=column < width, other=0).to(tl.float32)
    x = _scaled(sums * tl.load(steps + token), scales, owners, token, column, width)
    x = tl.reshape(_rotate(_cubes(x, BLOCKS), _cubes(place, BLOCKS)), [BLOCKS * 64])
    if ACCUMULATE:
        x += tl.load(Out + token * stride + column, mask=column < width, other=0.0).to(tl.float32)
    tl.store(Out + token * stride + column, x, mask=column < width)


@triton.jit
def _rotated_square(
    data, levels, scalers, table, factors, offsets, block,
    GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr, CODED: tl.constexpr,
):  # fmt: skip
    """64 blocks of a weight, one above another, rotated on both sides. That is one rotation of 4,096 values."""
    if CODED:
        square = blocks_of(block, data, levels, scalers, table, factors, offsets, GROUP, NESTED, TABLE)
    else:
        square = tl.load(data + block[:, None] * 64 + tl.arange(0, 64)[None, :]).to(tl.float32)
    cubes, place = tl.reshape(square, [2] * 12), tl.reshape(tl.arange(0, 4096), [2] * 12)
    for stage in tl.static_range(12):
        cubes = tl.where((place >> stage) & 1 == 0, cubes, -cubes) + _neighbours(cubes, 11 - stage)
    return tl.reshape(cubes, [64, 64]) * (1 / 64)


@triton.jit(do_not_specialize=["top"])
def encode(
    codes, scales, peaks, data, levels, scalers, table, factors, offsets, top, width,
    GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr, CODED: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    """A program has one square. A first launch raises each row's peak, and one that may `WRITE` rounds by those."""
    row, across = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64), tl.program_id(1)
    block = (top + row) * (width // 64) + across
    square = _rotated_square(data, levels, scalers, table, factors, offsets, block, GROUP, NESTED, TABLE, CODED)
    if WRITE:
        bits = tl.maximum(tl.load(peaks + row), _magnitude(tl.full([], 1e-30, tl.float32)))
        peak = bits.to(tl.float32, bitcast=True)
        rounded = _whole(square * (tl.div_rn(tl.full([64], 1.0, tl.float32), peak) * 127)[:, None])
        tl.store(codes + row[:, None] * width + across * 64 + tl.arange(0, 64)[None, :], rounded)
        tl.store(scales + row, peak / 127, mask=(across == 0) & (row >= 0))
    else:
        tl.atomic_max(peaks + row, tl.max(_magnitude(square), 1), sem="relaxed")


@triton.jit
def transpose(X, Out, rows, columns, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    live = (row < rows) & (column < columns)
    tl.store(Out + column * rows + row, tl.load(X + row * columns + column, mask=live), mask=live)
