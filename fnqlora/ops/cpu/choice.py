"""`portable/choice.py` in one call of `c/choose.h`."""

import torch
from torch import Tensor

from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.portable.choice import Choice


def choose(logits: Tensor, choice: Choice) -> Tensor:
    rows, count = logits.shape
    room = logits.new_empty(1 if choice.temperature is None else 2, rows, count, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    Library("kernels", logits.dtype).launch(
        "choose", rows, count, logits.contiguous(), library.structure(choice), room, tokens
    )
    return tokens
