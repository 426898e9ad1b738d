"""How much generation takes on at once, and the memory that this comes to."""

from typing import NamedTuple

import numpy as np

from fnqlora.models import families
from fnqlora.models.delta_net import GatedDeltaNet
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site

SLOTS = 64  # sequences at once
PROMPT_TOKENS = 2048  # computed in one pass. With shared prefixes counted in full, eight times as many.
_CPU_CACHE_BYTES = 2**31
_SHARE_OF_A_GPU = 0.25


class Footprint(NamedTuple):
    """The most that a generation holds at one time."""

    cache_bytes: int
    sequences: int
    rows: int  # of a pass


def cell_budget(model: Model, gpu_bytes: float | None) -> int:
    """It depends on the GPU's whole memory and not on what is free, so that a run repeats."""
    budget = _SHARE_OF_A_GPU * gpu_bytes if gpu_bytes else _CPU_CACHE_BYTES
    return int(budget // _cell_bytes(model))


def cells_to_allocate(used: int, budget: int) -> int:
    """Room doubles when it runs out. Only a sequence on its own exceeds the budget."""
    return max(used, min(2 * used, budget))


def footprint(model: Model, prompts: np.ndarray, samples: int, max_new_tokens: int, budget: int) -> Footprint:
    """Of `samples` replies to each prompt. `prompts` are their lengths, the longest first."""
    skeleton, longest = model.skeleton, int(prompts[0])
    alone = longest + max_new_tokens
    if not skeleton.packed or skeleton.selects_keys:
        return Footprint(alone * _cell_bytes(model) + _slot_bytes(model), 1, longest)
    sequences = min(SLOTS, samples * len(prompts))
    shared = model.can_share_prefixes and not skeleton.recurrent
    prompt_cells = int((prompts if shared else np.repeat(prompts[:SLOTS], min(samples, SLOTS)))[:SLOTS].sum())
    used = max(alone, min(prompt_cells + sequences * max_new_tokens, budget))
    cache_bytes = cells_to_allocate(used, budget) * _cell_bytes(model) + sequences * _slot_bytes(model)
    return Footprint(cache_bytes, sequences, max(longest, sequences, min(prompt_cells, PROMPT_TOKENS)))


def key_width(model: Model, block: Site) -> int:
    widths = (module.out_features for name, module in block.adaptable.items() if families.makes_keys(name))
    return next(widths, 1 if block.recurrent else model.skeleton.head_shape[1])


def _cell_bytes(model: Model) -> int:
    return 2 * sum(key_width(model, block) for block in model.skeleton.blocks) * model.dtype.itemsize


def _slot_bytes(model: Model) -> int:
    """A sequence's recurrent states, which are in float32."""
    modules = (module for block in model.skeleton.blocks if block.recurrent for module in block.seam.modules())
    return sum(4 * m.heads * m.key_dim * m.value_dim for m in modules if isinstance(m, GatedDeltaNet))
