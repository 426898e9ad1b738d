"""Each expert that has rows is a linear layer of its own. That waits for the device once, for the bounds."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fnqlora.ops.formats import Frozen, Weights

if TYPE_CHECKING:
    from fnqlora.ops.backend import Backend


def forward(
    backend: "Backend", x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
    stack: Frozen, out: Tensor,
) -> None:  # fmt: skip
    for expert, rows, weight in _experts(bounds, stack, out.shape[1], len(x)):
        if a is None or b is None:
            backend.matmul(x[rows], weight, out=out[rows])
        else:
            u = backend.thin_matmul(lora_input[rows], a[expert].T)
            backend.matmul(x[rows], weight, u[None], [b[expert]], out[rows])


def backward(
    backend: "Backend", grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None,
    bounds: Tensor, stack: Frozen, dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    da.zero_()
    db.zero_()
    for expert, rows, weight in _experts(bounds, stack, grad.shape[1], len(grad)):
        part = grad[rows]
        if a is None or b is None:
            backend.matmul_backward(part, weight, dx[rows], False)
            continue
        u = backend.thin_matmul(lora_input[rows], a[expert].T)
        du = torch.empty_like(u)
        (db[expert],) = backend.lora_backward(part, [0], u[None], [b[expert]], du[None])
        da[expert] = backend.thin_matmul(du.T, lora_input[rows])
        if d_dropped is None:
            backend.matmul_backward(part, weight, dx[rows], False, (du, a[expert]))
        else:
            backend.matmul_backward(part, weight, dx[rows], False)
            torch.mm(du, a[expert], out=d_dropped[rows])


def _experts(bounds: Tensor, stack: Frozen, width: int, rows: int) -> Iterator[tuple[int, slice, Weights]]:
    ends = [0, rows] if bounds.is_meta else bounds.tolist()
    for expert, (start, stop) in enumerate(pairwise(ends)):
        if start < stop:
            yield expert, slice(start, stop), [(stack._replace(first=expert * width), width)]
