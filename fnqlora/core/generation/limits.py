"""How much generation takes on at once, and the memory that this comes to."""

from typing import NamedTuple

import numpy as np
import torch

from fnqlora import devices
from fnqlora.core.batch import LEAST_SHARED
from fnqlora.models import families
from fnqlora.models.delta_net import GatedDeltaNet
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site

SLOTS = 64  # sequences at once
PROMPT_TOKENS = 2048  # computed in one pass. With shared prefixes counted in full, eight times as many.
LONGEST_BURST = 8  # steps that a recorder may start before the host looks
FEW = 1, 2, 4, 8  # the sizes of batch that a server records before it starts
_BUCKETS = *FEW, 16, 24, 32, 48, SLOTS
_LEAST_LENGTH = 1024
_SERVED_CELLS = 2**14
_KEPT_BYTES = 2**29  # from one call to the next
_CPU_CACHE_BYTES = 2**31
_SHARE_OF_A_GPU = 0.25


class Room(NamedTuple):
    """The sizes of the cache, with the idle rows' cell and slot."""

    cells: int
    slots: int  # for recurrent states
    length: int  # of a sequence


class Footprint(NamedTuple):
    """The most that a generation holds at one time."""

    room: Room
    sequences: int
    rows: int  # of a pass


def bucket(sequences: int) -> int:
    """The rows of a recorded step."""
    return next(size for size in _BUCKETS if size >= sequences)


def cell_budget(model: Model, gpu_bytes: float | None) -> int:
    """It depends on the GPU's whole memory and not on what is free, so that a run repeats."""
    budget = _SHARE_OF_A_GPU * gpu_bytes if gpu_bytes else _CPU_CACHE_BYTES
    return int(budget // _cell_bytes(model))


def grown(model: Model, room: Room, needed: Room, budget: int) -> Room:
    """What runs out is doubled, so that it seldom does. Only a sequence on its own exceeds the budget."""
    cells = max(needed.cells, min(2 * needed.cells, budget)) if needed.cells > room.cells else room.cells
    length = max(2 * needed.length, _LEAST_LENGTH) if needed.length > room.length else room.length
    return Room(cells, max(room.slots, _slots(model, needed.slots - 1)), length)


def to_serve(model: Model, budget: int, length: int) -> Room:
    """What a server begins with."""
    return Room(min(budget, _SERVED_CELLS), _slots(model, FEW[-1]), length)


def footprint(model: Model, prompts: np.ndarray, samples: int, max_new_tokens: int, budget: int) -> Footprint:
    """Of `samples` replies to each prompt. `prompts` are their lengths, the longest first."""
    skeleton, longest = model.skeleton, int(prompts[0])
    alone = longest + max_new_tokens
    if not skeleton.packed or skeleton.selects_keys:
        return Footprint(Room(alone, 1, alone), 1, longest)
    sequences = min(SLOTS, samples * len(prompts))
    shared = model.can_share_prefixes and not skeleton.recurrent
    each = np.where(prompts > LEAST_SHARED, prompts, prompts * min(samples, SLOTS))  # A short one is not shared.
    prompt_cells = int((each if shared else np.repeat(prompts[:SLOTS], min(samples, SLOTS)))[:SLOTS].sum())
    room = Room(1 + max(alone, min(prompt_cells + sequences * max_new_tokens, budget)), _slots(model, sequences), alone)
    return Footprint(room, bucket(sequences), max(longest, sequences, min(prompt_cells, PROMPT_TOKENS)))


def held_bytes(model: Model, room: Room) -> int:
    """An engine's cache, its copy of the adapter, and on a CPU perhaps one of the head in 16 bits."""
    adapter = sum(x.numel() for x in model.lora_shapes.values()) * model.dtype.itemsize
    narrows = model.dtype == torch.float32 and not devices.is_gpu(model.device)
    head = 2 * model.skeleton.head_shape.numel() * narrows
    return room.cells * _cell_bytes(model) + room.slots * _slot_bytes(model) + adapter + head


def is_small(model: Model, room: Room) -> bool:
    return held_bytes(model, room) <= _KEPT_BYTES


def key_width(model: Model, block: Site) -> int:
    widths = (module.out_features for name, module in block.adaptable.items() if families.makes_keys(name))
    return next(widths, 1 if block.recurrent else model.skeleton.head_shape[1])


def _slots(model: Model, sequences: int) -> int:
    return 1 + (bucket(sequences) if model.skeleton.recurrent else SLOTS)


def _cell_bytes(model: Model) -> int:
    return 2 * sum(key_width(model, block) for block in model.skeleton.blocks) * model.dtype.itemsize


def _slot_bytes(model: Model) -> int:
    """A sequence's recurrent states, which are in float32."""
    modules = (module for block in model.skeleton.blocks if block.recurrent for module in block.seam.modules())
    return sum(4 * m.heads * m.key_dim * m.value_dim for m in modules if isinstance(m, GatedDeltaNet))
