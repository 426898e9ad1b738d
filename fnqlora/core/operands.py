"""An adapter as the layers use it: scaled and cast once for a whole pass, in a few launches.

Leaves that are alike are joined, worked on as one tensor and split again, and so are their gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import flat, loss_scaling
from fnqlora.models.experts import ExpertLinear
from fnqlora.models.layers import Linear
from fnqlora.models.model import Model
from fnqlora.models.seam import Operands
from fnqlora.models.vision.tower import TowerLinear


class Prepared(NamedTuple):
    operands: Operands
    finish: Callable[[Tensor], Tensor]  # for the pass's result


def prepare(model: Model, lora: TensorDict | None) -> Prepared:
    """A is scaled, and a linear layer's A and B take the model's dtype. Experts do both for themselves."""
    adapter = flat.joined(model, lora)
    buckets, (joined, finish) = adapter.buckets, loss_scaling.enclose(model, adapter.tensors)
    for name, members in buckets.members.items():
        module, role = buckets.leaves[members[0]]
        kind = model.adaptable[module]
        if role == "lora_A" and not isinstance(kind, ExpertLinear):
            joined[name] = joined[name] * model.configs[module].scale
        if role in ("lora_A", "lora_B") and type(kind) in (Linear, TowerLinear):
            joined[name] = joined[name].to(model.dtype)

    operands: dict[str, dict[str, Tensor]] = {}
    for (module, role), operand in zip(buckets.leaves, buckets.split(joined), strict=True):
        operands.setdefault(module, {})[role] = operand
    for table, rows in model.trained_rows.items() if joined else ():
        operands.setdefault(table, {})["rows"] = operands[rows.owner]["rows"]
    return Prepared(operands, finish)
