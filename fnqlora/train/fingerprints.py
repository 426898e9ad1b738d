"""Telling whether `fit` is given the same base, adapter, loss and optimizer again, in this process or in another."""

import dataclasses
import dis
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import checksums
from fnqlora.core import optim, provenance, tree
from fnqlora.core.checks import checked_base
from fnqlora.evaluate.rewards import A_FUNCTION, Reward
from fnqlora.models.model import Model
from fnqlora.ops import dtensors, formats
from fnqlora.user_code import is_a_library_s

_SAMPLED = 2**16  # elements of each tensor
_STORES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")


def of_base(model: Model, base: Any) -> dict[str, str]:
    """By kind of device, as each quantises in its own way. Every rank calls this."""

    def of_site(names: list[str], leaves: Mapping[str, Tensor]) -> str:
        return _of_tensors([leaves[name] for name in names])

    base = checked_base(model, base)
    sites = {site.name: sorted(site.leaves.values()) for site in model.skeleton.sites}
    digests = [base.use(site, functools.partial(of_site, names), in_backward=False) for site, names in sites.items()]
    digests.append(of_site(sorted(model.skeleton.loose), base.leaves))
    return {f"base/{model.device.type}": checksums.of_json(digests)}


def of_adapter(lora: TensorDict) -> str:
    return checksums.of_bytes(leaf.cpu().contiguous().numpy().data for leaf in tree.leaves(lora))


def of_function(argument: str, value: Any) -> dict[str, str]:
    """Its settings in words, and a checksum of the user's code, which only the same Python can compare."""
    reader = _Reader()
    words = reader.describe(value)
    return {argument: words, f"{argument}/{sys.implementation.cache_tag}": checksums.of_json(reader.operations)}


def of_metric(metric: Reward) -> str:
    is_named = metric.identity != A_FUNCTION
    return metric.identity if is_named else checksums.of_json(of_function("metric", metric.function))


def _of_tensors(leaves: list[Any]) -> str:
    def sample(part: Tensor) -> Any:
        flat = part.detach().flatten()
        some = flat[:: len(flat) // _SAMPLED | 1].clone()  # FSDP cannot free what NumPy has seen.
        return some.contiguous().cpu().view(torch.uint8).numpy().data

    return checksums.of_bytes(sample(part) for leaf in leaves for part in formats.parts(leaf) if not part.is_meta)


@dataclasses.dataclass
class _Reader:
    """Follows a function to the values that it reads: its defaults, its closure, its globals and their fields.

    What it assigns to, and lists, are its own state and logs. Other libraries' functions count by name.
    """

    operations: list[str] = dataclasses.field(default_factory=list)
    _mentioned: set[str] = dataclasses.field(default_factory=set)
    _assigned: set[str] = dataclasses.field(default_factory=set)
    _seen: set[int] = dataclasses.field(default_factory=set)

    def describe(self, value: Any) -> str:
        if isinstance(value, numbers.Real | None):
            return repr(value if isinstance(value, bool | None) else float(value)).removesuffix(".0")
        if isinstance(value, str):  # which may be a secret
            return f"text {checksums.of_json(value)[:6]}"
        if isinstance(value, Tensor | TensorDict):
            return f"tensors {_of_tensors(dtensors.gather(tree.leaves(value)))[:8]}"
        if isinstance(value, optim.GradientTransformation):
            return self.describe(value.update)
        if isinstance(value, tuple):
            return f"({', '.join(map(self.describe, value))})"
        if call := provenance.of(value):
            return self._call(*call)
        if id(value) in self._seen:
            return "the same"
        self._seen.add(id(value))
        if isinstance(value, functools.partial):
            return self._call("partial", {"of": value.func, "with": value.args, **value.keywords})
        if isinstance(value, types.MethodType):
            return self._call("method", {"function": value.__func__, "of": value.__self__})
        if isinstance(value, types.FunctionType) and not is_a_library_s(value):
            return self._call(value.__name__, self._read_by(value))
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
            return value.__name__
        return self._object(value)

    def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={self.describe(value)}' for key, value in arguments.items())})"

    def _read_by(self, function: types.FunctionType) -> dict[str, Any]:
        code, instructions = function.__code__, list(_instructions(function.__code__))
        self.operations += map(_operation, instructions)
        self._mentioned |= {each.argval for each in instructions if isinstance(each.argval, str)}
        self._assigned |= {each.argval for each in instructions if each.opname in _STORES} - set(code.co_cellvars)
        self._assigned |= _assigned_keys(instructions)
        names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
        values = {name: function.__globals__[name] for name in names if name in function.__globals__}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        values |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        values |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        values |= function.__kwdefaults__ or {}
        settings = {name: value for name, value in values.items() if not isinstance(value, types.ModuleType | list)}
        return {name: value for name, value in settings.items() if name not in self._assigned}

    def _object(self, value: Any) -> str:
        """By those of its fields or keys that the code so far names."""
        methods = [getattr(type(value), name, None) for name in ("__call__", "forward", "update")]
        own = [method for method in methods if isinstance(method, types.FunctionType) and not is_a_library_s(method)]
        described = [self.describe(method) for method in own]
        names = sorted(self._mentioned - self._assigned)
        if isinstance(value, dict):
            named = {name: value[name] for name in names if name in value}
        else:
            found = ((name, inspect.getattr_static(value, name, None)) for name in names if not name.startswith("__"))
            named = {name: field for name, field in found if _is_a_setting(field)}
        return " ".join([self._call((value if isinstance(value, type) else type(value)).__name__, named), *described])


def _is_a_setting(field: Any) -> bool:
    """Of an object: not what its class computes, nor a library's method."""
    if isinstance(field, types.FunctionType):
        return not is_a_library_s(field)
    return field is not None and not isinstance(field, list) and not hasattr(field, "__get__")


def _assigned_keys(instructions: list[dis.Instruction]) -> set[str]:
    """The texts within the targets of statements such as `counts["calls"] += 1`."""

    def is_within(inner: Any, outer: Any) -> bool:
        columns = range(outer.col_offset or 0, outer.end_col_offset or 0)
        return inner.lineno == outer.lineno and inner.col_offset in columns

    targets = [each.positions for each in instructions if each.opname == "STORE_SUBSCR"]
    texts = (each for each in instructions if each.opname == "LOAD_CONST" and isinstance(each.argval, str))
    return {each.argval for each in texts if any(is_within(each.positions, target) for target in targets)}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions inside it."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            yield from _instructions(each.argval)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            yield each


def _operation(instruction: dis.Instruction) -> str:
    """The same wherever the function stands, in a script or in a notebook's cell."""
    name, value = instruction.opname.replace("METHOD", "ATTR"), instruction.argval
    if instruction.opcode in dis.hasjrel:
        return name
    return f"{name} {sorted(map(repr, value)) if isinstance(value, frozenset) else value!r}"
