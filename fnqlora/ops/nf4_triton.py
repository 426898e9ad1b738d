"""NF4 dequantisation on CUDA: one kernel reads codes and scalers and writes the compute dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fnqlora.ops.nf4 import Payload

_WEIGHTS_PER_PROGRAM = 4096


@triton.jit
def decode_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as kernel types
    codes, scalers, factors, mean, levels, out, blocks,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # a row is one block
    live = row < blocks
    scaler = tl.load(scalers + row, mask=live, other=0).to(tl.float32)
    factor = tl.load(factors + row // GROUP, mask=live, other=1.0).to(tl.float32)
    scale = tl.div_rn(scaler, factor) + tl.load(mean).to(tl.float32)  # `/` would round differently

    offsets = row[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    byte = tl.load(codes + offsets, mask=live[:, None], other=0).to(tl.int32)
    values = tl.interleave(tl.load(levels + (byte >> 4)), tl.load(levels + (byte & 15))) * scale[:, None]
    targets = out + row[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(targets, values.to(out.dtype.element_ty), mask=live[:, None])


def decode(payload: Payload, levels: Tensor, dtype: torch.dtype) -> Tensor:
    blocks, rows = len(payload.scalers), _WEIGHTS_PER_PROGRAM // payload.block
    out = torch.empty(blocks * payload.block, dtype=dtype, device=payload.codes.device)
    decode_kernel[(-(-blocks // rows),)](*payload, levels, out, blocks, payload.block, payload.group, rows)
    return out
