"""How a mixture's tokens are spread over its experts."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora.errors import UserError


class Load(NamedTuple):
    """Sums over tokens and layers, which add up over any division."""

    rows: Tensor  # tokens times layers
    chosen: Tensor  # by expert: how often it was among a row's best
    probabilities: Tensor  # by expert: those that the router gave it


@dataclasses.dataclass(eq=False)
class Log:
    """Each pass that has a gradient adds its load."""

    loads: list[Load] = dataclasses.field(default_factory=list)

    def take(self) -> Load | None:
        loads, self.loads = self.loads, []
        return Load(*(torch.stack(parts).sum(0) for parts in zip(*loads, strict=True))) if loads else None


def load(logits: Sequence[Tensor], tokens: Tensor, top_k: int) -> Load:
    """From each layer's (rows, experts). `tokens` says for how many each row stands."""
    if not logits:
        raise UserError(
            "transformers hides this model's router logits. Upgrade it, or leave the router out of `targets`."
        )
    probabilities, weights = torch.cat(list(logits)).float().softmax(1), tokens.repeat(len(logits))[:, None]
    is_chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
    return Load(weights.sum(), (is_chosen * weights).sum(0), (probabilities * weights).sum(0))
