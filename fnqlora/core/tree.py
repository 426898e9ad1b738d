"""Functions over trees: TensorDicts, dicts, lists and tuples of tensors, nested in any way."""

import builtins
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optree
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.console import format_bytes
from fnqlora.errors import UserError
from fnqlora.ops import dtensors, formats

__all__ = ["combine", "copy", "describe", "equal", "leaves", "map", "named", "partition", "stack"]

_NAMESPACE = "fnqlora"


class Tree(compat.DeferrableTensorDict):
    """A TensorDict that prints as a table."""

    def __repr__(self) -> str:
        return describe(self)


def _children(node: TensorDict) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
    # Sorted, so that two trees pair up by name whatever order they were built in; "9" before "10".
    items = compat.tensordict_items(node)
    keys = _sorted(tuple(items))
    return list(builtins.map(items.__getitem__, keys)), keys, keys


@functools.lru_cache(maxsize=1024)  # like blocks have like keys
def _sorted(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(keys, key=lambda k: k.zfill(8) if k.isdigit() else k))


def _node(keys: Any, children: Iterable[Any]) -> TensorDict:
    items = dict(zip(keys, children, strict=True))
    for child in items.values():
        if not isinstance(child, (Tensor, Tree, TensorDict)):
            return Tree(items)
    return compat.unchecked_tensordict(Tree, items)  # checking costs more than a step's map


for _kind in TensorDict, Tree:
    optree.register_pytree_node(_kind, _children, _node, namespace=_NAMESPACE)  # type: ignore[arg-type]
compat.register_pytree_like(Tree, TensorDict)


def flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, namespace=_NAMESPACE)


def leaves(tree: Any) -> list[Any]:
    """The leaves, in the order of their names."""
    return flatten(tree)[0]


def named(tree: Any) -> dict[str, Any]:
    """The leaves by dotted name, such as `model.layers.0.self_attn.q_proj.lora_A`."""
    values, spec = flatten(tree)
    return dict(zip(names(spec), values, strict=True))


def nest(flat: Mapping[str, Any]) -> TensorDict:
    """The inverse of `named`, for TensorDicts."""
    return _nest(_outline(tuple(flat)), flat)


@functools.lru_cache(maxsize=8)  # every step nests the same names
def _outline(dotted: tuple[str, ...]) -> dict[str, Any]:
    """Nested dicts whose leaves are the names."""
    root: dict[str, Any] = {}
    for name in dotted:
        *parents, last = name.split(".")
        functools.reduce(lambda node, part: node.setdefault(part, {}), parents, root)[last] = name
    return root


def _nest(outline: dict[str, Any], flat: Mapping[str, Any]) -> TensorDict:
    return _node(outline, [flat[below] if isinstance(below, str) else _nest(below, flat) for below in outline.values()])


def flatten_together(tree: Any, *rest: Any) -> tuple[list[list[Any]], optree.PyTreeSpec]:
    """The leaves of each of several trees, which must have one structure."""
    first, spec = flatten(tree)
    return [first, *(leaves_like(spec, other) for other in rest)], spec


def leaves_like(spec: optree.PyTreeSpec, tree: Any) -> list[Any]:
    """The leaves of a tree that must have the structure `spec`."""
    values, found = flatten(tree)
    if not _alike(spec, found):
        odd = sorted(set(names(spec)) ^ set(names(found)))
        detail = f"only one has the leaf {odd[0]}" if odd else "their leaves are in another order"
        raise UserError(f"The trees differ: {detail}. Pass trees of one structure.")
    return values


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `f` to corresponding leaves: `map(torch.add, a, b)`."""
    columns, spec = flatten_together(tree, *rest)
    return spec.unflatten(builtins.map(f, *columns))


def flatten_above(kind: type | tuple[type, ...], tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """`flatten`, for which a subtree of the type `kind` is one leaf."""
    return optree.tree_flatten(tree, is_leaf=lambda node: isinstance(node, kind), namespace=_NAMESPACE)


def partition(tree: TensorDict, predicate: Callable[[str, Tensor], bool]) -> tuple[TensorDict, TensorDict]:
    """The leaves for which `predicate(name, leaf)` holds, and the others. `combine` undoes it."""
    flat = named(tree)
    chosen = {name: leaf for name, leaf in flat.items() if predicate(name, leaf)}
    return nest(chosen), nest({name: leaf for name, leaf in flat.items() if name not in chosen})


def combine(*trees: TensorDict) -> TensorDict:
    """One tree with the leaves of all. A name may occur only once."""
    flat: dict[str, Tensor] = {}
    for part in builtins.map(named, trees):
        if twice := flat.keys() & part.keys():
            raise UserError(f"The leaf {min(twice)} is in two of the trees. Partition one of them first.")
        flat |= part
    return nest(flat)


def stack(trees: Iterable[Any]) -> Any:
    """Stack adapters, or batches padded to one shape, along a new first axis, for `vmap`."""
    trees = list(trees)
    stacked = map(lambda *xs: torch.stack(xs), *trees)
    if isinstance(stacked, TensorDict):
        stacked.batch_size = [len(trees)]
    return stacked


def copy(tree: Any) -> Any:
    """A deep copy. A quantised leaf keeps its bits, where `clone` would quantise it again."""
    return map(lambda x: formats.map_parts(lambda p: p.detach().clone(), x) if isinstance(x, Tensor) else x, tree)


def equal(a: Any, b: Any) -> bool:
    """Whether two trees have the same structure, dtypes and values."""

    def same(x: Any, y: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            return type(x) is type(y) and bool(x == y)
        if (_dtype(x), x.shape) != (_dtype(y), y.shape):
            return False
        return all(torch.equal(p.cpu(), q.cpu()) for p, q in zip(_parts(x), _parts(y), strict=True))

    (xs, a_spec), (ys, b_spec) = flatten(a), flatten(b)
    return _alike(a_spec, b_spec) and all(builtins.map(same, xs, ys))


def nbytes(tree: Any) -> int:
    """What the leaves occupy in this process."""
    return sum(p.nbytes for leaf in leaves(tree) if isinstance(leaf, Tensor) for p in _parts(leaf))


def describe(tree: Any) -> str:
    """A table of the leaves with shape, dtype and bytes. Like blocks share a row."""
    rows: dict[tuple[str, str, str], list[Tensor]] = {}
    for name, leaf in named(tree).items():
        pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
        kind = (str(tuple(leaf.shape)), _dtype(leaf)) if isinstance(leaf, Tensor) else ("", repr(leaf))
        rows.setdefault((pattern, *kind), []).append(leaf)
    width = max((len(name) for name, _, _ in rows), default=0)
    lines = [
        f"{name:{width}} {len(group):3} x {shape:14} {dtype:9}{format_bytes(nbytes(group)):>10}"
        for (name, shape, dtype), group in rows.items()
    ]
    return "\n".join([*lines, f"{len(leaves(tree))} leaves, {format_bytes(nbytes(tree))}"])


def _alike(a: optree.PyTreeSpec, b: optree.PyTreeSpec) -> bool:
    return a == b or a.paths() == b.paths()  # a user's TensorDict pairs up with a Tree


@functools.lru_cache(maxsize=32)  # every pass names the same two trees
def names(spec: optree.PyTreeSpec) -> tuple[str, ...]:
    return tuple(".".join(str(getattr(e, "field", e.entry)) for e in path) for path in spec.accessors())


def _parts(x: Tensor) -> tuple[Tensor, ...]:
    return formats.parts(dtensors.local(x))


def _dtype(x: Tensor) -> str:
    return formats.of(x).NAME if formats.is_quantized(x) else str(x.dtype).removeprefix("torch.")
