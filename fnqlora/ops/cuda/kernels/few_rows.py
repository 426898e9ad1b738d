# mypy: allow-untyped-defs
"""CUDA's twin of `cpu/c/few_rows.h`. Nothing is summed by atomics, and a row's sums do not depend on the others."""

import triton
import triton.language as tl

from fnqlora.ops.cuda.kernels.decode import blocks_of, from_e4m3, scales_of


@triton.jit
def _weights(
    row, step, inner, data, levels, scalers, table, factors, offsets,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    """The `step`th 64 columns of some rows. Those past the end repeat the last."""
    column = tl.minimum(step * 64 + tl.arange(0, 64), inner - 1)[None, :]
    if FORMAT == "whole blocks":
        values = blocks_of(
            row * (inner // 64) + step, data, levels, scalers, table, factors, offsets, GROUP, NESTED, TABLE
        )
    elif FORMAT == "dense":  # With a mask and not the minimum, loads are of whole vectors.
        column = step * 64 + tl.arange(0, 64)[None, :]
        values = tl.load(data + row[:, None] * inner + column, mask=column < inner, other=0.0)
    elif FORMAT == "fp8":
        scales = tl.load(factors + row[:, None] // HEIGHT * (inner // GROUP) + column // GROUP)
        values = from_e4m3(tl.load(data + row[:, None] * inner + column), scales)
    else:
        at = row[:, None] * inner + column
        byte, is_second = tl.load(data + at // 2).to(tl.int32), (at % 2).to(tl.int32)
        if FORMAT == "mxfp4":
            scales = tl.load(table + tl.load(scalers + at // GROUP).to(tl.int32))
            values = tl.load(levels + (byte >> 4 * is_second & 15)) * scales
        else:
            scales = scales_of(at // 64, scalers, table, factors, offsets, GROUP, NESTED, TABLE)
            values = tl.load(levels + (byte >> 4 - 4 * is_second & 15)) * scales
    return values


@triton.jit(do_not_specialize=["count", "repeats", "top", "start"])
def product(
    X, Out, U, B, chosen, data, levels, scalers, table, factors, offsets,
    count, repeats, inner, rows, top, start, out_stride, rank, u_stride,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, NESTED: tl.constexpr, TABLE: tl.constexpr, HEIGHT: tl.constexpr,
    U_SPLITS: tl.constexpr, CHOICES: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Out[split] = X @ W.T over that split's columns. The first split adds U @ B.T, where U is the sum of its own.

    A program has `ROWS` rows of the weight. With `CHOICES`, result r is by the expert `chosen[r]`, from row
    `r // repeats` of X. Of the programs of one expert, each `TOKENS`th takes that many results, and the others end.
    """
    split, lane, row = tl.program_id(1), tl.arange(0, TOKENS), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, live, stacked_row = lane, lane < count, tl.minimum(row, rows - 1).to(tl.int64)
    if CHOICES:
        each, expert = tl.arange(0, CHOICES), tl.load(chosen + tl.program_id(2))
        same = (tl.load(chosen + each, mask=each < count, other=-1) == expert).to(tl.int32)
        earlier = tl.sum(tl.where(each < tl.program_id(2), same, 0), 0)
        if earlier % TOKENS != 0:
            return
        live = earlier + lane < tl.sum(same, 0)
        token = tl.sum((tl.cumsum(same, 0)[None, :] <= (earlier + lane)[:, None]).to(tl.int32), 1)
        stacked_row += expert * rows
    token, live = token[:, None], live[:, None]

    sums = tl.zeros([TOKENS, ROWS], tl.float32)
    steps = (inner + 63) // 64
    share = (steps + tl.num_programs(1) - 1) // tl.num_programs(1)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        w = _weights(
            top + stacked_row, step, inner, data, levels, scalers, table, factors, offsets,
            FORMAT, GROUP, NESTED, TABLE, HEIGHT,
        )  # fmt: skip
        column = step * 64 + tl.arange(0, 64)[None, :]
        x = tl.load(X + token // repeats * inner + column, mask=live & (column < inner), other=0.0)
        sums = tl.dot(x, tl.trans(w.to(X.dtype.element_ty)), sums, input_precision="ieee")
    if U_SPLITS:
        for first in range(0, tl.where(split == 0, rank, 0), 16):
            k, u = first + tl.arange(0, 16)[None, :], tl.zeros([TOKENS, 16], tl.float32)
            for part in tl.static_range(U_SPLITS):
                u += tl.load(U + (part * count + token) * u_stride + k, mask=live & (k < rank), other=0.0).to(
                    tl.float32
                )
            b = tl.load(B + stacked_row[:, None] * rank + k, mask=k < rank, other=0.0)
            sums = tl.dot(u.to(b.dtype), tl.trans(b), sums, input_precision="ieee")
    target = Out + (split * count + token).to(tl.int64) * out_stride + start + row[None, :]
    tl.store(target, sums, mask=live & (row[None, :] < rows))


@triton.jit
def add_up(Parts, Out, width, out_stride, SPLITS: tl.constexpr, SPAN: tl.constexpr):
    """Out = Parts.sum(0)"""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(Parts + (split * tl.num_programs(0) + token) * width + column, mask=column < width, other=0.0)
    tl.store(Out + token * out_stride + column, total, mask=column < width)
