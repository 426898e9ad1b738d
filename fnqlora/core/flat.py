"""Many small tensors as a few large ones, so that a step's launches do not grow with the number of leaves."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import tree
from fnqlora.core.checks import checked_lora
from fnqlora.models.model import Model
from fnqlora.ops import dtensors

Flat = dict[str, Tensor]  # by bucket. A name ends as its leaves' do, such as in lora_B, which LoRA+ looks at.
BUCKET, PART = 2**24, 2**22  # elements


class Buckets:
    """How an adapter's leaves are joined: row after row, those of one operand, width, scale and kind of module.

    A stack of experts' is large enough as it is. It stays alone, and is not copied.
    """

    def __init__(self, model: Model, names: tuple[str, ...]) -> None:
        self.names = names
        self.leaves = [name.rpartition(".")[::2] for name in names]  # each leaf's module and operand
        shapes = [model.lora_shapes[name].shape for name in names]
        groups: list[list[int]] = []
        unfilled: dict[tuple[Any, ...], tuple[list[int], int]] = {}  # by kind: the latest group, and its elements
        order = {module: n for n, module in enumerate(model.adaptable)}  # in which q, k and v are neighbours
        for i, (module, operand) in sorted(enumerate(self.leaves), key=lambda each: order.get(each[1][0], -1)):
            kind = operand, shapes[i][1:], model.configs[module].scale, type(model.adaptable[module])
            members, size = unfilled.get(kind, ([], 0))
            if not members or module in model.skeleton.experts or size + shapes[i].numel() > BUCKET:
                members, size = [], 0
                groups.append(members)
            members.append(i)
            unfilled[kind] = members, size + shapes[i].numel()
        self.members = {f"{n}.{self.leaves[members[0]][1]}": members for n, members in enumerate(groups)}
        self.sizes = {name: sum(shapes[i].numel() for i in members) for name, members in self.members.items()}
        self._rows = {name: [shapes[i][0] for i in members] for name, members in self.members.items()}

    def join(self, leaves: Sequence[Tensor], names: Iterable[str] | None = None) -> Flat:
        """All buckets, or those that are named."""
        groups = {name: [leaves[i] for i in self.members[name]] for name in names or self.members}
        return {name: torch.cat(group) if len(group) > 1 else group[0] for name, group in groups.items()}

    def split(self, joined: Flat) -> list[Tensor]:
        """The leaves, in the joined tensors' memory."""
        leaves = self.by_index(joined)
        return [leaves[i] for i in range(len(leaves))]

    def by_index(self, joined: Flat) -> dict[int, Tensor]:
        leaves: dict[int, Tensor] = {}
        for name, x in joined.items():
            rows = self._rows[name]
            leaves.update(zip(self.members[name], x.split_with_sizes(rows) if len(rows) > 1 else [x], strict=True))
        return leaves

    def parts(self) -> list[tuple[str, ...]]:
        """The buckets' names, in runs that are small enough to be worked on at once."""
        runs: list[list[str]] = []
        for name, size in self.sizes.items():
            if not runs or size + sum(self.sizes[n] for n in runs[-1]) > PART:
                runs.append([])
            runs[-1].append(name)
        return list(map(tuple, runs))


@functools.lru_cache(maxsize=4)
def buckets(model: Model, names: tuple[str, ...]) -> Buckets:
    return Buckets(model, names)


@dataclasses.dataclass(frozen=True)
class Joined:
    """An adapter, or a tree like it, as buckets."""

    buckets: Buckets
    tensors: Flat

    def __call__(self) -> TensorDict:
        return tree.nest(dict(zip(self.buckets.names, self.buckets.split(self.tensors), strict=True)))

    def as_tree(self) -> TensorDict:
        """Its leaves are cut out when they are first read. Until then, `still_joined` gives the buckets back.

        Cutting, nesting and joining again, for each tree of the state, would be half of the host's work in a step.
        """
        return tree.Tree.deferred(self)


def still_joined(model: Model, lora: Any) -> Joined | None:
    """If the tree came from `as_tree` for this model, and so cannot have been changed unless it was read."""
    found = compat.pending(lora)
    if not (isinstance(found, Joined) and model.lora_shapes.keys() == set(found.buckets.names)):
        return None
    return found if found.buckets is buckets(model, found.buckets.names) else None


def joined(model: Model, lora: TensorDict | None, detached: bool = False) -> Joined:
    """The checked adapter, gathered if it is sharded."""
    if found := still_joined(model, lora):
        return Joined(found.buckets, {name: x.detach() if detached else x for name, x in found.tensors.items()})
    leaves = checked_lora(model, lora)
    layout = buckets(model, tuple(leaves))
    return Joined(layout, layout.join([x.detach() if detached else x for x in leaves.values()]))


def select_(condition: Tensor, new: list[Any], old: Sequence[Any]) -> None:
    """Put copies of `old`'s leaves in `new` unless `condition` holds. Only leaves on the host wait for the device."""
    runs: list[list[int]] = []
    size = 0
    for i, x in enumerate(new):
        if condition.is_cpu or not isinstance(x, Tensor) or x.device != condition.device:
            new[i] = x if condition else old[i].clone() if isinstance(old[i], Tensor) else old[i]
            continue
        size += x.numel()
        if not runs or size > BUCKET or x.dtype != new[runs[-1][0]].dtype:
            runs.append([])
            size = x.numel()
        runs[-1].append(i)

    for run in runs:
        candidates, kept = ([dtensors.local(side[i]) for i in run] for side in (new, old))
        chosen = torch.where(condition, compat.flatten_and_join(candidates), compat.flatten_and_join(kept))
        for i, part, like in zip(run, chosen.split([x.numel() for x in candidates]), candidates, strict=True):
            new[i] = dtensors.from_local(part.view(like.shape), new[i])
