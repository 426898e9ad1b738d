"""What an adapter is, apart from its values."""

import dataclasses
import math

from fnqlora.errors import UserError
from fnqlora.settings import Fixed

ALL_LINEAR = "all-linear"


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The adapter: y = W x + (alpha / rank) B A x."""

    rank: Fixed[int] = 8
    """The inner dimension of B A."""
    alpha: Fixed[float | None] = None
    """Scales the adapter's output. The default is twice the rank."""
    dropout: Fixed[float] = 0.0
    """The rate of dropout on the adapter's input."""
    targets: Fixed[tuple[str, ...]] = (ALL_LINEAR,)
    """Whole module names, such as q_proj or layers.0.mlp.up_proj. all-linear is every linear layer of the
    blocks; add lm_head and embed_tokens for a base model that must learn chat tokens."""
    dora: Fixed[bool] = False
    """DoRA: also learn the length of each row of W + B A."""
    rslora: Fixed[bool] = False
    """Rank-stabilised LoRA: scale by alpha / sqrt(rank)."""

    def __post_init__(self) -> None:
        targets = (self.targets,) if isinstance(self.targets, str) else tuple(self.targets)
        object.__setattr__(self, "targets", targets)
        if not isinstance(self.rank, int) or self.rank < 1:
            raise UserError(f"`rank` is {self.rank}. Pass a whole number from 1 up, such as 8.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise UserError(f"`alpha` is {self.alpha}. Pass a positive number, or leave it out.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"`dropout` is {self.dropout}. Pass a rate from 0 to below 1.")
        if not targets:
            raise UserError(f"`targets` is empty. Name at least one module, or {ALL_LINEAR}.")

    @property
    def effective_alpha(self) -> float:
        return 2 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        return self.effective_alpha / (math.sqrt(self.rank) if self.rslora else self.rank)
