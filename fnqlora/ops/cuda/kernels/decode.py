# mypy: allow-untyped-defs
"""The formats' decoders in Triton."""

import triton
import triton.language as tl


@triton.jit
def _blocks(first, blocks, ROWS: tl.constexpr):
    """This program's blocks in the output, the same in the weight, and which of them exist."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return place, first + place, place < blocks


@triton.jit
def _store(codes, levels, scale, out, place, block, live, BLOCK: tl.constexpr, FIRST_IS_HIGH: tl.constexpr):
    offsets = block[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    byte = tl.load(codes + offsets, mask=live[:, None], other=0).to(tl.int32)
    high, low = tl.load(levels + (byte >> 4)), tl.load(levels + (byte & 15))
    values = tl.interleave(high, low) if FIRST_IS_HIGH else tl.interleave(low, high)
    tl.store(out + place[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], values * scale[:, None], mask=live[:, None])


@triton.jit(do_not_specialize=["first"])
def nf4(
    codes, scalers, factors, mean, levels, out, first, blocks,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    place, block, live = _blocks(first, blocks, ROWS)
    scaler = tl.load(scalers + block, mask=live, other=0).to(tl.float32)
    factor = tl.load(factors + block // GROUP, mask=live, other=1.0).to(tl.float32)
    scale = tl.div_rn(scaler, factor) + tl.load(mean).to(tl.float32)  # `/` would round differently
    _store(codes, levels, scale, out, place, block, live, BLOCK, True)


@triton.jit(do_not_specialize=["first"])
def bitsandbytes(
    codes, indices, table, factors, offsets, levels, out, first, blocks,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, NESTED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    place, block, live = _blocks(first, blocks, ROWS)
    scale = tl.load(factors + block // GROUP, mask=live, other=0.0)
    if NESTED:
        entry = tl.load(table + tl.load(indices + block, mask=live, other=0).to(tl.int32))
        scale = entry * scale + tl.load(offsets + block // GROUP, mask=live, other=0.0)
    _store(codes, levels, scale, out, place, block, live, BLOCK, True)


@triton.jit(do_not_specialize=["first"])
def mxfp4(codes, exponents, powers, levels, out, first, blocks, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    place, block, live = _blocks(first, blocks, ROWS)
    scale = tl.load(powers + tl.load(exponents + block, mask=live, other=0).to(tl.int32))
    _store(codes, levels, scale, out, place, block, live, BLOCK, False)


@triton.jit(do_not_specialize=["first"])
def fp8(codes, scales, out, first, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    place, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    row, live = first + place, column < columns
    code = tl.load(codes + row * columns + column, mask=live, other=0)
    scale = tl.load(scales + row // HEIGHT * (columns // WIDTH) + column // WIDTH, mask=live, other=0.0)
    tl.store(out + place * columns + column, from_e4m3(code, scale), mask=live)


@triton.jit
def from_e4m3(code, scale):
    """By way of float16's bits, as Triton has no E4M3 before Ada."""
    byte = code.to(tl.uint16)
    over_256 = (((byte & 128) << 8) | ((byte & 127) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return over_256.to(tl.float32) * (256 * scale)


@triton.jit
def scales_of(block, scalers, table, factors, offsets, GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr):
    """For other kernels: the scales of some blocks of a `KernelWeight`."""
    scale = tl.load(factors + block // GROUP)
    if TABLE:
        scale = tl.load(table + tl.load(scalers + block).to(tl.int32)) * scale + tl.load(offsets + block // GROUP)
    elif NESTED:
        scale = tl.div_rn(tl.load(scalers + block).to(tl.float32), scale) + tl.load(offsets)
    return scale


@triton.jit
def blocks_of(
    block, codes, levels, scalers, table, factors, offsets,
    GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr,
):  # fmt: skip
    """Their values, each block as a row of 64."""
    scale = scales_of(block, scalers, table, factors, offsets, GROUP, NESTED, TABLE)
    byte = tl.load(codes + block[:, None] * 32 + tl.arange(0, 32)[None, :]).to(tl.int32)
    return tl.interleave(tl.load(levels + (byte >> 4)), tl.load(levels + (byte & 15))) * scale[:, None]
