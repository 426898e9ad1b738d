"""A weight that is not quantised: a plain tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fnqlora.ops import custom
from fnqlora.ops.formats import packed

NAME, LEAF = "none", Tensor
PARTS: tuple[str, ...] = ("weight",)


def encode(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, copy=True, memory_format=torch.contiguous_format)


def abstract(weight: Tensor) -> Tensor:
    return weight.to("meta")


def unwrap(leaf: Tensor) -> tuple[Tensor, ...]:
    return (leaf,)


def wrap(parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return parts[0]


def decode_into(parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
    rows = out.view(-1, parts[0].shape[1])
    rows.copy_(parts[0].narrow(0, start // rows.shape[1], len(rows)))


def is_finite(parts: Sequence[Tensor]) -> bool:
    return not parts[0].is_floating_point() or packed.all_finite(*parts)


def fits_kernels(parts: Sequence[Tensor]) -> bool:
    (weight,) = parts
    return custom.plain(weight) and weight.is_cpu and weight.is_contiguous()


def kernel_arguments(parts: Sequence[Tensor]) -> packed.KernelWeight:
    return packed.KernelWeight(parts[0])
