"""Each format's `decode_into` in one launch. Without fused arithmetic, it gives the bits of the portable one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fnqlora.ops.cuda import gpu
from fnqlora.ops.formats import FORMATS, Frozen, bitsandbytes, fp8, mxfp4, nf4, packed

_WEIGHTS_PER_PROGRAM = 4096


def as_arguments(weight: Frozen) -> tuple[list[Any], tuple[int, bool, bool]]:
    """The tensors and the constants of `blocks_of` in the kernels, for a weight that fits those."""
    fields = FORMATS[weight.format].kernel_arguments(weight.parts)
    tensors = [fields.data if part is None else part for part in fields[:-1]]  # Any serves for one that is unused.
    return tensors, (fields.group, fields.scalers is not None, fields.table is not None)


def _nf4(parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    payload = nf4.Payload(*parts)
    _by_blocks(nf4.NAME, (*payload, nf4.levels(out.device)), out, start, payload.block, payload.group)


def _bitsandbytes(parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    payload = bitsandbytes.Payload(*parts)
    tensors = *payload, bitsandbytes.levels(out.device)
    _by_blocks(bitsandbytes.NAME, tensors, out, start, payload.block, payload.group, payload.nested)


def _mxfp4(parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    _by_blocks(mxfp4.NAME, (*parts, mxfp4.powers(out.device), mxfp4.levels(out.device)), out, start, mxfp4.BLOCK)


def _fp8(parts: Sequence[Tensor], out: Tensor, start: int) -> None:
    columns, span = parts[0].shape[1], _WEIGHTS_PER_PROGRAM // 2
    grid, args = (len(out) // columns, gpu.tiles(columns, span)), (*parts, out, start // columns, columns)
    gpu.launch(fp8.NAME, "decode.fp8", grid, *args, *fp8.tile_of(parts), SPAN=span, enable_fp_fusion=False)


def _by_blocks(format: str, tensors: Sequence[Tensor], out: Tensor, start: int, block: int, *constants: Any) -> None:
    def decode(blocks: Tensor, first: int) -> None:
        count, per_program = len(blocks) // block, _WEIGHTS_PER_PROGRAM // block
        grid, args = (gpu.tiles(count, per_program),), (*tensors, blocks, first, count, block, *constants)
        gpu.launch(format, f"decode.{format}", grid, *args, ROWS=per_program, enable_fp_fusion=False)

    packed.by_whole_blocks(decode, block, out, start)


DECODERS = {nf4.NAME: _nf4, bitsandbytes.NAME: _bitsandbytes, fp8.NAME: _fp8, mxfp4.NAME: _mxfp4}
