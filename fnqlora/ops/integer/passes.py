"""The three passes of an integer product. Each is a kernel where the device and the sizes allow, or else portable.

For a stack of experts, `owners` says whose each token is, and the scales are those of the whole stack.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fnqlora import compat
from fnqlora.ops import fast, native
from fnqlora.ops.formats import int8

KERNELS, MATMUL, GROUPED = fast.INTEGER
_FEWEST = 32  # tokens. On CUDA torch refuses 16 or fewer.
_SLAB = 2**22  # weights that the portable product has in floats at once


class Tokens(NamedTuple):
    """Rotated rows, as `codes * steps[:, None]`."""

    codes: Tensor
    steps: Tensor


def has_kernels(device: torch.device, width: int, path: str = KERNELS) -> bool:
    usable = width % int8.BLOCK == 0 and fast.usable(path, device, torch.float32)
    return usable and (device.type != "cpu" or native.has_int8())


def has_matmul(device: torch.device) -> bool:
    return fast.allowed(MATMUL, device) and suits_matmul(device)


@functools.cache
def suits_matmul(device: torch.device) -> bool:
    """Whether torch's integer matmul has instructions for it. Without them it is twenty times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (7, 5)
    return device.type == "meta" or native.has("avx512_vnni")


def quantize(x: Tensor, scales: Tensor | None = None, owners: Tensor | None = None) -> Tokens:
    """`x H * scales`, rounded token by token. A value that is not finite makes its token's step so.

    The sum of each pair of codes fits 8 bits too. That costs half a bit, and keeps AVX2's products from saturating.
    Other devices do the same, so that all compute one function.
    """
    count, width = x.shape
    if not has_kernels(x.device, width, KERNELS if owners is None else GROUPED):
        rotated = _scaled(int8.rotate(x.float()), scales, owners)
        pairs = rotated[:, : width - 1 : 2] + rotated[:, 1::2]
        peaks = torch.cat([rotated, pairs], 1).abs_().amax(1).clamp_(min=int8.SMALLEST_PEAK)
        codes = rotated.mul_(int8.LARGEST / peaks[:, None]).round_().to(torch.int8)
        return Tokens(codes, peaks / int8.LARGEST)

    x = x if x.stride(1) == 1 else x.contiguous()
    tokens = Tokens(x.new_empty(count, width, dtype=torch.int8), x.new_empty(count, dtype=torch.float32))
    if x.is_cpu:
        x = x.float()
        native.launch("int8_quantize", count, x, x.stride(0), width, scales, *tokens)
    else:
        fast.launch("int8_quantize", count, x, x.stride(0), width, scales, owners, *tokens)
    return tokens


def arrange(matrix: Tensor) -> Tensor:
    """The same (inner, width) codes as `multiply` wants them. Tensor cores read both sides along `inner`."""
    if matrix.is_cpu or matrix.stride(0) == 1 or not has_matmul(matrix.device):
        return matrix
    if not fast.usable(KERNELS, matrix.device, torch.float32):
        return matrix.T.contiguous().T
    out = matrix.new_empty(matrix.shape[::-1])
    fast.launch("int8_transpose", len(matrix), matrix, out, *matrix.shape)
    return out.T


def multiply(codes: Tensor, matrix: Tensor) -> Tensor:
    """The sums of `codes @ matrix`, in 32 bits."""
    count, (inner, width) = len(codes), matrix.shape
    if has_matmul(codes.device) and not (inner % 8 or width % 8):
        if count >= _FEWEST:
            return compat.int_mm(codes, matrix)
        return compat.int_mm(pad(codes, (0, 0, 0, _FEWEST - count)), matrix)[:count]
    with compat.without_autocast():
        floats = codes.float()
        return torch.cat([(floats @ slab.float()).int() for slab in matrix.split(max(1, _SLAB // inner), 1)], 1)


def restore(
    sums: Tensor, steps: Tensor, scales: Tensor | None, out: Tensor, accumulate: bool, owners: Tensor | None = None
) -> None:
    """`out (+)= (sums * steps * scales) H`. On the CPU, `out` is float32."""
    count, width = out.shape
    if not has_kernels(out.device, width, KERNELS if owners is None else GROUPED):
        values = int8.rotate(_scaled(sums * steps[:, None], scales, owners))
        out.add_(values) if accumulate else out.copy_(values)
    elif out.is_cpu:
        native.launch("int8_restore", count, sums, steps, width, scales, out, out.stride(0), accumulate)
    else:
        fast.launch("int8_restore", count, sums, steps, width, scales, owners, out, out.stride(0), accumulate)


def _scaled(x: Tensor, scales: Tensor | None, owners: Tensor | None) -> Tensor:
    if scales is None:
        return x
    return x.mul_(scales if owners is None else scales.view(-1, x.shape[1])[owners])
