"""The operations of Triton's interpreter, for many programs at once.

Triton's front end still decides every type and shape. But each value has a leading axis of programs, whose length
is 1 where all of them agree. A pointer is an index into the tensor that it came from, and may not leave that.
"""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.simulator.gpu import require

_REDUCTIONS = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
}


class Diverged(Exception):
    """The programs disagree on a branch or on a loop's bound. `values` has each one's."""

    def __init__(self, values):
        self.values = values


@functools.cache
def _numpy_dtype(name):
    others = {"int1": bool, "bf16": ml_dtypes.bfloat16}
    return np.dtype(others.get(name) or name.replace("fp", "float"))


def numpy_dtype(dtype):
    """Unlike the interpreter's, which would compute with the bits of a bfloat16 as an integer."""
    return np.dtype(np.int64) if dtype.scalar.is_ptr() else _numpy_dtype(dtype.scalar.name)


def pointer_to(array, dtype):
    return TensorHandle(np.zeros(1, np.int64), dtype, {"array": array})


def uniform_value(scalar):
    """For Python's `if` and `range`."""
    values = scalar.handle.data
    require(values.ndim == 1, "Control flow in a Triton kernel needs a scalar")
    if (values != values[0]).any():
        raise Diverged(values)
    return values[0].item()


def _with_data(handle, data):
    return TensorHandle(data, handle.dtype.scalar, handle.attr)


def _from_the_end(axis, rank):
    return axis - rank if axis >= 0 else axis


class Builder(interpreter.InterpreterBuilder):
    def __init__(self):
        super().__init__()
        self.largest_block = 1
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)  # Integers wrap, as on a GPU.
        self.codegen_fns["min_dot_size"] = lambda a, b: (1, 1, 32 if a.scalar.primitive_bitwidth == 8 else 16)

    def begin(self, grid, programs):
        """`programs` are flat indices into the grid."""
        self.grid_dim = grid
        self.program_ids = np.unravel_index(programs, grid)
        self.overwritten = []

    def undo_stores(self):
        for array, indices, values in reversed(self.overwritten):
            array[indices] = values

    def create_get_program_id(self, axis):
        return TensorHandle(self.program_ids[axis].astype(np.int32), tl.int32)

    # Memory

    def create_addptr(self, pointers, offsets):
        return _with_data(pointers, pointers.data + offsets.data.astype(np.int64, copy=False))

    def create_load(self, pointers, *hints):
        return self.create_masked_load(pointers, None, None)

    def create_store(self, pointers, values, *hints):
        self.create_masked_store(pointers, values, None)

    def create_masked_load(self, pointers, mask, other, *hints):
        array, dtype = pointers.attr["array"], pointers.get_element_ty()
        if mask is None or mask.data.all():
            return TensorHandle(array.take(_checked(pointers.data, array)), dtype)
        undefined = np.array(np.nan if dtype.is_floating() else -1).astype(array.dtype)
        indices, live, values = np.broadcast_arrays(
            pointers.data, mask.data, undefined if other is None else other.data
        )
        values = values.copy()
        values[live] = array.take(_checked(indices[live], array))
        return TensorHandle(values, dtype)

    def create_masked_store(self, pointers, values, mask, *hints):
        array = pointers.attr["array"]
        indices, values, live = np.broadcast_arrays(pointers.data, values.data, True if mask is None else mask.data)
        if not live.all():
            indices, values = indices[live], values[live]
        self.overwritten.append((array, indices, array.take(_checked(indices, array))))
        array[indices] = values

    def create_atomic_rmw(self, operation, pointers, values, mask, *ordering):
        """Only a maximum whose result is not used, so that the order of the programs cannot matter."""
        if operation.name != "MAX":
            self._not_simulated()
        array = pointers.attr["array"]
        indices, values, live = np.broadcast_arrays(pointers.data, values.data, mask.data)
        self.overwritten.append((array, indices[live], array.take(_checked(indices[live], array))))
        np.maximum.at(array, indices[live], values[live])
        return TensorHandle(np.full_like(values, -1), pointers.get_element_ty())

    # Shapes

    def create_make_range(self, result_type, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, result_type, scalar):
        column = scalar.data.reshape(-1, *[1] * len(result_type.shape))
        return self.create_broadcast(_with_data(scalar, column), result_type.shape)

    def create_unsplat(self, x):
        return _with_data(x, x.data.reshape(-1))

    def create_broadcast(self, x, shape):
        shape = tuple(map(int, shape))
        self.largest_block = max(self.largest_block, math.prod(shape))
        return _with_data(x, np.broadcast_to(x.data, (len(x.data), *shape)))

    def create_expand_dims(self, x, axis):
        return _with_data(x, np.expand_dims(x.data, axis + 1))

    def create_reshape(self, x, shape, allow_reorder):
        return _with_data(x, x.data.reshape(len(x.data), *shape))

    def create_trans(self, x, order):
        return _with_data(x, x.data.transpose(0, *(axis + 1 for axis in order)))

    def create_join(self, a, b):
        return _with_data(a, np.stack(np.broadcast_arrays(a.data, b.data), -1))

    def _not_simulated(self, *args):
        raise NotImplementedError("The simulator lacks this operation of Triton's. Add it to its Builder.")

    create_cat = create_gather = create_histogram = create_atomic_cas = _not_simulated

    # Arithmetic

    def get_bf16(self, value):
        return TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def cast_impl(self, x, dtype):
        return TensorHandle(x.data.astype(numpy_dtype(dtype)), dtype.scalar)

    def create_dot(self, a, b, accumulator, *precision):
        wide = np.float64 if a.dtype.is_int() else np.float32  # exact for int8, and far faster than NumPy's integers
        left, right = (torch.from_numpy(x.data.astype(wide)) for x in (a, b))
        product = torch._C.TensorBase.numpy(left @ right)  # NumPy's BLAS would ignore torch's number of threads.
        return _with_data(accumulator, accumulator.data + product.astype(accumulator.data.dtype, copy=False))


def _checked(indices, array):
    inside = not indices.size or indices.view(np.uint64).max() < len(array)  # A negative index is then a large one.
    require(inside, "CUDA error: an illegal memory access was encountered")
    return indices


def reduce(x, axis, combine_fn, keep_dims=False, **options):
    data = x.handle.data
    axes = tuple(range(1, data.ndim)) if axis is None else _from_the_end(axis, data.ndim - 1)
    return _as_tensor(_REDUCTIONS[combine_fn.fn.__name__].reduce(data, axes, data.dtype, keepdims=keep_dims), x.dtype)


def associative_scan(x, axis, combine_fn, reverse=False, **options):
    data, axis = x.handle.data, _from_the_end(axis, len(x.shape))
    flip = functools.partial(np.flip, axis=axis if reverse else ())
    return _as_tensor(flip(_REDUCTIONS[combine_fn.fn.__name__].accumulate(flip(data), axis, data.dtype)), x.dtype)


def _as_tensor(data, dtype):
    shape = list(data.shape[1:])
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)
