"""Launches of Triton kernels. Programs run together until their control flow differs, and then in smaller groups."""

import ctypes
import inspect
import math
import sys
import threading

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from tests.simulator import activity, memory, streams, triton_builder
from tests.simulator.gpu import require

_FIRST_GROUP = 64  # programs, which show how large the kernel's blocks are
_VALUES_AT_ONCE = 2**18  # With more, they fall out of the CPU's cache.
_GRID_LIMITS = 2**31 - 1, 65535, 65535
_builder = triton_builder.Builder()
_lock = threading.Lock()
_compiled = set()


def launch(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    require(all(np.less_equal(grid, _GRID_LIMITS)), f"Triton Error [CUDA]: invalid argument: the grid {grid}")

    tensors = {name: x for name, x in bound.arguments.items() if isinstance(x, Tensor)}
    label = f"triton.{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
    constants = (x for name, x in bound.arguments.items() if _is_constant(signature.parameters[name]))
    if (variant := (label, *constants, *(x.dtype for x in tensors.values()))) not in _compiled:
        streams.refuse_in_a_capture(f"{label} has not been compiled yet")
        _compiled.add(variant)
    if graph := streams.capture():
        graph.before_writing(tensors.values())
        graph.add(_execute, kernel, grid, dict(bound.arguments))
    streams.enqueue(label, tensors.values(), _execute(kernel, grid, bound.arguments))
    activity.count_launch(label)


def _execute(kernel, grid, values):
    """Returns the tensors that were written."""
    parameters = inspect.signature(kernel.fn).parameters
    with _lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
        arguments = {name: _argument(parameters[name], x) for name, x in values.items()}
        written = _run_grid(kernel.rewrite(), arguments, grid)
    tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    return [x for name, x in tensors.items() if id(arguments[name].handle.attr["array"]) in written]


def _is_constant(parameter):
    return "constexpr" in str(parameter.annotation)


def _run_grid(function, arguments, grid):
    """Returns the ids of the arrays that were written."""
    waiting, count, written = np.arange(math.prod(grid)), _FIRST_GROUP, set()
    _builder.largest_block = 1
    while len(waiting):
        written |= _run(function, arguments, grid, waiting[:count])
        waiting, count = waiting[count:], max(_FIRST_GROUP, _VALUES_AT_ONCE // _builder.largest_block)
    return written


def _run(function, arguments, grid, programs):
    _builder.begin(grid, programs)
    try:
        function(**arguments)
        return {id(array) for array, _, _ in _builder.overwritten}
    except triton_builder.Diverged as divergence:
        values = divergence.values
    _builder.undo_stores()
    return set().union(*(_run(function, arguments, grid, programs[values == value]) for value in np.unique(values)))


def _argument(parameter, value):
    if value is None or _is_constant(parameter):
        return value
    dtype = tl.str_to_ty(mangle_type(value), None)
    if not isinstance(value, Tensor):
        return tl.tensor(interpreter.TensorHandle(np.array([value], triton_builder.numpy_dtype(dtype)), dtype), dtype)

    if not memory.on_device(value):
        raise ValueError(f"Pointer argument ({parameter.name}) cannot be accessed from Triton (cpu tensor?)")
    memory.require_allocated(value)
    address = torch._C.TensorBase.data_ptr(value)
    array = _array_at(address, memory.extent(value), triton_builder.numpy_dtype(dtype.element_ty))
    return tl.tensor(triton_builder.pointer_to(array, dtype), dtype)


def _array_at(address, length, dtype):
    """`Tensor.numpy` would forbid resizing the storage ever after."""
    return np.frombuffer((ctypes.c_byte * (length * dtype.itemsize)).from_address(address), dtype)


def _truth(x):
    """Triton's own front end writes `if x` for `if x is not None`."""
    in_front_end = sys._getframe(1).f_globals["__name__"] in ("triton.language.core", "triton.language.semantic")
    return in_front_end or bool(triton_builder.uniform_value(x))


def _call_from_kernel(function, *args, **kwargs):
    return function.rewrite()(*args, **kwargs)


def _remember_types():
    """The front end describes each value's type and shape anew, which would take a third of a small launch."""
    describe_block, describe_tensor, known = tl.block_type.__init__, tl.tensor.__init__, {}

    def remembered(key, describe, instance, *args):
        if key not in known:
            describe(instance, *args)
            known[key] = vars(instance).copy()
        vars(instance).update(known[key])

    def init_block(block, element_ty, shape):
        remembered((element_ty.name, *map(int, shape)), describe_block, block, element_ty, shape)

    def init_tensor(tensor, handle, type):
        remembered(type.name, describe_tensor, tensor, None, type)
        tensor.handle = handle

    tl.block_type.__init__, tl.tensor.__init__ = init_block, init_tensor


def install():
    """The interpreter patches the language at each call of a kernel or a helper. Here that is done once."""
    interpreter._get_np_dtype = triton_builder.numpy_dtype
    interpreter.interpreter_builder = interpreter.interpreter_semantic.builder = _builder
    interpreter._patch_lang(install)  # It looks for `tl` and `core` among the function's globals.
    for module in tl, core:
        module.reduce, module.associative_scan = triton_builder.reduce, triton_builder.associative_scan
    tl.tensor.__bool__ = _truth
    tl.tensor.__index__ = triton_builder.uniform_value
    tl.tensor.T = property(tl.trans)
    _remember_types()
    interpreter.InterpretedFunction.run = launch
    interpreter.InterpretedFunction.__call__ = _call_from_kernel
