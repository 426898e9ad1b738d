# mypy: allow-untyped-defs
"""CUDA's twin of `cpu/c/cached.h`. A long context is split into parts, by its own length alone."""

import triton
import triton.language as tl


@triton.jit
def _extent(lengths, window, PARTS: tl.constexpr, LEAST: tl.constexpr):
    """The first key that this program's sequence sees, the end of its keys, and the size of a part."""
    length = tl.load(lengths + tl.program_id(0)).to(tl.int32)
    first = tl.maximum(length - window, 0)
    return first, length, (length - first + PARTS * LEAST - 1) // (PARTS * LEAST) * LEAST


@triton.jit(do_not_specialize=["table_stride", "window"])
def attend(
    Q, Keys, Values, table, slots, lengths, Mixed, Totals, q_stride, table_stride, heads, key_heads, scale, window,
    CAP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, LEAST: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A program has one part of one head of one sequence. It writes its output, and its scores' log-sum-exp."""
    sequence, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    first, length, size = _extent(lengths, window, PARTS, LEAST)
    first += tl.program_id(2) * size
    if first >= length:
        return
    stop, cells = tl.minimum(first + size, length), table + tl.load(slots + sequence) * table_stride
    q = tl.load(Q + sequence * q_stride + head * DIM + column, mask=column < DIM, other=0.0).to(tl.float32) * scale
    peak, mass, mixed = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32), tl.zeros([WIDTH], tl.float32)
    for begin in range(first, stop, TILE):
        place = begin + tl.arange(0, TILE)
        cell = tl.load(cells + place, mask=place < stop, other=0).to(tl.int64)
        at = (cell[:, None] * key_heads + head // (heads // key_heads)) * DIM + column[None, :]
        live = (place < stop)[:, None] & (column < DIM)[None, :]
        scores = tl.sum(tl.load(Keys + at, mask=live, other=0.0).to(tl.float32) * q[None, :], 1)
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        scores = tl.where(place < stop, scores, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 0))
        odds, decay = tl.exp(scores - highest), tl.exp(peak - highest)
        mixed = mixed * decay + tl.sum(odds[:, None] * tl.load(Values + at, mask=live, other=0.0).to(tl.float32), 0)
        peak, mass = highest, mass * decay + tl.sum(odds, 0)
    part = (sequence * heads + head) * PARTS + tl.program_id(2)
    tl.store(Mixed + part * DIM + column, mixed / mass, mask=column < DIM)
    tl.store(Totals + part, peak + tl.log(mass))


@triton.jit(do_not_specialize=["window"])
def merge(
    Mixed, Totals, lengths, sinks, Out, heads, window,
    SINKS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, LEAST: tl.constexpr,
):  # fmt: skip
    """A program weighs the parts of one head of one sequence."""
    query, each, column = tl.program_id(0) * heads + tl.program_id(1), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    first, length, size = _extent(lengths, window, PARTS, LEAST)
    parts, used = query * PARTS + each, first + each * size < length
    totals = tl.load(Totals + parts, mask=used, other=-float("inf"))
    mixed = tl.load(
        Mixed + parts[:, None] * DIM + column[None, :], mask=used[:, None] & (column < DIM)[None, :], other=0.0
    )
    peak = tl.max(totals, 0)
    odds = tl.exp(totals - peak)
    mass = tl.sum(odds, 0)
    if SINKS:
        mass += tl.exp(tl.load(sinks + tl.program_id(1)) - peak)
    tl.store(Out + query * DIM + column, tl.sum(odds[:, None] * mixed, 0) / mass, mask=column < DIM)
