"""Many small tensors as a few large ones, so that a step's launches do not grow with the number of leaves."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.models.model import Model
from fnqlora.ops import dtensors

Joined = dict[str, Tensor]  # A name ends as its leaves' do, such as in lora_B, which LoRA+ looks at.
_JOINED_AT_ONCE = 2**24  # elements


class Layout:
    """How an adapter's leaves are joined: row after row, those of one slot, one width and one kind of module."""

    def __init__(self, model: Model, names: tuple[str, ...]) -> None:
        self.places = [name.rpartition(".")[::2] for name in names]  # each leaf's module and slot
        shapes = [model.lora_shapes[name].shape for name in names]
        groups: dict[tuple[Any, ...], list[int]] = {}
        for i, (module, slot) in enumerate(self.places):
            groups.setdefault((slot, shapes[i][1:], type(model.skeleton.adaptable[module])), []).append(i)
        self.members = {f"{n}.{slot}": members for n, ((slot, *_), members) in enumerate(groups.items())}
        self._rows = {name: [shapes[i][0] for i in members] for name, members in self.members.items()}

    def join(self, leaves: Sequence[Tensor]) -> Joined:
        return {name: torch.cat([leaves[i] for i in members]) for name, members in self.members.items()}

    def split(self, joined: Joined) -> list[Tensor]:
        """The leaves, in the joined tensors' memory."""
        leaves: dict[int, Tensor] = {}
        for name, members in self.members.items():
            leaves.update(zip(members, joined[name].split_with_sizes(self._rows[name]), strict=True))
        return [leaves[i] for i in range(len(leaves))]


@functools.lru_cache(maxsize=4)
def layout(model: Model, names: tuple[str, ...]) -> Layout:
    return Layout(model, names)


def select_(condition: Tensor, new: list[Any], old: Sequence[Any]) -> None:
    """Put `old`'s leaves back in `new` unless `condition` holds. Only leaves on the host wait for the device."""
    runs: list[list[int]] = []
    size = 0
    for i, x in enumerate(new):
        if condition.is_cpu or not isinstance(x, Tensor) or x.device != condition.device:
            new[i] = x if condition else old[i]
            continue
        size += x.numel()
        if not runs or size > _JOINED_AT_ONCE or x.dtype != new[runs[-1][0]].dtype:
            runs.append([])
            size = x.numel()
        runs[-1].append(i)

    for run in runs:
        candidates, kept = ([dtensors.local(side[i]) for i in run] for side in (new, old))
        chosen = torch.where(condition, compat.flatten_and_join(candidates), compat.flatten_and_join(kept))
        for i, part, like in zip(run, chosen.split([x.numel() for x in candidates]), candidates, strict=True):
            new[i] = dtensors.from_local(part.view(like.shape), new[i])
