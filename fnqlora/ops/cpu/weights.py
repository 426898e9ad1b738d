"""Frozen weights as `c/weight.h` describes them, and their decoder."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.formats import FORMATS, Frozen, Weights, dense, packed

BLOCK = 64


def fit(weights: Weights, columns: int, dtype: torch.dtype) -> bool:
    """Whether the kernels for `dtype` read them as they are."""
    for (format, parts, _), _ in weights:
        is_read = parts[0].dtype == dtype if format == dense.NAME else columns % BLOCK == 0
        if not (is_read and parts[0].is_cpu and FORMATS[format].fits_kernels(parts)):
            return False
    return True


def fields(weight: Frozen) -> packed.KernelWeight:
    return FORMATS[weight.format].kernel_arguments(weight.parts)


def describe(weights: Weights, columns: int, a: Tensor | None, bs: Sequence[Tensor | None]) -> array:
    """Layers that share their input. `a` joins the As of those that have a B. All are contiguous, and of one rank."""
    words: list[Any] = [columns, 0, 0 if a is None else a.shape[0], a, len(weights)]
    for (weight, rows), b in zip(weights, bs, strict=True):
        words += *fields(weight), weight.first, rows, b
        words[1] = words[1] if b is None else b.shape[1]
    return library.structure(words)


def decode_into(format: str, parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    def decode(blocks: Tensor, first: int) -> None:
        values = blocks if blocks.dtype in library.DTYPES else torch.empty_like(blocks, dtype=torch.float32)
        weight = library.structure(fields(Frozen(format, parts)))
        Library("kernels", values.dtype).launch("decode", weight, first, len(blocks) // BLOCK, values)
        blocks.copy_(values)

    packed.by_whole_blocks(decode, BLOCK, out, start)
