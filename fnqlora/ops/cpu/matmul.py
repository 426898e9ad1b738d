"""Floating-point products by `c/matmul.h`, which decodes a weight as it multiplies and adds the low-rank term.

A slice is passed as an address, since making its view would cost as much as a small product.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fnqlora.ops.cpu import weights
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.formats import Frozen, Weights
from fnqlora.ops.portable.matmul import LowRank

Words = tuple[int, ...]  # of one of the kernel's structures
Expert = tuple[int, int, int]  # its number, its first row and how many it has


class Products:
    """Independent products, for one launch. Their matrices have one dtype, and must outlive that."""

    def __init__(self, built: Library) -> None:
        self._built, self._count = built, 0
        self._words: list[int] = []

    def add(self, rows: int, width: int, out: Words, accumulate: bool, *terms: Words) -> None:
        """`out (+)=` the sum of the terms, each of which is `(depth, *left, *right)`."""
        self._words += rows, width, *out, accumulate, len(terms)
        for term in terms:
            self._words += term
        self._count += 1

    def launch(self) -> None:
        self._built.launch("products", self._count, array("q", self._words))


def forward(
    built: Library, x: Tensor, stacked: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor
) -> None:
    x, (tokens, columns), products = x.contiguous(), x.shape, Products(built)
    inputs, start, adapted = _matrix(x), 0, 0
    bs = [b if b is None else b.contiguous() for b in bs]
    for (weight, rows), b in zip(stacked, bs, strict=True):
        terms = [(columns, *inputs, *_frozen(weight, columns, transposed=True))]
        if u is not None and b is not None:
            terms.append((b.shape[1], *_of_stack(u, adapted), *_values(_matrix(b), transposed=True)))
            adapted += 1
        products.add(tokens, rows, _matrix(out, column=start), False, *terms)
        start += rows
    products.launch()


def backward(built: Library, grad: Tensor, stacked: Weights, out: Tensor, accumulate: bool, low_rank: LowRank) -> None:
    grad, (tokens, columns), terms, start = grad.contiguous(), out.shape, [], 0
    for weight, rows in stacked:
        terms.append((rows, *_matrix(grad, column=start), *_frozen(weight, columns)))
        start += rows
    if low_rank:
        du, a = low_rank[0], low_rank[1].contiguous()
        terms.append((a.shape[0], *_matrix(du), *_values(_matrix(a))))
    products = Products(built)
    products.add(tokens, columns, _matrix(out), accumulate, *terms)
    products.launch()


def thin(built: Library, a: Tensor, b: Tensor) -> Tensor:
    b, products = b if 1 in b.stride() else b.contiguous(), Products(built)
    out = a.new_empty(a.shape[0], b.shape[1])
    products.add(a.shape[0], b.shape[1], _matrix(out), False, (a.shape[1], *_matrix(a), *_values(_matrix(b))))
    products.launch()
    return out


def lora_backward(
    built: Library, grad: Tensor, starts: Sequence[int], u: Tensor, bs: Sequence[Tensor], du: Tensor
) -> list[Tensor]:
    grad, (_, tokens, rank), products = grad.contiguous(), u.shape, Products(built)
    bs = [b.contiguous() for b in bs]
    dbs = [*map(torch.empty_like, bs)]
    for i, (start, b, db) in enumerate(zip(starts, bs, dbs, strict=True)):
        operands = _matrix(grad, column=start), _of_stack(u, i), _matrix(b)
        _add_up_backward(products, tokens, b.shape[0], rank, *operands, _of_stack(du, i), _matrix(db))
    products.launch()
    return dbs


def grouped(
    built: Library, x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
    out: Tensor,
) -> None:  # fmt: skip
    """All experts in one launch, after one for their adapters' first products."""
    columns, width, experts, products = x.shape[1], out.shape[1], _experts(bounds), Products(built)
    adapter = None if a is None or b is None else (_down(built, lora_input, a, experts), b.contiguous())
    for expert, start, tokens in experts:
        terms = [(columns, *_matrix(x, start), *_frozen(stack._replace(first=expert * width), columns, True))]
        if adapter:
            u, b = adapter
            terms.append((u.shape[1], *_matrix(u, start), *_values(_of_stack(b, expert), transposed=True)))
        products.add(tokens, width, _matrix(out, start), False, *terms)
    products.launch()


def _down(built: Library, x: Tensor, a: Tensor, experts: list[Expert]) -> Tensor:
    """`x @ a[e].T`."""
    a, (_, rank, columns), products = a.contiguous(), a.shape, Products(built)
    u = x.new_empty(x.shape[0], rank)
    for expert, start, tokens in experts:
        term = columns, *_matrix(x, start), *_values(_of_stack(a, expert), transposed=True)
        products.add(tokens, rank, _matrix(u, start), False, term)
    products.launch()
    return u


def grouped_backward(
    built: Library, grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
    stack: Frozen, dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
) -> None:  # fmt: skip
    columns, width, experts, products = dx.shape[1], grad.shape[1], _experts(bounds), Products(built)
    adapter = None
    if a is not None and b is not None:
        adapter = _up_backward(built, grad, _down(built, lora_input, a, experts), b, experts, db), a.contiguous()
        da.zero_()
    for expert, start, tokens in experts:
        terms = [(width, *_matrix(grad, start), *_frozen(stack._replace(first=expert * width), columns))]
        if adapter:
            du, a = adapter
            rank, own_du, inputs = du.shape[1], _matrix(du, start), _values(_matrix(lora_input, start))
            products.add(rank, columns, _of_stack(da, expert), False, (tokens, *_flip(own_du), *inputs))
            to_input = rank, *own_du, *_values(_of_stack(a, expert))
            if d_dropped is None:
                terms.append(to_input)
            else:
                products.add(tokens, columns, _matrix(d_dropped, start), False, to_input)
        products.add(tokens, columns, _matrix(dx, start), False, *terms)
    products.launch()


def _up_backward(built: Library, grad: Tensor, u: Tensor, b: Tensor, experts: list[Expert], db: Tensor) -> Tensor:
    """The gradient of `u` in `u @ b[e].T`. That of `b` goes to `db`."""
    b, (_, width, rank), du, products = b.contiguous(), b.shape, torch.empty_like(u), Products(built)
    db.zero_()
    for expert, start, tokens in experts:
        operands = _matrix(grad, start), _matrix(u, start), _of_stack(b, expert)
        _add_up_backward(products, tokens, width, rank, *operands, _matrix(du, start), _of_stack(db, expert))
    products.launch()
    return du


def _add_up_backward(
    products: Products, tokens: int, width: int, rank: int, grad: Words, u: Words, b: Words, du: Words, db: Words
) -> None:
    """`du = grad @ b`, and `db.T = u.T @ grad`, which fills whole vectors."""
    products.add(tokens, rank, du, False, (width, *grad, *_values(b)))
    products.add(rank, width, _flip(db), False, (tokens, *_flip(u), *_values(grad)))


def _experts(bounds: Tensor) -> list[Expert]:
    """Those that have rows."""
    runs = enumerate(pairwise(bounds.tolist()))
    return [(expert, start, stop - start) for expert, (start, stop) in runs if start < stop]


def _matrix(x: Tensor, row: int = 0, column: int = 0) -> Words:
    """The address and the strides of `x[row:, column:]`."""
    stride, step = x.stride()
    return x.data_ptr() + (row * stride + column * step) * x.itemsize, stride, step


def _of_stack(x: Tensor, index: int) -> Words:
    """The same of `x[index]`."""
    apart, stride, step = x.stride()
    return x.data_ptr() + index * apart * x.itemsize, stride, step


def _flip(matrix: Words) -> Words:
    return matrix[0], matrix[2], matrix[1]


def _values(matrix: Words, transposed: bool = False) -> Words:
    """As the right side of a product. One of its strides is 1."""
    address, stride, step = matrix
    by_rows = step == 1
    return address, 0, 0, 0, 0, 0, 1, 0, stride if by_rows else step, transposed == by_rows


def _frozen(weight: Frozen, columns: int, transposed: bool = False) -> Words:
    return *weights.fields(weight), weight.first * columns, columns, transposed
