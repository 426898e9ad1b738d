"""Frozen weights as `c/weight.h` describes them, and their decoder."""

from collections.abc import Sequence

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
        if not (is_read and FORMATS[format].fits_kernels(parts)):
            return False
    return True


def fields(weight: Frozen) -> list[int]:
    *tensors, group = FORMATS[weight.format].kernel_arguments(weight.parts)
    return [0 if x is None else x.data_ptr() for x in tensors] + [group]  # type: ignore[union-attr]


def decode_into(format: str, parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    def decode(blocks: Tensor, first: int) -> None:
        values = blocks if blocks.dtype in library.DTYPES else torch.empty_like(blocks, dtype=torch.float32)
        weight = library.structure(fields(Frozen(format, parts)))
        Library("kernels", values.dtype).launch("decode", weight, first, len(blocks) // BLOCK, values)
        blocks.copy_(values)

    packed.by_whole_blocks(decode, BLOCK, out, start)
