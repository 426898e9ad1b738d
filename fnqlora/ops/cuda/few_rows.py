"""Products of a few rows with frozen weights, straight from their codes.

A weight's rows alone would leave most of a GPU idle, so its columns are split among programs too. How they are depends
on the weight only, so that a row's result does not depend on its neighbours.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import custom
from fnqlora.ops.cuda import decode, gpu
from fnqlora.ops.formats import FORMATS, Frozen, Weights, dense, fp8, mxfp4

MAX_ROWS = 64  # as many as generation decodes together
_IN_TRAINING = 32  # rows. With more, decoding a weight for an ordinary matmul pays.
_ROWS = 32  # of the weight, for each program
_PROGRAMS, _MOST_SPLITS = 512, 16
_USUAL_CHOICES = 4  # experts for each token
_SPAN = 1024


class _LowRank(NamedTuple):
    u: Tensor  # (splits, rows, rank), to be summed over its splits
    b: Tensor


def supports(weights: Weights) -> bool:
    def is_read(format: str, parts: Sequence[Tensor]) -> bool:
        if format == dense.NAME:
            return custom.plain(parts[0]) and parts[0].is_contiguous()
        return format in (fp8.NAME, mxfp4.NAME) or FORMATS[format].fits_kernels(parts)

    return all(is_read(*weight[:2]) for weight, _ in weights)


def suits_training(x: Tensor, weights: Weights) -> bool:
    return x.shape[0] <= _IN_TRAINING and all(w.format != dense.NAME for w, _ in weights) and supports(weights)


def matmul(x: Tensor, weights: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor) -> None:
    """As `Backend.matmul`."""
    us = iter(() if u is None else u.split(1))
    terms = [None if b is None else _LowRank(next(us), b.contiguous()) for b in bs]
    _multiply("few-rows", x.contiguous(), weights, terms, None, out)


def product(
    weights: Weights, a: Tensor | None, bs: Sequence[Tensor | None], x: Tensor, chosen: Tensor | None = None
) -> Tensor:
    """The function of `linear.prepare`, or with `chosen` that of `grouped.prepare`."""
    kernel, count = ("few-rows", x.shape[0]) if chosen is None else ("few-experts", chosen.shape[0])
    x, terms = x.contiguous(), [None] * len(bs)
    if a is not None:
        down = [(Frozen(dense.NAME, [a]), a.shape[-2])]
        u = x.new_empty(min(_MOST_SPLITS, gpu.tiles(x.shape[1], 256)), count, a.shape[-2], dtype=torch.float32)
        _launch(kernel, x, down, [None], chosen, u)
        us = iter(u.chunk(sum(b is not None for b in bs), 2))
        terms = [None if b is None else _LowRank(next(us), b) for b in bs]  # type: ignore[misc]
    out = x.new_empty(count, sum(rows for _, rows in weights))
    _multiply(kernel, x, weights, terms, chosen, out)
    return out


def _multiply(
    kernel: str, x: Tensor, weights: Weights, terms: Sequence[_LowRank | None], chosen: Tensor | None, out: Tensor
) -> None:
    count, width = out.shape
    programs = gpu.tiles(width // len(weights), _ROWS) * (1 if chosen is None else _USUAL_CHOICES)
    splits = min(gpu.tiles(_PROGRAMS, programs), gpu.tiles(x.shape[1], 256), _MOST_SPLITS)
    if splits == 1:
        _launch(kernel, x, weights, terms, chosen, out[None])
        return
    parts = out.new_empty(splits, count, width, dtype=torch.float32)
    _launch(kernel, x, weights, terms, chosen, parts)
    gpu.launch(
        kernel, "few_rows.add_up", (count, gpu.tiles(width, _SPAN)), parts, out, width, out.stride(0), splits, _SPAN
    )


def _launch(
    kernel: str, x: Tensor, weights: Weights, terms: Sequence[_LowRank | None], chosen: Tensor | None, out: Tensor
) -> None:
    """`out` is (splits, rows, width)."""
    (splits, count, _), inner, start = out.shape, x.shape[1], 0
    tokens = 16 if chosen is not None else max(16, gpu.next_power_of_two(count))
    choices = 0 if chosen is None else max(128, gpu.next_power_of_two(count))
    for (weight, rows), term in zip(weights, terms, strict=True):
        tensors, kind = _as_arguments(weight, inner)
        u, b = term or (x, x)  # Any serves for one that is unused.
        low_rank = (b.shape[-1], u.stride(1)) if term else (0, 0)
        sizes = count, count // x.shape[0], inner, rows, weight.first, start, out.stride(1), *low_rank
        constants = *kind, len(u) if term else 0, choices, tokens, _ROWS
        grid = gpu.tiles(rows, _ROWS), splits, 1 if chosen is None else count
        args = x, out, u, b, x if chosen is None else chosen, *tensors, *sizes, *constants
        gpu.launch(kernel, "few_rows.product", grid, *args, num_warps=4, num_stages=3)
        start += rows


def _as_arguments(weight: Frozen, inner: int) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The tensors and the constants of the kernel's `_weights`."""
    data, *others = weight.parts
    if weight.format == dense.NAME:
        return [data] * 6, ("dense", 1, False, False, 1)
    if weight.format == fp8.NAME:
        height, width = fp8.tile_of(weight.parts)
        return [data, *others * 5], ("fp8", width, False, False, height)
    if weight.format == mxfp4.NAME:
        tables = mxfp4.levels(data.device), *others, mxfp4.powers(data.device)
        return [data, *tables, data, data], ("mxfp4", mxfp4.BLOCK, False, False, 1)
    tensors, kind = decode.as_arguments(weight)
    return tensors, ("whole blocks" if inner % 64 == 0 else "any blocks", *kind, 1)
