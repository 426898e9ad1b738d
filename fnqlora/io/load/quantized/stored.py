"""What the readers of quantised checkpoints give."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.io.load.tensor_files import AGAIN, Stored
from fnqlora.ops import decoding, formats

ReadStored = Callable[[Stored], Tensor]  # `Stored.read`, or `Stored.abstract`
MakeLeaf = Callable[[ReadStored], Tensor | None]
PASS_INSTEAD = (
    "Pass the original model, which fnqlora quantises itself, "
    "or a copy whose quant_method is bitsandbytes (in NF4), fp8 or mxfp4."
)


class Quantized(NamedTuple):
    """Stored tensors that together stand for one dense tensor of an ordinary checkpoint."""

    keys: tuple[str, ...]  # the codes first
    shape: tuple[int, ...]  # of the dense one: a matrix, or a stack of them
    leaves: dict[bool, Callable[[ReadStored], Tensor]]  # what makes its leaf; under True, with its matrices transposed

    def decode(self) -> Tensor:
        transposed, make = next(iter(self.leaves.items()))
        leaf, (*stack, rows, columns) = make(Stored.read), self.shape
        values = decoding.dequantize(leaf)
        if not formats.is_finite(leaf):
            values[0, 0] = float("nan")
        return values.view(*stack, columns, rows).mT if transposed else values.view(self.shape)


def require(stored: Mapping[str, Stored], key: str, owner: str) -> Stored:
    if key not in stored:
        raise UserError(f"{stored[owner].file} has {owner}, but the model lacks {key}. {AGAIN}")
    return stored[key]


def misfit(stored: Mapping[str, Stored], key: str, owner: str) -> UserError:
    file, dtype, shape, *_ = stored[key]
    return UserError(f"{key} in {file} is {dtype} of the shape {shape}, which does not fit {owner}. {AGAIN}")
