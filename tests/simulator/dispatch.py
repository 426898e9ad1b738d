"""The two modes that see every call of torch.

To torch's C++, the device is the CPU. So when an operation asks for a new tensor "on the CPU", only the Python call
around it can tell which is meant. `Calls` notes that call, and `Operations` does the rest.
"""

import contextlib
import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulator import activity, attention, matmul, memory, rules, streams
from tests.simulator.gpu import require
from tests.simulator.memory import HOST, tensors_in

_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_ONLY_METADATA = {"set_", "_unsafe_view", "is_same_size", "record_stream"}
_NO_KERNEL = {*_UNINITIALIZED, "resize_", "_local_scalar_dense"}
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray


def _histc(op, x, *args):
    """Only CUDA's takes integers."""
    return op(x.double(), *args).to(x.dtype)


# In place of the CPU's kernels. Each takes the operation, and then its arguments.
_CUDA_KERNELS = {**attention.KERNELS, **matmul.KERNELS, "histc": _histc}


class Call(NamedTuple):
    """The Python call in progress."""

    device: str | None = None  # the type of the device that it names
    args: Any = ()


class _Thread(threading.local):
    call = Call()


_thread = _Thread()


def within(call, function, /, *args, **kwargs):
    outer, _thread.call = _thread.call, call
    try:
        return function(*args, **kwargs)
    finally:
        _thread.call = outer


def device_type(device):
    if isinstance(device, int):
        device = torch.device("cuda", device)
    device = torch.device(device)
    require(device.type != "cuda" or not device.index, "CUDA error: invalid device ordinal")
    return device.type


@contextlib.contextmanager
def simulating():
    with Calls(), Operations():
        yield


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _FROM_DATA:
            return _from_data(function, *args, **kwargs or {})
        if not kwargs:
            return within(Call(None, args), function, *args)

        named = kwargs.get("device")
        call = Call(None if named is None else device_type(named), (*args, *kwargs.values()))
        result = within(call, function, *args, **kwargs)
        if kwargs.get("generator") is not None and not result.is_meta:
            expected, found = result.device.type, kwargs["generator"].device.type
            require(expected == found, f"Expected a '{expected}' device type for generator but found '{found}'")
        return result


def _from_data(function, data, dtype=None, device=None, pin_memory=False, requires_grad=False, **options):
    """`torch.tensor` fills a tensor where no mode sees it. Here that is on the host, and a copy follows."""
    if isinstance(data, Tensor):
        copy = function is torch.tensor or bool(options.get("copy"))
        result = (data.detach() if function is torch.tensor else data).to(device=device, dtype=dtype, copy=copy)
    else:
        if any(map(memory.on_device, tensors_in([data]))):
            streams.wait("list of device tensors")
        to_device = device is not None and device_type(device) == "cuda"
        result = within(Call("cpu"), function, data, dtype=dtype, device=HOST if to_device else device, **options)
        result = result.to(device) if to_device else result
    if pin_memory:
        result = result.pin_memory()
    return result.requires_grad_() if requires_grad else result


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves a wrapper around each call, as nothing is compiled

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(_FAKE):  # DTensor works out shapes so.
            return op(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass unwraps itself, and we see the operations on its parts.
        kwargs, facts = kwargs or {}, _facts(op)
        if facts.written_in_python:
            return _run_custom(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            if facts.composite:
                with self:
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if facts.touches_no_memory:
                return op(*args, **kwargs)
            return _run(op, facts.name, args, dict(kwargs))


class _Facts(NamedTuple):
    name: str
    written_in_python: bool
    composite: bool  # made of other operations. Autograd takes it apart before we see it, but not in inference mode.
    touches_no_memory: bool
    writes: list[tuple[int, str]]  # the position and the name of each argument that it changes


@functools.cache
def _facts(op):
    name = op.overloadpacket.__name__
    aten = op.namespace == "aten"
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    arguments = enumerate(op._schema.arguments)
    return _Facts(
        name,
        written_in_python=op.name() in OPDEFS,
        composite=aten and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        touches_no_memory=op.is_view or name in _ONLY_METADATA or op.namespace == "profiler",
        writes=[(i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write],
    )


def _run_custom(op, args, kwargs):
    """The body of a custom op is part of the program."""
    if not any(map(memory.on_device, tensors_in([*args, *kwargs.values()]))):
        return op(*args, **kwargs)
    key = DispatchKey.CUDA if op.has_kernel_for_dispatch_key(DispatchKey.CUDA) else DispatchKey.CPU
    with simulating():
        return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _run(op, name, args, kwargs):
    inputs = tensors_in([*args, *kwargs.values()])
    device_inputs, host_inputs = [], []
    for x in inputs:
        (device_inputs if memory.on_device(x) else host_inputs).append(x)
    written = tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in _facts(op).writes])

    if name == "copy_" and device_inputs and host_inputs:
        return _copy_across(*args, **kwargs)
    to_device = _result_is_on_device(kwargs, inputs, device_inputs)
    if to_device and kwargs.get("device") is not None:
        kwargs["device"] = HOST
    pin = kwargs.pop("pin_memory", None)
    if name == "_to_copy" and to_device != bool(device_inputs):
        return _move(op, args[0], kwargs, to_device)
    if name in _UNINITIALIZED or name.startswith("new_") or name.endswith("_like"):  # They read only a shape.
        device_inputs, host_inputs = [], []

    for x in host_inputs:
        streams.check_host_access(name, x, writes=any(x is target for target in written))
    if not to_device:
        result = op(*args, **kwargs)
        return memory.pin(result) if pin else result

    require(not pin, "Only dense CPU tensors can be pinned")
    if device_inputs:
        rules.check(name, args, kwargs, host_inputs, written)
    return _launch(op, name, args, kwargs, device_inputs, written)


def _result_is_on_device(kwargs, inputs, device_inputs):
    asked = kwargs.get("device")
    if asked is None:
        return bool(device_inputs)
    if asked.type != "cpu":
        return asked.type == "cuda"
    call = _thread.call
    if call.device is not None:
        return call.device == "cuda"
    if inputs:
        return bool(device_inputs)
    return any(map(memory.on_device, tensors_in(call.args)))  # C++ is making a tensor like one of those.


def _launch(op, name, args, kwargs, inputs, written):
    for x in inputs:
        memory.require_allocated(x)
    if name in matmul.KERNELS and not streams.current_stream().has_cublas_workspace:
        streams.refuse_in_a_capture("cuBLAS has no workspace for this stream yet")
        streams.current_stream().has_cublas_workspace = True
    if graph := streams.capture():
        graph.before_writing(written)
    kernel = functools.partial(_CUDA_KERNELS[name], op) if name in _CUDA_KERNELS else op
    result = kernel(*args, **kwargs)
    fresh = [x for x in tensors_in([result]) if not memory.on_device(x)]
    outputs = [memory.put_on_device(x) for x in tensors_in([result])]
    if graph:
        graph.allocated(fresh)
    if name in _UNINITIALIZED:
        memory.poison(result.untyped_storage())
        return result

    if graph:
        graph.add(_again, kernel, args, kwargs, result)
    streams.enqueue(name, inputs, [*outputs, *written])
    if name not in _NO_KERNEL:
        activity.count_launch(name)
    if any(x.dtype == torch.float64 for x in (*inputs, *outputs)):
        activity.count_float64(name)
    return result


def _again(kernel, args, kwargs, result):
    for target, source in zip(tensors_in([result]), tensors_in([kernel(*args, **kwargs)]), strict=True):
        target.copy_(source)


def _copy_across(destination, source, non_blocking=False):
    memory.require_allocated(destination if memory.on_device(destination) else source)
    if source.numel():
        streams.transfer(source, destination, non_blocking)
    return destination.copy_(source)


def _move(op, x, options, to_device):
    memory.require_allocated(x)
    result, non_blocking = op(x, **options), options.get("non_blocking", False)
    if result.is_meta:
        return result
    if to_device:
        memory.put_on_device(result)
        if graph := streams.capture():
            graph.allocated([result])
    elif non_blocking:
        memory.pin(result)
    if x.numel():
        streams.transfer(x, result, non_blocking)
    return result
