"""The portable path: each expert that has rows is a linear layer. It waits for the device once, for the bounds."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from fnqlora.ops import matmul
from fnqlora.ops.formats import Frozen


def forward(
    x: Tensor, thin_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    out: Tensor, u: Tensor,
) -> None:  # fmt: skip
    for expert, rows, weight in _experts(bounds, stack, out.shape[1], len(x)):
        if a is None or b is None:
            matmul.forward(x[rows], weight, out=out[rows])
        else:
            own = torch.mm(thin_input[rows], a[expert].T, out=u[rows])
            matmul.forward(x[rows], weight, own[None], [b[expert]], out[rows])


def backward(
    grad: Tensor, thin_input: Tensor, u: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    da.zero_()
    db.zero_()
    for expert, rows, weight in _experts(bounds, stack, grad.shape[1], len(grad)):
        own = grad[rows]
        if a is None or b is None:
            matmul.backward(own, weight, dx[rows], False)
            continue
        du = torch.empty_like(u[rows])
        (db[expert],) = matmul.thin_gradients(own, [0], u[None, rows], [b[expert]], du[None])
        torch.mm(du.T, thin_input[rows], out=da[expert])
        if d_dropped is None:
            matmul.backward(own, weight, dx[rows], False, du, a[expert])
        else:
            matmul.backward(own, weight, dx[rows], False)
            torch.mm(du, a[expert], out=d_dropped[rows])


def _experts(bounds: Tensor, stack: Frozen, width: int, rows: int) -> Iterator[tuple[int, slice, matmul.Stack]]:
    ends = [0, rows] if bounds.is_meta else bounds.tolist()
    for expert, (start, stop) in enumerate(pairwise(ends)):
        if start < stop:
            yield expert, slice(start, stop), [(stack._replace(first=expert * width), width)]
