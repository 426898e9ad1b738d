# mypy: allow-untyped-defs
"""CUDA's twins of `cpu/c/few_rows.h` and `cpu/c/cached.h`."""

import triton
import triton.language as tl

from fnqlora.ops.cuda.kernels.decode import blocks_of


@triton.jit(do_not_specialize=["tokens", "top", "start"])
def few_rows(
    X, Out, codes, levels, scalers, table, factors, offsets, tokens, inner, rows, top, start, out_stride,
    GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr, ACCUMULATE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program has `ROWS` rows of the weight, and goes along them a block at a time."""
    token, row = tl.arange(0, TOKENS)[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_block = (top + tl.minimum(row, rows - 1)).to(tl.int64) * (inner // 64)
    sums = tl.zeros([TOKENS, ROWS], tl.float32)
    for step in range(0, inner // 64):
        weights = blocks_of(first_block + step, codes, levels, scalers, table, factors, offsets, GROUP, NESTED, TABLE)
        x = tl.load(X + token * inner + step * 64 + tl.arange(0, 64)[None, :], mask=token < tokens, other=0.0)
        sums = tl.dot(x, tl.trans(weights.to(x.dtype)), sums, input_precision="ieee")
    target, live = Out + token * out_stride + start + row[None, :], (token < tokens) & (row[None, :] < rows)
    if ACCUMULATE:
        sums += tl.load(target, mask=live, other=0.0).to(tl.float32)
    tl.store(target, sums, mask=live)


@triton.jit(do_not_specialize=["table_stride", "window"])
def cached_attention(
    Q, Keys, Values, table, slots, lengths, sinks, Out, q_stride, table_stride, heads, key_heads, scale, window,
    CAP: tl.constexpr, SINKS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program has one head of one sequence."""
    sequence, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    length, cells = tl.load(lengths + sequence).to(tl.int32), table + tl.load(slots + sequence) * table_stride
    q = tl.load(Q + sequence * q_stride + head * DIM + column, mask=column < DIM, other=0.0).to(tl.float32) * scale
    peak, mass, mixed = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32), tl.zeros([WIDTH], tl.float32)
    if SINKS:
        peak, mass = tl.load(sinks + head), mass + 1
    for begin in range(tl.maximum(length - window, 0), length, TILE):
        place = begin + tl.arange(0, TILE)
        cell = tl.load(cells + place, mask=place < length, other=0).to(tl.int64)
        at = (cell[:, None] * key_heads + head // (heads // key_heads)) * DIM + column[None, :]
        live = (place < length)[:, None] & (column < DIM)[None, :]
        scores = tl.sum(tl.load(Keys + at, mask=live, other=0.0).to(tl.float32) * q[None, :], 1)
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        scores = tl.where(place < length, scores, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 0))
        odds, decay = tl.exp(scores - highest), tl.exp(peak - highest)
        mixed = mixed * decay + tl.sum(odds[:, None] * tl.load(Values + at, mask=live, other=0.0).to(tl.float32), 0)
        peak, mass = highest, mass * decay + tl.sum(odds, 0)
    tl.store(Out + (sequence * heads + head) * DIM + column, mixed / mass, mask=column < DIM)
