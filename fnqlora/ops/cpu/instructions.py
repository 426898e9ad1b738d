"""torch's small operations as the instructions of `c/replay.c`: those that models do between our kernels."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import custom
from fnqlora.ops.cpu import library
from fnqlora.ops.cpu.library import Library

REPLAY = Library("replay", torch.float32)
_DIMS = 5
_TYPES = torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool
_OF_ANY_NUMBERS = "copy", "add", "sub", "mul", "clamp", "where", "gt", "eq"
_OF_FLOATS = "div", "pow", "exp", "cos", "sin", "tanh", "rsqrt", "sigmoid", "silu", "gelu", "softplus"
_CODES = *_OF_ANY_NUMBERS, *_OF_FLOATS, "take", "put", "dot", "dots", "softmax", "topk"
_FILLED = (form.format(kind) for kind in ("zeros", "ones", "full") for form in ("{}", "new_{}", "{}_like"))
_CONSTANTS = "arange", "scalar_tensor", "lift_fresh", *_FILLED
_LARGEST_DOT = 2**26  # products, beyond which torch's matmul is worth a call of its own


class Instruction(NamedTuple):
    words: array
    tensors: list[Tensor]  # whose addresses those have


Program = list[Instruction]


class _Unsupported(Exception):
    pass


def translate(op: Any, args: Any, kwargs: Any, out: Any, expected: Any) -> Program | None:
    """Instructions that write the operation's result into `out`, if there are such. `expected` is torch's result."""
    name = op.overloadpacket.__name__
    if name in _CONSTANTS:
        translation, args, kwargs = _copy, [expected], {}
    elif name in _TRANSLATIONS and op.namespace == "aten":
        translation, kwargs = _TRANSLATIONS[name], {key: x for key, x in kwargs.items() if x is not out}
    else:
        return None
    try:
        return translation(out, *args, **kwargs)
    except _Unsupported:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unsupported


def _instruction(code: str, operands: Sequence[Tensor], parameters: Sequence[int] = (), joins: bool = True) -> Program:
    """The first operand is written. All are broadcast to one shape, whose axes are joined where they can be."""
    _require(all(x.dtype in _TYPES and x.is_cpu and custom.plain(x) for x in operands))
    views = torch.broadcast_tensors(*operands)
    if not views[0].numel():
        return []
    axes = [(size, [x.stride(i) for x in views]) for i, size in enumerate(views[0].shape)]
    axes = _joined(axes) if joins else [*_joined(axes[:-1]), *axes[-1:]]
    _require(len(axes) <= _DIMS)
    sizes, strides = zip(*[(1, [0] * len(views))] * (_DIMS - len(axes)), *axes, strict=True)

    in_floats = code in _OF_FLOATS or any(x.is_floating_point() for x in operands)
    fields: list[Any] = [_CODES.index(code), in_floats, len(views), *sizes, *parameters, *[0] * (4 - len(parameters))]
    for i, x in enumerate(views):
        fields += x, _TYPES.index(x.dtype), *(of_axis[i] for of_axis in strides)
    return [Instruction(library.structure(fields), list(operands))]


def _joined(axes: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    joined: list[tuple[int, list[int]]] = []
    for size, strides in (axis for axis in axes if axis[0] > 1):
        follows = joined and joined[-1][1] == [size * stride for stride in strides]
        joined.append((size * joined.pop()[0] if follows else size, strides))
    return joined


def _number(x: Tensor | float) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.tensor(x, dtype=torch.float32 if isinstance(x, float) else torch.int64, device="cpu")


# Element by element


def _elementwise(code: str, out: Tensor, *inputs: Tensor | float, **options: Any) -> Program:
    _require(not options)
    return _instruction(code, [out, *map(_number, inputs)])


def _copy(out: Tensor, x: Tensor | float, **_: Any) -> Program:
    return _elementwise("copy", out, x)


def _not(out: Tensor, x: Tensor) -> Program:
    _require(x.dtype == torch.bool)
    return _elementwise("eq", out, x, 0)


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Program:
    parts = [x for x in parts if x.numel()]
    places = out.split([x.shape[dim] for x in parts], dim)
    return [instruction for place, x in zip(places, parts, strict=False) for instruction in _copy(place, x)]


def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Program:
    return _cat(out, [x.unsqueeze(dim) for x in parts], dim)


def _pad(out: Tensor, x: Tensor, margins: Sequence[int], value: float = 0) -> Program:
    _require(min(margins) >= 0)
    inside = out
    for i, before in enumerate(margins[::2], 1):
        inside = inside.narrow(-i, before, x.shape[-i])
    return _copy(out, value) + _copy(inside, x)


def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Program:
    largest = math.inf if out.is_floating_point() else torch.iinfo(torch.int64).max
    return _elementwise("clamp", out, x, -largest if min is None else min, largest if max is None else max)


def _gelu(out: Tensor, x: Tensor, approximate: str = "none") -> Program:
    _require(approximate == "tanh")
    return _elementwise("gelu", out, x)


def _softplus(out: Tensor, x: Tensor, *settings: float) -> Program:
    _require(not settings)
    return _elementwise("softplus", out, x)


# By index


def _move(code: str, plain: Tensor, indexed: Tensor, dims: Sequence[int], indices: Sequence[Tensor]) -> Program:
    """Between `plain`, and `indexed` at these indices along `dims`. But for those, the two have the same axes."""
    _require(plain.dtype == indexed.dtype and len(dims) <= 2 and all(x.dtype == torch.int64 for x in indices))
    parameters = [number for dim in dims for number in (indexed.stride(dim), indexed.shape[dim])]
    for dim in dims:
        indexed = indexed.narrow(dim, 0, 1)
    return _instruction(code, [*((plain, indexed) if code == "take" else (indexed, plain)), *indices], parameters)


def _along(code: str, plain: Tensor, indexed: Tensor, dim: int, index: Tensor) -> Program:
    _require(indexed.ndim)
    shape = [-1 if i == dim % indexed.ndim else 1 for i in range(indexed.ndim)]
    return _move(code, plain, indexed, [dim], [index.view(shape)])


def _leading(code: str, plain: Tensor, indexed: Tensor, indices: Sequence[Tensor], accumulate: bool = False) -> Program:
    """`indexed[i]` or `indexed[i, j]`"""
    _require(not accumulate and all(index is not None for index in indices))
    rest, depth = indexed.ndim - len(indices), max(index.ndim for index in indices)
    padded = [index[(..., *[None] * rest)] for index in indices]
    spread = indexed[(*[slice(None)] * len(indices), *[None] * depth)]
    return _move(code, plain, spread, range(len(indices)), padded)


def _each(code: str, plain: Tensor, indexed: Tensor, dim: int, index: Tensor, **options: Any) -> Program:
    """`gather` and `scatter`"""
    plain = plain if isinstance(plain, Tensor) else torch.full_like(index, plain, dtype=indexed.dtype)
    _require(plain.shape == index.shape and index.ndim and not options)
    within = [slice(None if i == dim % index.ndim else size) for i, size in enumerate(index.shape)]
    return _move(code, plain, indexed[tuple(within)], [dim], [index])


# Along an axis


def _dot(out: Tensor, x: Tensor, factor: Tensor | float) -> Program:
    """The sum of `x * factor` along the last axis."""
    _require(out.is_floating_point() and 0 < out.numel() * x.shape[-1] <= _LARGEST_DOT)
    x, y = torch.broadcast_tensors(x, _number(factor))
    if x.stride(-1) <= 1 and y.stride(-1) <= 1:
        return _instruction("dot", [out[..., None], x, y], joins=False)
    return _instruction("dots", [out, x[..., 0], y[..., 0]], [x.shape[-1], x.stride(-1), y.stride(-1)])


def _matmul(out: Tensor, x: Tensor, y: Tensor) -> Program:
    return _dot(out, x[..., None, :], y.mT[..., None, :, :])


def _addmm(out: Tensor, term: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Program:
    _require(alpha == 1 and beta in (0, 1))
    product = torch.empty_like(out, dtype=torch.float32)
    return _matmul(product, x, y) + (_elementwise("add", out, product, term) if beta else _copy(out, product))


def _sum(mean: bool, out: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Program:
    _require(dims and len(dims) == 1 and x.ndim)
    return _dot(out.squeeze(dims[0]) if keepdim else out, x.movedim(dims[0], -1), 1 / x.shape[dims[0]] if mean else 1.0)


def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Program:
    _require(x.ndim and x.shape[dim] <= 2**14)
    return _instruction("softmax", [out.movedim(dim, -1), x.movedim(dim, -1)], joins=False)


def _topk(
    outs: Sequence[Tensor], x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Program:
    _require(largest and x.is_floating_point() and x.ndim and 0 < k * x.shape[dim] <= 2**14)
    values, indices = (out.movedim(dim, -1) for out in outs)
    _require(values.stride(-1) == indices.stride(-1) == 1)
    return _instruction("topk", [values[..., :1], indices[..., :1], x.movedim(dim, -1)], [k], joins=False)


_TRANSLATIONS: dict[str, Callable[..., Program]] = {
    **{code: functools.partial(_elementwise, code) for code in (*_OF_ANY_NUMBERS[1:], *_OF_FLOATS)},
    **{f"{code}_": functools.partial(_elementwise, code) for code in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys(("copy_", "fill_"), lambda out, _, source, *options: _copy(out, source)),
    "neg": lambda out, x: _elementwise("mul", out, x, -1),
    "bitwise_not": _not,
    "masked_fill": lambda out, x, mask, value: _elementwise("where", out, mask, value, x),
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "clamp": _clamp,
    "gelu": _gelu,
    "softplus": _softplus,
    "index": functools.partial(_leading, "take"),
    "embedding": lambda out, table, index, *options: _leading("take", out, table, [index]),
    "index_select": functools.partial(_along, "take"),
    "gather": functools.partial(_each, "take"),
    "index_put_": lambda _, x, indices, values, *accumulate: _leading("put", values, x, indices, *accumulate),
    "index_copy_": lambda _, x, dim, index, values: _along("put", values, x, dim, index),
    "scatter_": lambda _, x, dim, index, values, **options: _each("put", values, x, dim, index, **options),
    **dict.fromkeys(("mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "addmm_"), _addmm),
    "sum": functools.partial(_sum, False),
    "mean": functools.partial(_sum, True),
    "_softmax": _softmax,
    "topk": _topk,
}
