"""What the quantised formats share: a leaf that holds plain parts, and decoding by blocks and pieces."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.errors import UserError

DecodeInto = Callable[[Sequence[Tensor], Tensor, int], None]
_PIECE = 2**18  # weights handled at once on the CPU: a piece stays in cache between passes


class KernelWeight(NamedTuple):
    """A matrix as the matmul kernels take it: values, or 4-bit codes in blocks of 64 with their scales."""

    data: Tensor
    levels: Tensor | None = None
    scalers: Tensor | None = None
    table: Tensor | None = None
    factors: Tensor | None = None
    offsets: Tensor | None = None
    group: int = 1


class Packed(Tensor):
    """A quantised matrix. A copy, or a move to another device, keeps its parts. Other operations see its values."""

    decode_into: ClassVar[DecodeInto]
    parts: tuple[Tensor, ...]
    __torch_function__ = compat.no_torch_function

    def __new__(cls, parts: Sequence[Tensor], shape: Sequence[int]) -> Self:
        leaf = compat.wrapper_tensor(cls, tuple(shape), dtype=torch.float32, device=parts[0].device)
        leaf.parts = tuple(parts)
        return leaf

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, device={str(self.device)!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.parts, tuple(self.shape))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaf, options = args[0], kwargs or {}
        if op in compat.COPIES and options.get("dtype") in (None, leaf.dtype):
            device = {"device": options["device"]} if "device" in options else {}
            return cls([op(part, **device) for part in leaf.parts], leaf.shape)
        if isinstance(options.get("out", leaf), Packed) and compat.writes(op):
            raise UserError("A quantised weight cannot be changed in place. Load the model with `quantize='none'`.")
        args, options = compat.pytree_map_only(Packed, _values, (args, options))
        return op(*args, **options)


def _values(leaf: Packed) -> Tensor:
    out = torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    type(leaf).decode_into(leaf.parts, out.view(-1), 0)
    return out


def unwrap(leaf: Packed) -> tuple[Tensor, ...]:
    return leaf.parts


def piece(device: torch.device) -> int:
    """How many weights the portable code handles at once."""
    return _PIECE if device.type == "cpu" else 64 * _PIECE


def in_rows(x: Tensor, width: int) -> Tensor:
    """The values in their flat order, with zeros to fill the last row."""
    flat = x.reshape(-1)
    return (torch.nn.functional.pad(flat, (0, -len(flat) % width)) if len(flat) % width else flat).view(-1, width)


def by_whole_blocks(decode: Callable[[Tensor, int], Any], block: int, out: Tensor, start: int) -> None:
    """Fill `out` from any flat index, by a `decode(out, first)` that fills whole blocks from the block `first` on."""
    first, skipped = divmod(start, block)
    if not skipped and not len(out) % block:
        decode(out, first)
    else:
        whole = out.new_empty(-(-(skipped + len(out)) // block) * block)
        decode(whole, first)
        out.copy_(whole[skipped : skipped + len(out)])


@functools.cache
def table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@functools.cache
def _pairs(levels: tuple[float, ...], device: torch.device, first_is_high: bool) -> Tensor:
    """For two 4-bit codes in a byte: the two levels of each byte, as one 64-bit integer."""
    both = torch.cartesian_prod(table(levels, device), table(levels, device))
    return (both if first_is_high else both.flip(1)).contiguous().view(torch.int64).view(1, 256)


def decode_4_bits(
    levels: tuple[float, ...], codes: Tensor, scales: Callable[[int, int], Tensor], out: Tensor, start: int,
    first_is_high: bool = True,
) -> None:  # fmt: skip
    """The portable decoder. `codes` has a block in each row, and `scales(start, stop)` is a column for some blocks."""
    pairs, rows = _pairs(levels, codes.device, first_is_high), piece(codes.device) // codes.shape[1]

    def decode(flat: Tensor, first: int) -> None:
        blocks = flat.view(-1, 2 * codes.shape[1])
        stop = first + len(blocks)
        pieces = zip(*(x.split(rows) for x in (codes[first:stop], scales(first, stop), blocks)), strict=True)
        for run, scale, values in pieces:  # One look-up a byte gives two floats.
            lanes = math.gcd(len(run), 64)  # gather shares its rows among threads; index_select uses one
            found = pairs.expand(lanes, -1).gather(1, run.view(lanes, -1).long())
            torch.mul(found.view(torch.float32).view(values.shape), scale, out=values)

    by_whole_blocks(decode, 2 * codes.shape[1], out, start)


def exact_mean(x: Tensor) -> Tensor:
    """In float64, which hides the order of the sum. Not every device has that, so it is done on the host."""
    return x.cpu().double().mean().float().to(x.device)


def all_finite(*parts: Tensor) -> bool:
    return all(extreme.isfinite() for part in parts for extreme in part.aminmax())
