"""The passes of `portable/int8.py` around the integer matmul.

For a stack of experts, `owners` says whose each token is, and the scales are those of the whole stack.
"""

import torch
from torch import Tensor

from fnqlora.ops.backend import Backend
from fnqlora.ops.cuda import decode, gpu
from fnqlora.ops.formats import FORMATS, Frozen, dense
from fnqlora.ops.formats.int8 import BLOCK, allocate
from fnqlora.ops.portable.int8 import Activations

_BLOCKS_RESTORED = 16  # by one program
_TILE = 128


def supports(width: int) -> bool:
    return width % BLOCK == 0


def encode(backend: Backend, weight: Frozen, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Two passes over 4-bit codes cost less than writing the rotated weight, and reading it again."""
    codes, scales = allocate((rows, columns), weight.parts[0].device)
    peaks, coded = torch.zeros_like(scales, dtype=torch.int32), FORMATS[weight.format].fits_kernels(weight.parts)
    if coded:
        tensors, kind = decode.as_arguments(weight)
    else:
        weight = weight if weight.format == dense.NAME else Frozen(dense.NAME, [backend.decoded(weight, rows, columns)])
        tensors, kind = [weight.parts[0].contiguous()] * 6, (1, False, False)
    args = codes, scales, peaks, *tensors, weight.first, columns, *kind, coded
    for write in False, True:
        gpu.launch("to-int8", "int8.encode", (rows // BLOCK, columns // BLOCK), *args, write)
    return codes, scales


def quantize(x: Tensor, scales: Tensor | None, owners: Tensor | None = None, kernel: str = "int8") -> Activations:
    x, tokens = x if x.stride(1) == 1 else x.contiguous(), Activations.empty_like(x)
    blocks = gpu.next_power_of_two(x.shape[1] // BLOCK)  # The peak needs the whole row.
    args = x, x.stride(0), x.shape[1], scales, owners, *tokens
    gpu.launch(kernel, "int8.quantize", (len(x),), *args, BLOCKS=blocks, num_warps=min(16, max(1, blocks // 16)))
    return tokens


def restore(
    sums: Tensor, steps: Tensor, scales: Tensor | None, out: Tensor, accumulate: bool, owners: Tensor | None = None,
    kernel: str = "int8",
) -> None:  # fmt: skip
    count, width = out.shape
    grid = count, gpu.tiles(width // BLOCK, _BLOCKS_RESTORED)
    args = sums, steps, width, scales, owners, out, out.stride(0), accumulate
    gpu.launch(kernel, "int8.restore", grid, *args, BLOCKS=_BLOCKS_RESTORED)


def column_major(matrix: Tensor, kernel: str = "int8") -> Tensor:
    (rows, columns), out = matrix.shape, matrix.new_empty(matrix.shape[::-1])
    grid = gpu.tiles(rows, _TILE), gpu.tiles(columns, _TILE)
    gpu.launch(kernel, "int8.transpose", grid, matrix, out, rows, columns, TILE=_TILE)
    return out.T
