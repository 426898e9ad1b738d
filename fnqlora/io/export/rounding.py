"""Rounding a merged weight to 16 bits without losing the update.

A small update is mostly below half a unit in the last place, so the nearest value is the old weight again.
"""

import math
import zlib

import torch
from torch import Tensor

_AT_ONCE = 2**20


def stochastic(weight: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """Each value goes to one of its two neighbours in `dtype`, with the odds that make its mean exact."""
    if dtype.itemsize >= weight.dtype.itemsize:
        return weight.to(dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    result = weight.to(dtype, memory_format=torch.contiguous_format)
    for exact, nearest in zip(weight.reshape(-1).split(_AT_ONCE), result.view(-1).split(_AT_ONCE), strict=True):
        error = exact - nearest
        other = torch.nextafter(nearest, torch.full_like(nearest, math.inf).copysign(error).to(dtype))
        odds = error / (other.float() - nearest.float())
        draws = torch.rand(len(exact), generator=generator)
        nearest.copy_(torch.where(draws < odds, other, nearest))
    return result
