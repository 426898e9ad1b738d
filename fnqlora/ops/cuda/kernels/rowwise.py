# mypy: allow-untyped-defs
# Triton reads annotations as the types of a kernel's arguments, so the kernels have no others.
"""CUDA's twins of `cpu/c/rowwise.h`. They compute in float32, and store the output's dtype."""

import triton
import triton.language as tl


@triton.jit
def _load(pointers, live):
    return tl.load(pointers, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _place(width, SPAN: tl.constexpr):
    """This program's row, its columns, and which of them exist."""
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    return tl.program_id(0).to(tl.int64), column, column < width


@triton.jit
def norm(x, weight, out, width, eps, offset, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    values = _load(x + row * width + i, live)
    scale = tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    tl.store(out + row * width + i, values * scale * (_load(weight + i, live) + offset), mask=live)


@triton.jit
def norm_backward(grad, x, weight, out, width, eps, offset, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    values = _load(x + row * width + i, live)
    g = _load(grad + row * width + i, live) * (_load(weight + i, live) + offset)
    scale = tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    shrink = tl.sum(g * values, 0) * scale * scale / width
    tl.store(out + row * width + i, scale * (g - values * shrink), mask=live)


@triton.jit
def gate(x, out, width, linear, cubic, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    z, up = _load(x + 2 * row * width + i, live), _load(x + (2 * row + 1) * width + i, live)
    tl.store(out + row * width + i, z * tl.sigmoid(z * (linear + cubic * z * z)) * up, mask=live)


@triton.jit
def gate_backward(grad, x, out, width, linear, cubic, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    z, up = _load(x + 2 * row * width + i, live), _load(x + (2 * row + 1) * width + i, live)
    g, curve = _load(grad + row * width + i, live), cubic * z * z
    s = tl.sigmoid(z * (linear + curve))
    tl.store(out + 2 * row * width + i, g * up * s * (1 + z * (1 - s) * (linear + 3 * curve)), mask=live)
    tl.store(out + (2 * row + 1) * width + i, g * z * s, mask=live)


@triton.jit
def rope(x, cosines, sines, out, heads, turned, dim, half, sign, HEADS: tl.constexpr, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    head, i = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, SPAN)[None, :]
    at = (row * heads + head) * dim + i

    turns = (head < turned) & (i < half)
    cos = _load(cosines + 2 * half * row + i, i < half)
    sin = _load(sines + 2 * half * row + i, i < half) * sign
    first, second = _load(x + at, turns), _load(x + at + half, turns)
    tl.store(out + at, first * cos - second * sin, mask=turns)
    tl.store(out + at + half, second * cos + first * sin, mask=turns)

    stays = (head < heads) & (i < dim) & ((head >= turned) | (i >= 2 * half))
    tl.store(out + at, tl.load(x + at, mask=stays), mask=stays)


@triton.jit
def _kept(seed, feature, threshold):
    """`hashing.dropout`'s draw."""
    word = (feature + 1).to(tl.uint32)
    word = (word ^ (word >> 16)) * 0x45D9F3B
    word = (word ^ (word >> 16)) * 0x45D9F3B
    return seed.to(tl.uint32) * (((word ^ (word >> 16)) >> 1) | 1) >= tl.cast(threshold, tl.uint32)


@triton.jit
def dropout(x, seeds, out, width, copies: tl.constexpr, threshold, gain, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    values = _load(x + row * width + i, live) * gain
    for copy in tl.static_range(copies):
        at = copy * tl.num_programs(0) + row
        tl.store(out + at * width + i, tl.where(_kept(tl.load(seeds + at), i, threshold), values, 0.0), mask=live)


@triton.jit
def dropout_backward(grad, seeds, out, width, copies: tl.constexpr, threshold, gain, SPAN: tl.constexpr):
    row, i, live = _place(width, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for copy in tl.static_range(copies):
        at = copy * tl.num_programs(0) + row
        total += tl.where(_kept(tl.load(seeds + at), i, threshold), _load(grad + at * width + i, live), 0.0)
    tl.store(out + row * width + i, total * gain, mask=live)


@triton.jit
def _logits(pointers, live, scale, CAP: tl.constexpr):
    logits = _load(pointers, live) * scale
    return CAP * (2 * tl.sigmoid(2 * logits / CAP) - 1) if CAP > 0 else logits


@triton.jit(do_not_specialize=["start"])
def softmax(X, targets, picked, peak, mass, decay, width, start, scale, CAP: tl.constexpr, SPAN: tl.constexpr):
    """A program goes along its row twice: for the peak, and for the odds."""
    row, span = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    X += row * width
    target, previous = tl.load(targets + row) - start, tl.load(peak + row)
    peaks, found = tl.zeros([SPAN], tl.float32) + previous, tl.zeros([SPAN], tl.float32)
    for first in range(0, width, SPAN):
        column = first + span
        logits = _logits(X + column, column < width, scale, CAP)
        peaks = tl.maximum(peaks, tl.where(column < width, logits, -float("inf")))
        found += tl.where(column == target, logits, 0.0)
    highest, sums = tl.max(peaks, 0), tl.zeros([SPAN], tl.float32)
    for first in range(0, width, SPAN):
        column = first + span
        logits = _logits(X + column, column < width, scale, CAP)
        odds = tl.exp(tl.where((column < width) & (column != target), logits - highest, -float("inf")))
        sums += odds
        tl.store(X + column, odds * (1 - logits * logits / (CAP * CAP)) if CAP > 0 else odds, mask=column < width)
    shrunk = tl.exp(previous - highest)
    total = tl.load(mass + row) * shrunk + tl.sum(sums, 0)
    tl.debug_barrier()  # Every thread has read the figures that one now replaces.
    tl.store(picked + row, tl.sum(found, 0), mask=(target >= 0) & (target < width))
    tl.store(peak + row, highest)
    tl.store(mass + row, total)
    tl.store(decay + row, shrunk)
